"""What AlphaFold2 has to do for a batch, decided in the driver before anything starts."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.fold.alphafold.parameters import find_parameters, parameters_id
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.config import FoldConfig
from hybrid.fold.inputs.query import Query
from hybrid.fold.search.hits import MAX_HITS
from hybrid.fold.store import Slot, Store, store_name

# Raise it when a change to the code changes a prediction or its files.
VERSION = 1
# With an early stop, a prediction is taken to end after this many recycles.
_USUAL_RECYCLES = 3
_USUAL_COMPRESSION = 10
# AlphaFold keeps this many of each chain's rows in a complex.
_COMPLEX_ROWS = 2048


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
        from hybrid.fold.alphafold import compiles
        from hybrid.fold.alphafold.buckets import choose_buckets, stack_size

        assert config.weights
        bare = next((query for query in queries if query.unaligned), None)
        if bare and not config.searches and not config.single_sequence:
            raise UsageError(
                f'"{bare.id}" has no alignment: give --db or A3M files, or accept far worse with --single-sequence'
            )
        self.weights, self._plots = config.weights.absolute(), config.plots
        self._seeds = range(config.seed, config.seed + config.seeds)
        self.seed_runs, self.parameter_bytes = len(queries) * config.seeds, 0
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
            costs = compiles.costs(on_gpu, settings)
            # Finished queries count too, so that a resumed run meets the shapes that it has compiled.
            self._buckets[multimer] = choose_buckets(
                (query.length for query in queries if (len(query.chains) > 1) == multimer),
                rows=settings.clusters,
                passes=len(paths) * config.seeds * (recycles + 1),
                compile_cost=costs.compiling,
                replicas=replicas,
                compiled=costs.loading,
            )
        self.feature_bytes = max(
            (self._feature_bytes(query, config.searches or bool(query.chain_a3ms)) for query in queries), default=0
        )
        """The most that one item's features take. For a compressed A3M file it is an estimate."""
        self.stack = self.batch = 1
        """`stack` is the most proteins in one pass on the GPU, and `batch` the most in one call of the stage."""
        if on_gpu and queries:
            # Where long proteins take most of the time, stacking the short ones would not repay its compiles.
            typical = (sum(query.length**2 for query in queries) / len(queries)) ** 0.5
            rows, each = max(settings.clusters for settings in self._settings.values()), self.seed_runs // replicas
            self.stack = 1 if config.kernels == "plain" else stack_size(typical, rows, each)
            # With two stacks in a call, one is uploaded while the other runs. A short run balances better with one.
            self.batch = self.stack * (2 if each >= 8 * self.stack else 1)

    def _feature_bytes(self, query: Query, searched: bool) -> int:
        """An upper bound: a residue, deletions and two masks per alignment cell, each pass's sample, and atom data."""
        settings, cells = self._settings[len(query.chains) > 1], _cells(query, searched)
        sample = min(cells, settings.clusters * query.length) + 4 * (
            cells // query.length + settings.clusters + settings.extra
        )
        return 5 * cells + (settings.recycles + 1) * sample + 8192 * query.length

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
                if packed := store.reusable(name):
                    made.append(packed)
                else:
                    missing.setdefault(seed, {})[model] = name
        return Order(settings, self._buckets[multimer][query.length], tuple(made), missing)


def _cells(query: Query, searched: bool) -> int:
    """The alignment's rows × columns. A complex has a block of rows for each distinct chain, and a paired block."""
    blocks = len(set(query.chains)) + (len(set(query.chains)) > 1)
    if not query.a3m:
        return blocks * query.length * (1 + searched * (MAX_HITS if len(query.chains) == 1 else _COMPLEX_ROWS))
    with contextlib.suppress(OSError):  # It is reported when the file is read.
        size = query.a3m.stat().st_size * (1 if query.a3m.suffix.lower() == ".a3m" else _USUAL_COMPRESSION)
        # The file has each chain once, however many copies there are.
        return size * query.length // sum(map(len, set(query.chains))) + blocks * query.length
    return 0
