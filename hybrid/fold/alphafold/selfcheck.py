"""Compares AlphaFold2's tuned layers with its plain ones, on one block of each stack.

One block compiles in seconds. A whole network would also amplify rounding errors into a different structure.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from alphafold.model import common_modules, modules, utils

from hybrid.accelerators.selfcheck import SelfCheck, jax_device, relative_error, require_agreement
from hybrid.fold.alphafold.program import Architecture, Layers, model_config, substituted

# The sizes exceed one kernel tile and are not multiples of it. The last few residues and rows are masked.
_RESIDUES, _ROWS, _MASKED = 70, 20, 3


def tolerance(bfloat16: bool) -> float:
    """The relative error allowed in a block's update. bfloat16 has two digits, and a GPU's float32 products three."""
    return 0.05 if bfloat16 else 0.005


def _blocks(architecture: Architecture, msa: jax.Array, pair: jax.Array) -> list[jax.Array]:
    config = model_config(architecture)
    block, settings = config.embeddings_and_evoformer.evoformer, config.global_config
    common_modules.set_kernel_context(settings)
    dtype = utils.half_dtype(settings)
    rows, columns = (jnp.arange(size) < size - _MASKED for size in msa.shape[:2])
    masks = {"msa": (rows[:, None] & columns).astype(dtype), "pair": (columns[:, None] & columns).astype(dtype)}
    changes = []
    # The extra stack's rows are narrower, and so are the pairs of the multimer's templates.
    for is_extra, acts in ((False, {"msa": msa, "pair": pair}), (True, {"msa": msa[..., :64], "pair": pair[..., :64]})):
        acts = {name: act.astype(dtype) for name, act in acts.items()}
        with utils.half_context(), substituted(architecture.layers):
            after = modules.EvoformerIteration(block, settings, is_extra)(acts, masks, is_training=False)
        changes += [(after[name].astype("float32") - acts[name])[:-_MASKED, :-_MASKED] for name in acts]
    return changes


@partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_enable_triton_gemm": False})
def changes(architecture: Architecture, parameters: hk.Params, msa: jax.Array, pair: jax.Array) -> Any:
    """For a stack of proteins."""
    blocks = hk.transform(partial(_blocks, architecture))
    return jax.vmap(partial(blocks.apply, parameters, jax.random.PRNGKey(0)))(msa, pair)


def example(stack: int) -> tuple[Architecture, hk.Params, Any, Any]:
    """The plain architecture in float32, and arguments for `changes`."""
    rng, plain = np.random.default_rng(0), Architecture(False, _ROWS, _ROWS, bfloat16=False, subbatch=1 << 16)
    msa, pair = (
        rng.standard_normal((stack, rows, _RESIDUES, width), "f") for rows, width in ((_ROWS, 256), (_RESIDUES, 128))
    )
    shapes = jax.eval_shape(hk.transform(partial(_blocks, plain)).init, jax.random.PRNGKey(0), msa[0], pair[0])

    def values(path: Any, shape: Any) -> Any:
        return 0.07 * rng.standard_normal(shape.shape, "f") + (path[-1].key == "scale")

    return plain, jax.tree.map_with_path(values, shapes), msa, pair


def disagreement(layers: Layers, bfloat16: bool, stack: int = 1) -> float:
    plain, *arguments = example(stack)
    with jax.default_matmul_precision("highest"):
        reference = changes(plain, *arguments)
    return relative_error(changes(plain._replace(layers=layers, bfloat16=bfloat16), *arguments), reference)


def self_check(layers: Layers, bfloat16: bool) -> SelfCheck:
    return SelfCheck("AlphaFold2", jax_device(), ["jax", "jaxlib", "haiku"], Path(__file__).parent, [layers, bfloat16])


def passes(layers: Layers, bfloat16: bool, warn: Callable[[str], None], restarts: int = 0) -> bool:
    def trial() -> None:
        require_agreement(disagreement(layers, bfloat16, stack=1 + (layers == "fused")), tolerance(bfloat16))

    return self_check(layers, bfloat16).passes(trial, warn, restarts)
