"""What AlphaFold2 has to do for a batch, decided in the driver before anything starts."""

from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.alphafold.parameters import find_parameters, parameters_id
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.config import FoldConfig
from hybrid.fold.inputs.queries import Query
from hybrid.fold.store import Slot, Store, store_name

# Raise it when a change to the code changes a prediction or its files.
VERSION = 1
# With an early stop, a prediction is taken to end after this many recycles.
_USUAL_RECYCLES = 3


@dataclass(frozen=True)
class Order:
    """One query's predictions: those that the store holds, and those still to make."""

    settings: Settings
    bucket: int
    made: tuple[bytes, ...]
    missing: dict[int, dict[int, str]]
    """By seed and then by model, each one's name in the store."""


class Plan:
    """Single chains go to the pTM models and complexes to the multimer's, whatever else is in the batch."""

    def __init__(self, config: FoldConfig, queries: list[Query], on_gpu: bool, replicas: int) -> None:
        from hybrid.fold.alphafold.buckets import COMPILE_ON_CPU, COMPILE_ON_GPU, choose_buckets

        assert config.weights
        bare = next((query for query in queries if not query.a3m), None)
        if bare and not config.db and not config.single_sequence:
            raise UsageError(
                f'"{bare.id}" has no alignment: give --db or A3M files, or accept far worse with --single-sequence'
            )
        self.weights, self._plots = config.weights.absolute(), config.plots
        self._seeds = range(config.seed, config.seed + config.seeds)
        self.jobs, self.parameter_bytes = len(queries) * config.seeds, 0
        self.parameter_files: list[Path] = []
        self._settings: dict[bool, Settings] = {}
        self._parameters: dict[bool, dict[int, str]] = {}
        self._buckets: dict[bool, dict[int, int]] = {}
        for multimer in {len(query.chains) > 1 for query in queries}:
            settings = self._settings[multimer] = config.settings(multimer)
            paths = {model: find_parameters(config.weights, model, multimer) for model in sorted(config.models)}
            self._parameters[multimer] = {model: parameters_id(path, multimer) for model, path in paths.items()}
            self.parameter_bytes += sum(path.stat().st_size for path in paths.values())
            self.parameter_files += [path.absolute() for path in paths.values()]
            recycles = min(settings.recycles, _USUAL_RECYCLES) if settings.tolerance else settings.recycles
            # Finished queries count too, so that a resumed run meets the shapes that it has compiled.
            self._buckets[multimer] = choose_buckets(
                (query.length for query in queries if (len(query.chains) > 1) == multimer),
                rows=settings.clusters,
                passes=len(paths) * config.seeds * (recycles + 1),
                compile_cost=COMPILE_ON_GPU if on_gpu else COMPILE_ON_CPU,
                replicas=replicas,
            )

    def identity(self, query: Query) -> object:
        multimer = len(query.chains) > 1
        return [VERSION, self._settings[multimer], self._parameters[multimer], list(self._seeds), self._plots]

    def order(self, query: Query, slot: Slot, store: Store) -> Order:
        multimer = len(query.chains) > 1
        settings, made = self._settings[multimer], []
        missing: dict[int, dict[int, str]] = {}
        for seed in self._seeds:
            for model, parameters in self._parameters[multimer].items():
                name = store_name([VERSION, slot.alignment, settings, model, parameters, seed], "npz.gz")
                if packed := store.read(name):
                    made.append(packed)
                else:
                    missing.setdefault(seed, {})[model] = name
        return Order(settings, self._buckets[multimer][query.length], tuple(made), missing)
