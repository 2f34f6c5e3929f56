"""The numbers of AlphaFold2's tuned layers. Pallas's interpreter runs the fused kernels' own code on the CPU."""

import functools

import jax
import pytest
from jax.experimental import pallas

from hybrid.fold.alphafold import layouts, selfcheck

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def interpreted(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path))
    monkeypatch.setattr(pallas, "pallas_call", functools.partial(pallas.pallas_call, interpret=True))
    yield
    # It holds whatever was planted.
    selfcheck.changes.clear_cache()


@pytest.fixture
def tri_flash():
    pytest.importorskip("jax.experimental.pallas.triton", reason="JAX 0.12 has dropped Triton")
    from alphafold.model import tri_flash

    return tri_flash


def test_fused_kernels_agree_with_plain_float32_on_a_stack_of_masked_proteins(tri_flash):
    assert 0 < selfcheck.disagreement("fused", bfloat16=True, stack=2) < selfcheck.tolerance(bfloat16=True) / 3


def test_a_fused_kernel_that_ignores_the_mask_is_caught(monkeypatch, tri_flash):
    attend = tri_flash.pallas_attention
    monkeypatch.setattr(
        tri_flash, "pallas_attention", lambda q, k, v, mask, *rest, **more: attend(q, k, v, 0 * mask, *rest, **more)
    )
    assert selfcheck.disagreement("fused", bfloat16=True) > selfcheck.tolerance(bfloat16=True)


def test_a_cpus_layers_agree_with_the_plain_ones():
    assert 0 < selfcheck.disagreement("layouts", bfloat16=False) < 1e-5


def test_a_cpus_layer_with_its_triangle_turned_round_is_dropped_with_one_line(monkeypatch):
    ((kind, layer),) = [pair for pair in layouts._LAYERS.items() if pair[1] is layouts._triangle_multiplication]
    monkeypatch.setitem(layouts._LAYERS, kind, lambda *arguments: jax.numpy.swapaxes(layer(*arguments), 0, 1))
    warnings = []
    assert not selfcheck.passes("layouts", False, warnings.append)
    assert [text.partition(" by ")[0] for text in warnings] == [
        "the tuned path of AlphaFold2 failed on the CPU, so the plain one is used: it differs from the plain path"
    ]
