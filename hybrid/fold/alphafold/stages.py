"""AlphaFold2's stages. A query is split by seed, and `finish` joins its predictions again."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.accelerators.environment import prepare_jax
from hybrid.accelerators.selfcheck import Kernels, cause_of, is_out_of_memory
from hybrid.errors import HybridError, UsageError
from hybrid.fold.alphafold.plan import Order
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.msa import Msa
from hybrid.fold.search.stages import Aligned
from hybrid.fold.store import pack
from hybrid.fold.templates.template import Template
from hybrid.pipelines import Artifacts, Context, Failed, Split

if TYPE_CHECKING:
    from hybrid.fold.alphafold.features import Features
    from hybrid.fold.alphafold.inputs import Inputs
    from hybrid.fold.alphafold.prediction import Prediction


@dataclass(frozen=True)
class SeedRun:
    """Several models with one seed, which share their features. `models` gives each one's name in the store."""

    settings: Settings
    bucket: int
    seed: int
    models: dict[int, str]
    templates: dict[str, tuple[Template, ...]] = field(default_factory=dict)
    later: dict[int, dict[int, str]] = field(default_factory=dict)
    """Under a score to stop at: the `models` of each further seed, to run until the score is reached."""


class SplitBySeed:
    def __call__(self, batch: list[Aligned]) -> list[Split]:
        return [Split([(run, query.msa) for run in _seed_runs(query.order)], query) for query in batch]


def _seed_runs(order: Order) -> list[SeedRun]:
    runs = [SeedRun(order.settings, order.bucket, *seed, order.templates) for seed in order.missing.items()]
    if runs and order.settings.stop_at_score is not None:
        return [replace(runs[0], later={run.seed: run.models for run in runs[1:]})]
    return runs


@dataclass(frozen=True)
class Featurized:
    run: SeedRun
    features: "Features"

    def shape(self) -> tuple[int, ...]:
        """Equal for the items that share an executable."""
        settings = self.features.settings
        return self.run.bucket, settings.clusters, self.features.depth * settings.multimer

    def next_seed(self) -> "Featurized":
        (seed, models), *later = self.run.later.items()
        return Featurized(replace(self.run, seed=seed, models=models, later=dict(later)), self.features.with_seed(seed))


class Featurize:
    def __call__(self, batch: list[tuple[SeedRun, Msa]]) -> list[Featurized]:
        from hybrid.fold.alphafold.features import make_features

        return [Featurized(run, make_features(msa, run.settings, run.seed, run.templates)) for run, msa in batch]


@dataclass
class Predict:
    """A call's items share a shape. While one stack runs, a thread uploads the next and packs earlier results."""

    weights: Path
    settings: Settings
    kernels: Kernels = "auto"
    stack: int = 1
    unified_memory: bool = False

    def setup(self, context: Context) -> None:
        prepare_jax(context.device, context.warn, self.unified_memory)
        from hybrid.fold.alphafold import selfcheck
        from hybrid.fold.alphafold.inputs import Uploader
        from hybrid.fold.alphafold.network import Network

        self.context, self.uploader, self.helper = context, Uploader(), ThreadPoolExecutor(1, "hybrid-upload")
        self.network = network = Network(self.weights, tuned=self.kernels != "plain")
        bfloat16 = network.device.uses_bfloat16(self.settings)
        layers = network.device.tuned_layers(bfloat16)
        self.check = selfcheck.self_check(layers, bfloat16)
        if layers == "plain" and not network.device.memory:
            network.tuned = False
            if self.kernels == "tuned":
                context.warn("--kernels tuned: in bfloat16 a CPU has only the plain path")
        elif self.kernels == "auto":
            network.tuned = selfcheck.passes(layers, bfloat16, context.warn, context.restarts)

    def __call__(self, batch: list[Featurized]) -> list[Artifacts | Failed]:
        from hybrid.fold.alphafold.buckets import stack_size

        bucket, rows = batch[0].run.bucket, batch[0].features.settings.clusters
        size = stack_size(bucket, rows, self.stack) if self.network.tuned else 1
        groups = (list(group) for _, group in itertools.groupby(batch, lambda item: list(item.run.models)))
        stacks = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
        uploads = [self.helper.submit(self._upload, stack, bucket) for stack in stacks]
        results: list[Future[Artifacts | Failed]] = []
        for stack in stacks:
            for item, made in zip(stack, self._fold(stack, bucket, size, uploads.pop(0)), strict=True):
                results.append(self.helper.submit(_packed, item, self._fold_later_seeds(item, made, size)))
        return [result.result() for result in results]

    def _fold_later_seeds(
        self, item: Featurized, made: "list[Prediction] | Failed", size: int
    ) -> "list[Prediction] | Failed":
        while item.run.later and not isinstance(made, Failed) and not made[-1].is_enough(item.run.settings):
            item = item.next_seed()
            (more,) = self._fold([item], item.run.bucket, size)
            made = more if isinstance(more, Failed) else made + more
        return made

    def _upload(self, items: list[Featurized], length: int) -> "list[Inputs]":
        return [self.uploader.upload(item.features, length) for item in items]

    def _fold(
        self, items: list[Featurized], padded: int, size: int, upload: "Future[list[Inputs]] | None" = None
    ) -> "list[list[Prediction] | Failed]":
        length = len(items[0].features.order)
        try:
            # A prefetch can run out of memory while the previous protein is on the device, so it is retried.
            is_ahead = upload and not upload.exception()
            proteins = (upload if upload and is_ahead else self.helper.submit(self._upload, items, padded)).result()
            return [*self._run_models(proteins, list(items[0].run.models), size)]
        except (HybridError, UsageError) as error:
            failed = Failed(str(error))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            failed = Failed(f"out of memory at {length:,} residues; lower --max-msa, or fold its domains one by one")
            # Padding must not be what makes a query too large for the device.
            if size == 1 and padded > length:
                return self._fold(items, length, 1)
        return [failed] if size == 1 else [self._fold([item], padded, 1)[0] for item in items]

    def _run_models(self, proteins: "list[Inputs]", models: list[int], size: int) -> "list[list[Prediction]]":
        """A protein leaves the stack once it reaches the score to stop at."""
        made: list[list[Prediction]] = [[] for _ in proteins]
        settings, rows = proteins[0].features.settings, list(range(len(proteins)))
        for model in models:
            for row, prediction in zip(rows, self._predict([proteins[row] for row in rows], model, size), strict=True):
                made[row].append(prediction)
            if not (rows := [row for row in rows if not made[row][-1].is_enough(settings)]):
                break
        return made

    def _predict(self, proteins: "list[Inputs]", model: int, size: int) -> "list[Prediction]":
        """A tuned path that passed its check may still fail on a real shape."""
        network = self.network
        try:
            return network.predict(proteins, model, size)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, UsageError) or not network.tuned or self.kernels != "auto":
                raise
            cause = cause_of(error)
        network.tuned = False
        try:
            made = [network.predict([protein], model)[0] for protein in proteins]
        except Exception:
            network.tuned = True  # The plain path fails too, so the tuned one is not at fault.
            raise
        self.context.warn(self.check.complaint(cause))
        return made


def _packed(item: Featurized, made: "list[Prediction] | Failed") -> Artifacts | Failed:
    if isinstance(made, Failed):
        return made
    names = {item.run.seed: item.run.models} | item.run.later
    return Artifacts({names[each.seed][each.model]: pack(each.pack()) for each in made}, made)
