"""What AlphaFold2 has to do for a batch, decided in the driver before anything starts."""

import contextlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.fold.alphafold.parameters import find_parameters, parameters_id
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.alphafold.settings import TEMPLATE_MODELS, Settings
from hybrid.fold.config import FoldConfig
from hybrid.fold.inputs.query import CHAIN_NAMES, Query
from hybrid.fold.search.hits import MAX_HITS
from hybrid.fold.store import Slot, Store, store_name
from hybrid.fold.templates.sources import Sources, read_sources
from hybrid.fold.templates.template import MAX_TEMPLATES, Template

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
    templates: dict[str, tuple[Template, ...]] = field(default_factory=dict)
    """Each distinct chain's, once they are matched."""

    def predictions(self, new: Iterable[Prediction]) -> list[Prediction]:
        """With the stored ones, by seed and then by model, up to the first that reaches `--stop-at-score`."""
        made = sorted([*map(Prediction.unpack, self.made), *new], key=lambda each: (each.seed, each.model))
        return made[: next((count for count, each in enumerate(made, 1) if each.is_enough(self.settings)), None)]

    def template_names(self, chains: tuple[str, ...]) -> str:
        """ColabFold's JSON."""
        names = ([template.name for template in self.templates[chain]] for chain in chains)
        return json.dumps(dict(zip(CHAIN_NAMES, names, strict=False)))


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
        # Under a score to stop at, a query's seeds run one after another.
        self.seed_runs = len(queries) * (config.seeds if config.stop_at_score is None else 1)
        self.parameter_bytes, self.templates = 0, _template_sources(config, queries)
        self.parameter_files: list[Path] = []
        self._settings: dict[bool, Settings] = {}
        self._parameters: dict[bool, dict[int, str]] = {}
        self._buckets: dict[bool, dict[int, int]] = {}
        for multimer in {len(query.chains) > 1 for query in queries}:
            settings = self._settings[multimer] = _settings(config, multimer)
            paths = {model: find_parameters(config.weights, model, multimer) for model in sorted(config.models)}
            self._parameters[multimer] = {
                model: parameters_id(path, multimer, settings.reads_templates(model)) for model, path in paths.items()
            }
            self.parameter_bytes += sum(path.stat().st_size for path in paths.values())
            self.parameter_files += [path.absolute() for path in paths.values()]
            recycles = min(settings.recycles, _USUAL_RECYCLES) if settings.tolerance else settings.recycles
            costs = compiles.costs(on_gpu, settings)
            # Finished queries count too, so that a resumed run meets the shapes that it has compiled.
            lengths = [query.length for query in queries if (len(query.chains) > 1) == multimer]
            if settings.dropout:
                # Dropout draws its masks by shape, so padding would make a result depend on the run's other queries.
                self._buckets[multimer] = {length: length for length in lengths}
                continue
            self._buckets[multimer] = choose_buckets(
                lengths,
                rows=settings.clusters,
                passes=len(paths) * config.seeds * (recycles + 1),
                compile_cost=costs.compiling * len({settings.reads_templates(model) for model in paths}),
                replicas=replicas,
                compiled=costs.loading,
            )
        self.feature_bytes = max(
            (
                self._feature_bytes(query, len(config.db) or int(config.searches or bool(query.chain_a3ms)))
                for query in queries
            ),
            default=0,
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

    def _feature_bytes(self, query: Query, databases: int) -> int:
        """An upper bound: a residue, deletions and two masks per alignment cell, each pass's sample, and atom data."""
        settings, cells = self._settings[len(query.chains) > 1], _cells(query, databases)
        sample = min(cells, settings.clusters * query.length) + 4 * (
            cells // query.length + settings.clusters + settings.extra
        )
        return 5 * cells + (settings.recycles + 1) * sample + 8192 * query.length

    def identity(self, query: Query) -> object:
        multimer = len(query.chains) > 1
        settings, seeds = self._settings[multimer], list(self._seeds)
        names = [chain.name for chain in self.templates.own] if self.templates and settings.templates else []
        return [VERSION, settings, self._parameters[multimer], seeds, self._plots, *self._also(query), *names]

    def _also(self, query: Query) -> list[object]:
        """What only some predictions depend on."""
        templates = [self.templates.id] if self.templates and self._settings[len(query.chains) > 1].templates else []
        return [*templates, *["UNK has atoms"] * any("X" in chain for chain in query.chains)]

    def order(self, query: Query, slot: Slot, store: Store) -> Order:
        multimer = len(query.chains) > 1
        settings, made = self._settings[multimer], []
        missing: dict[int, dict[int, str]] = {}
        for seed, (model, parameters) in itertools.product(self._seeds, self._parameters[multimer].items()):
            name = store_name(
                [VERSION, slot.alignment, settings, model, parameters, seed, *self._also(query)], "npz.gz"
            )
            if packed := store.reusable(name):
                made.append(packed)
                if settings.stop_at_score is not None and Prediction.unpack(packed).is_enough(settings):
                    break
            else:
                missing.setdefault(seed, {})[model] = name
        return Order(settings, self._buckets[multimer][query.length], tuple(made), missing)


def _template_sources(config: FoldConfig, queries: list[Query]) -> Sources | None:
    if not (config.template_path or config.templates):
        if config.max_template_date:
            raise UsageError("--max-template-date needs templates: give --templates or --template-path")
        return None
    monomers = sum(len(query.chains) == 1 for query in queries)
    if monomers and not _settings(config, multimer=False).templates:
        problem = "only models 1 and 2 read the templates of a single chain, and --models has neither"
        if monomers == len(queries):
            raise UsageError(f"{problem}: add one, or leave out the templates")
        say(f"warning: {problem}, so only the complexes get templates")
    return read_sources(config.template_path, config.templates, config.max_template_date)


def _settings(config: FoldConfig, multimer: bool) -> Settings:
    settings = replace(config.settings(multimer), dropout=config.use_dropout)
    if config.stop_at_score is not None:
        settings = replace(settings, stop_at_score=float(config.stop_at_score), rank=config.rank)
    if not (config.template_path or config.templates) or not (multimer or set(config.models) & set(TEMPLATE_MODELS)):
        return settings
    # As in ColabFold, templates take four cluster rows in all of a monomer's models.
    # With --single-sequence, four are added first.
    clusters = settings.clusters + MAX_TEMPLATES * (config.single_sequence - (not multimer))
    if clusters < 1:
        raise UsageError(
            f"--max-msa {config.max_msa}: templates take {MAX_TEMPLATES} of the cluster rows, so give more"
        )
    return replace(settings, templates=True, clusters=clusters)


def _cells(query: Query, databases: int) -> int:
    """The alignment's rows × columns. A complex has a block of rows for each distinct chain, and a paired block."""
    blocks = len(set(query.chains)) + (len(set(query.chains)) > 1)
    if not query.a3m:
        rows = databases * MAX_HITS if len(query.chains) == 1 else bool(databases) * _COMPLEX_ROWS
        return blocks * query.length * (1 + rows)
    with contextlib.suppress(OSError):  # It is reported when the file is read.
        size = query.a3m.stat().st_size * (1 if query.a3m.suffix.lower() == ".a3m" else _USUAL_COMPRESSION)
        # The file has each chain once, however many copies there are.
        return size * query.length // sum(map(len, set(query.chains))) + blocks * query.length
    return 0
