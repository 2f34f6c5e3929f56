"""Running the network. Parameters are arguments, so all five models share each shape's executable."""

import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from alphafold.model import config as configs
from alphafold.model import modules, modules_multimer, utils

from hybrid.errors import HybridError, UsageError
from hybrid.fold.alphafold.features import Arrays, Features, pad
from hybrid.fold.alphafold.parameters import find_parameters, model_name
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.alphafold.settings import Settings

_TRUNK = "alphafold/alphafold_iteration/evoformer"
_UNUSED_HEADS = ("distogram", "masked_msa", "experimentally_resolved")
# AlphaFold attends over four rows at a time to save memory. Doing all at once compiles faster, where it fits.
_MOST_ATTENTION_BYTES = 256 << 20


class Architecture(NamedTuple):
    """With the arrays' shapes, all that an executable depends on."""

    multimer: bool
    clusters: int
    extra: int
    bfloat16: bool
    chunked: bool
    blocks: int
    extra_blocks: int


class Network:
    """`weights` is the folder of parameter files. Each is loaded to the device when it is first needed."""

    def __init__(self, weights: Path, on_gpu: bool = False) -> None:
        self._weights, self._on_gpu = weights, on_gpu
        self._parameters: dict[tuple[int, bool], hk.Params] = {}

    def predict(self, features: Features, model: int, seed: int, length: int) -> Prediction:
        """Fold, padded to `length` residues. Raises MemoryError if the device cannot hold that."""
        try:
            return self._recycle(features, model, seed, length)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
        # Raised here, it keeps no traceback whose frames would hold on to the device's memory.
        raise MemoryError

    def _recycle(self, features: Features, model: int, seed: int, length: int) -> Prediction:
        settings = features.settings
        parameters = self._load(model, settings.multimer)
        architecture = self._architecture(settings, parameters, length)
        key, previous = jax.random.PRNGKey(seed), blank_state(length)
        for recycle in range(settings.recycles + 1):
            if not settings.multimer:
                sample = {name: array[recycle] for name, array in features.arrays.items()}
                batch = pad(sample, multimer=False, length=length)
            elif recycle == 0:
                batch = jax.device_put(pad(features.arrays, multimer=True, length=length))
            key, subkey = jax.random.split(key)
            outputs, previous = one_pass(architecture, parameters, subkey, batch, previous)
            if recycle and settings.tolerance and outputs["tol"] < settings.tolerance:
                break
        found, order = jax.device_get(outputs), features.order
        if not (np.isfinite(found["final_atom_positions"][order]).all() and np.isfinite(found["ptm"])):
            raise HybridError(f"model {model} gave numbers that are not finite; try --precision float32")
        positions = np.where(found["final_atom_mask"][..., None], found["final_atom_positions"], np.nan)[order]
        return Prediction(
            model=model,
            seed=seed,
            positions=positions,
            plddt=found["plddt"][order],
            pae=found["predicted_aligned_error"][np.ix_(order, order)],
            ptm=float(found["ptm"]),
            iptm=float(found["iptm"]) if settings.multimer else None,
            recycles=recycle,
        )

    def _load(self, model: int, multimer: bool) -> hk.Params:
        if (model, multimer) not in self._parameters:
            path = find_parameters(self._weights, model, multimer)
            try:
                with np.load(path) as file:
                    # Monomer models 1 and 2 differ from the rest only by their template layers.
                    flat = {name: file[name] for name in file.files if multimer or "template" not in name}
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                raise UsageError(f"cannot read {path}: {error}; download it again") from error
            parameters = utils.flat_params_to_haiku(flat, fuse=True, to_jnp=False)
            self._parameters[model, multimer] = jax.tree.map(jnp.asarray, parameters)
        return self._parameters[model, multimer]

    def _architecture(self, settings: Settings, parameters: hk.Params, length: int) -> Architecture:
        # A CPU only emulates bfloat16.
        bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and self._on_gpu)
        logits = length * max(length * max(length, settings.clusters, settings.extra), settings.clusters**2)
        # In bfloat16 the order of operations shows in the structure, so there it stays ColabFold's.
        chunked = bfloat16 or logits * 8 * 4 > _MOST_ATTENTION_BYTES
        blocks, extra_blocks = (
            len(parameters[f"{_TRUNK}/{stack}/pair_transition/transition1"]["bias"])
            for stack in ("evoformer_iteration", "extra_msa_stack")
        )
        return Architecture(
            settings.multimer, settings.clusters, settings.extra, bfloat16, chunked, blocks, extra_blocks
        )


def blank_state(length: int) -> Arrays:
    """What is recycled, before the first pass. It is held in half precision, as in ColabFold."""
    shapes = {"prev_msa_first_row": (256,), "prev_pair": (length, 128), "prev_pos": (37, 3)}
    return {name: np.zeros((length, *shape), np.float16) for name, shape in shapes.items()}


@partial(jax.jit, static_argnums=0)
def one_pass(
    architecture: Architecture, parameters: hk.Params, key: jax.Array, batch: Arrays, previous: Arrays
) -> tuple[Arrays, Arrays]:
    """The outputs that are kept, and the state for the next pass. The rest never leaves the device."""
    module = modules_multimer.AlphaFold if architecture.multimer else modules.AlphaFold_noE
    config = _config(architecture)
    forward = hk.transform(lambda inputs: module(config)(inputs, is_training=False))
    with warnings.catch_warnings():
        # The multimer asks for int64 indices, and does as well with int32.
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        result = forward.apply(parameters, key, {**batch, "prev": previous})
    result |= result["structure_module"]
    kept = ("final_atom_positions", "final_atom_mask", "plddt", "predicted_aligned_error", "ptm", "iptm", "tol")
    state = {name: array.astype(jnp.float16) for name, array in result["prev"].items()}
    return {name: result[name] for name in kept if name in result}, state


def _config(architecture: Architecture) -> Any:
    config = configs.model_config(model_name(3, architecture.multimer)).model
    config.calc_extended_ptm = False
    config.global_config.bfloat16 = architecture.bfloat16
    if not architecture.chunked:
        config.global_config.subbatch_size = 1 << 16
    for head in _UNUSED_HEADS:
        config.heads[head].weight = 0.0
    trunk = config.embeddings_and_evoformer
    trunk.evoformer_num_block, trunk.extra_msa_stack_num_block = architecture.blocks, architecture.extra_blocks
    if architecture.multimer:
        trunk.num_msa, trunk.num_extra_msa = architecture.clusters, architecture.extra
    return config
