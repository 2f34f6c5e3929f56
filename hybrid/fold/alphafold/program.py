"""One pass through the network as a JAX program, and the ways in which it can be computed."""

import contextlib
import copy
import importlib.util
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from alphafold.common.residue_constants import restype_order_with_x
from alphafold.model import config as configs
from alphafold.model import folding, folding_multimer, modules, modules_multimer
from alphafold.model.tf import data_transforms

from hybrid.accelerators.environment import UNIFIED_MEMORY_FACTOR
from hybrid.accelerators.selfcheck import default_jax_device
from hybrid.fold.alphafold import layouts
from hybrid.fold.alphafold.inputs import Batch
from hybrid.fold.alphafold.parameters import model_name
from hybrid.fold.alphafold.settings import Settings

Layers = Literal["plain", "fused", "layouts"]
"""`plain` is AlphaFold's own layers, and `fused` its Pallas kernels for attention, layer norms and triangle products.
`layouts` is the module of that name, for a CPU."""

LEAST_SUBBATCH = 4
"""AlphaFold's own number of rows to attend over at a time."""

_UNUSED_HEADS = ("distogram", "masked_msa", "experimentally_resolved")
_ALL_ROWS = 1 << 16
_CPU_SUBBATCH_BYTES = 256 << 20
_GPU_SUBBATCH_SHARE = 16
# XLA would time hundreds of Triton kernels for each matrix product, which can take tens of minutes. ColabFold finds
# cuBLAS alone some 4% slower.
_BOUNDED_AUTOTUNING = {"xla_gpu_enable_triton_gemm": False}


class Architecture(NamedTuple):
    """All that an executable depends on, besides the shapes of its arrays."""

    multimer: bool
    clusters: int
    extra: int
    bfloat16: bool
    blocks: int = 48
    extra_blocks: int = 4
    layers: Layers = "plain"
    subbatch: int = LEAST_SUBBATCH
    templates: bool = False
    """Whether a monomer network has template layers. The multimer always has."""
    dropout: bool = False


class Device(NamedTuple):
    memory: int | None = None
    """The bytes that JAX may use on a GPU. None is a CPU."""
    has_fused_kernels: bool = False

    @classmethod
    def here(cls) -> "Device":
        device = default_jax_device()
        if device.platform == "cpu":
            return cls()
        # The fused kernels need Triton, which JAX 0.12 has dropped, and Triton's bfloat16 needs Ampere or later.
        is_ampere = "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8
        has_triton = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
        # If the allocator reports no limit, assume a small card.
        limit = (device.memory_stats() or {}).get("bytes_limit") or 8 << 30
        # Plan with the card's own memory only, since unified memory that spills to the host is slow.
        own = limit // UNIFIED_MEMORY_FACTOR if os.environ.get("TF_FORCE_UNIFIED_MEMORY") else limit
        return cls(own, is_ampere and has_triton)

    def uses_bfloat16(self, settings: Settings) -> bool:
        # A CPU only emulates bfloat16.
        return settings.precision == "bfloat16" or (settings.precision == "auto" and self.memory is not None)

    def tuned_layers(self, bfloat16: bool) -> Layers:
        if self.memory is None:
            # In bfloat16 the order of operations changes the structure, so ColabFold's order is kept.
            return "plain" if bfloat16 else "layouts"
        return "fused" if bfloat16 and self.has_fused_kernels else "plain"

    def architectures(self, plain: Architecture, length: int, tuned: bool, stack: int = 1) -> list[Architecture]:
        """The fastest way to compute a pass, and then ways that take less and less memory."""
        layers = self.tuned_layers(plain.bfloat16) if tuned else "plain"
        # A row's activations and, unless attention is fused, three copies of its logits.
        row_bytes = 16 * max(64 * plain.extra, 256 * length)
        row_bytes = row_bytes if layers == "fused" else max(row_bytes, 96 * max(length, plain.clusters) ** 2)
        budget = self.memory // _GPU_SUBBATCH_SHARE if self.memory else _CPU_SUBBATCH_BYTES
        rows, most = budget // (stack * row_bytes), max(length, plain.clusters, plain.extra)
        if not (tuned if self.memory else not plain.bfloat16) or (not tuned and rows < most):
            return [plain]
        rows = 1 << min(max(rows, 1), 2 * most).bit_length() - 1
        sizes = [size for size in (_ALL_ROWS if rows >= most else rows, rows // 8) if size > LEAST_SUBBATCH]
        ways = [plain._replace(layers=layers, subbatch=size) for size in (*sizes, LEAST_SUBBATCH)]
        # Fused attention takes all rows at once.
        return [*ways, plain] if layers == "fused" else ways


@partial(jax.jit, static_argnums=0)
def blank_state(length: int) -> Batch:
    """What is recycled, before the first pass. It is held in half precision, as in ColabFold."""
    shapes = {"prev_msa_first_row": (256,), "prev_pair": (length, 128), "prev_pos": (37, 3)}
    return {name: jnp.zeros((length, *shape), jnp.float16) for name, shape in shapes.items()}


@partial(jax.jit, static_argnums=0, donate_argnums=4, compiler_options=_BOUNDED_AUTOTUNING)
def one_pass(
    architecture: Architecture,
    parameters: hk.Params,
    keys: Sequence[jax.Array],
    batches: Sequence[Batch],
    states: Sequence[Batch],
) -> list[tuple[Batch, Batch]]:
    """For each protein of a stack: the outputs that are kept, and the state for the next pass."""
    module = modules_multimer.AlphaFold if architecture.multimer else modules.AlphaFold_noE
    config = model_config(architecture)
    forward = hk.transform(lambda inputs: module(config)(inputs, is_training=False))

    def fold(key: jax.Array, batch: Batch, previous: Batch) -> tuple[Batch, Batch]:
        with warnings.catch_warnings(), substituted(architecture.layers), hk.intercept_methods(_place_unknown):
            # The multimer asks for int64 indices, and does as well with int32.
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            result = forward.apply(parameters, key, {**batch, "prev": dict(previous)})
        result |= result["structure_module"]
        kept = ("positions", "final_atom_mask", "plddt", "predicted_aligned_error", "ptm", "iptm", "tol")
        state = {name: array.astype(previous[name].dtype) for name, array in result["prev"].items()}
        return {name: result[name] for name in kept if name in result}, state

    proteins = list(zip(keys, batches, states, strict=True))
    if len(proteins) == 1:
        return [fold(*proteins[0])]
    stacked = jax.vmap(fold)(*jax.tree.map(lambda *arrays: jnp.stack(arrays), *proteins))
    return [jax.tree.map(lambda array, row=row: array[row], stacked) for row in range(len(proteins))]


def _place_unknown(method: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
    """AlphaFold gives an unknown residue a frame but no atoms. This adds `positions`, in which it has alanine's.

    They are not recycled, so every other atom stays where AlphaFold puts it.
    """
    is_head = isinstance(context.module, folding.StructureModule | folding_multimer.StructureModule)
    if not is_head or context.method_name != "__call__":
        return method(*args, **kwargs)
    representations, batch, *rest = args
    unknown = batch["aatype"] == restype_order_with_x["X"]
    alanine = data_transforms.make_atom14_masks({"aatype": np.array([restype_order_with_x["A"]], np.int32)})
    changed = {name: jnp.where(unknown, row.T, batch[name].T).T for name, row in alanine.items() if name in batch}
    made = method(representations, batch | changed, *rest, **kwargs)
    positions = made["final_atom_positions"]
    return made | {"positions": positions, "final_atom_positions": jnp.where(unknown[:, None, None], 0, positions)}


def _unfused_pointwise(method: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
    """A monomer's attention over its templates, the only one with no gate, has one query. The kernel's tile has 64."""
    module: Any = context.module
    if isinstance(module, modules.Attention) and context.method_name == "__call__" and not module.config.gating:
        module.global_config = copy.deepcopy(module.global_config)
        module.global_config.use_pallas = False
    return method(*args, **kwargs)


def substituted(layers: Layers) -> contextlib.AbstractContextManager[Any]:
    interceptor = {"layouts": layouts.substitute, "fused": _unfused_pointwise}.get(layers)
    return hk.intercept_methods(interceptor) if interceptor else contextlib.nullcontext()


def model_config(architecture: Architecture) -> Any:
    config = configs.model_config(model_name(1 if architecture.templates else 3, architecture.multimer)).model
    config.global_config.eval_dropout = architecture.dropout
    config.calc_extended_ptm = False
    config.global_config.bfloat16 = architecture.bfloat16
    config.global_config.use_pallas = architecture.layers == "fused"
    config.global_config.subbatch_size = architecture.subbatch
    for head in _UNUSED_HEADS:
        config.heads[head].weight = 0.0
    trunk = config.embeddings_and_evoformer
    trunk.evoformer_num_block, trunk.extra_msa_stack_num_block = architecture.blocks, architecture.extra_blocks
    if architecture.multimer:
        trunk.num_msa, trunk.num_extra_msa = architecture.clusters, architecture.extra
    else:
        # It counts pairs of residues, so AlphaFold's own figure would take more kernel launches than the whole trunk.
        trunk.template.subbatch_size *= architecture.subbatch // LEAST_SUBBATCH
    return config
