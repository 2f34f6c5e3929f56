"""Running the network. Parameters are arguments, so models with the same layers share an executable."""

import time
import zipfile
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
from alphafold.model import utils

from hybrid.accelerators.selfcheck import is_out_of_memory
from hybrid.errors import HybridError, UsageError
from hybrid.fold.alphafold import compiles
from hybrid.fold.alphafold.inputs import Batch, Inputs
from hybrid.fold.alphafold.parameters import find_parameters
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.alphafold.program import Architecture, Device, blank_state, one_pass
from hybrid.fold.alphafold.settings import Settings

_TRUNK = "alphafold/alphafold_iteration/evoformer"


@dataclass
class Executable:
    run: Any
    seconds: float
    """To trace and compile, or to trace and find in JAX's cache."""
    is_timed: bool = False


class Network:
    """`weights` is the folder of parameter files. Each is loaded to the device when it is first needed."""

    def __init__(self, weights: Path, tuned: bool = True) -> None:
        self.device, self.tuned = Device.here(), tuned
        self.executables: dict[Hashable, Executable] = {}
        self._weights = weights
        self._parameters: dict[tuple[int, bool, bool], hk.Params] = {}
        self._too_large: set[Hashable] = set()

    def predict(self, proteins: Sequence[Inputs], model: int, stack: int = 1) -> list[Prediction]:
        """Fold proteins of one shape together, in an executable for `stack` of them.

        Raises MemoryError if even the architecture that needs least memory does not fit on the device.
        """
        settings, length = proteins[0].features.settings, proteins[0].length
        plain = self.plain_architecture(settings, model)
        parameters = self.parameters(model, settings.multimer, plain.templates)
        *ways, last = self.device.architectures(plain, length, self.tuned, stack)
        # The smallest architecture is always retried, since another program may have held the memory only briefly.
        for architecture in [*(way for way in ways if (way, length, stack) not in self._too_large), last]:
            try:
                return self._recycle(architecture, parameters, proteins, model, stack)
            except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._too_large.add((architecture, length, stack))
        # Raised outside the `except`, so that no traceback's frames keep device arrays alive.
        raise MemoryError

    def plain_architecture(self, settings: Settings, model: int) -> Architecture:
        templates = settings.reads_templates(model) and not settings.multimer
        parameters = self.parameters(model, settings.multimer, templates)
        blocks, extra_blocks = (
            len(parameters[f"{_TRUNK}/{name}/pair_transition/transition1"]["bias"])
            for name in ("evoformer_iteration", "extra_msa_stack")
        )
        bfloat16 = self.device.uses_bfloat16(settings)
        plain = Architecture(settings.multimer, settings.clusters, settings.extra, bfloat16, blocks, extra_blocks)
        return plain._replace(templates=templates, dropout=settings.dropout)

    def _recycle(
        self, architecture: Architecture, parameters: hk.Params, proteins: Sequence[Inputs], model: int, stack: int
    ) -> list[Prediction]:
        first, filled = proteins[0], [*proteins, *[proteins[-1]] * (stack - len(proteins))]
        settings, keys = first.features.settings, [jax.random.PRNGKey(protein.features.seed) for protein in filled]
        states = [blank_state(first.length) for _ in filled]
        shape = architecture, first.length, stack, first.features.depth * settings.multimer

        def batches(recycle: int) -> list[Batch]:
            has_layers = architecture.multimer or architecture.templates
            return [
                {name: array for name, array in protein.batch(recycle).items() if has_layers or "template" not in name}
                for protein in filled
            ]

        if shape not in self.executables:
            self.executables[shape] = _compile(architecture, parameters, keys, batches(0), states)
        executable, began = self.executables[shape], time.perf_counter()
        settled: dict[int, tuple[Any, int]] = {}
        for recycle in range(settings.recycles + 1):
            keys, subkeys = map(list, zip(*map(jax.random.split, keys), strict=True))
            results = executable.run(parameters, subkeys, batches(recycle), states)
            states = [state for _, state in results]
            for row, (outputs, _) in enumerate(results[: len(proteins)]):
                if row not in settled and _is_last(proteins[row], model, outputs, recycle):
                    settled[row] = outputs, recycle
            if len(settled) == len(proteins):
                break
        made = [_prediction(protein, model, *settled[row]) for row, protein in enumerate(proteins)]
        # Timings of a network with fewer blocks, as in tests, would mislead the planning for a real one.
        if not executable.is_timed and architecture.blocks == Architecture._field_defaults["blocks"]:
            executable.is_timed, each = True, (time.perf_counter() - began) / (recycle + 1) / stack
            noted = replace(settings, templates=architecture.templates)
            compiles.note(bool(self.device.memory), noted, first.length, executable.seconds, each)
        return made

    def parameters(self, model: int, multimer: bool, templates: bool = False) -> hk.Params:
        if (key := (model, multimer, templates)) not in self._parameters:
            path = find_parameters(self._weights, model, multimer)
            try:
                with np.load(path) as file:
                    # Monomer models 1 and 2 differ from the rest only by their template layers.
                    flat = {name: file[name] for name in file.files if multimer or templates or "template" not in name}
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                raise UsageError(f"cannot read {path}: {error}; download it again") from error
            self._parameters[key] = jax.device_put(utils.flat_params_to_haiku(flat, fuse=True, to_jnp=False))
        return self._parameters[key]


def _compile(*arguments: Any) -> Executable:
    began = time.perf_counter()
    compiled = one_pass.lower(*arguments).compile()
    return Executable(compiled, time.perf_counter() - began)


def _is_last(protein: Inputs, model: int, outputs: Any, recycle: int) -> bool:
    settings = protein.features.settings
    if recycle == settings.recycles or (recycle and settings.tolerance and outputs["tol"] < settings.tolerance):
        return True
    return settings.stop_at_score is not None and _prediction(protein, model, outputs, recycle).is_enough(settings)


def _prediction(protein: Inputs, model: int, outputs: Any, recycles: int) -> Prediction:
    found, features = jax.device_get(outputs), protein.features
    order = features.order
    if not (np.isfinite(found["positions"][order]).all() and np.isfinite(found["ptm"])):
        raise HybridError(f"model {model} gave numbers that are not finite; try --precision float32")
    return Prediction(
        model=model,
        seed=features.seed,
        positions=np.where(found["final_atom_mask"][..., None], found["positions"], np.nan)[order],
        plddt=found["plddt"][order],
        pae=found["predicted_aligned_error"][np.ix_(order, order)],
        ptm=float(found["ptm"]),
        iptm=float(found["iptm"]) if features.settings.multimer else None,
        recycles=recycles,
    )
