"""AlphaFold2's stages. A query is split by seed, and its predictions meet again to be ranked."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid.cluster.frameworks import prepare_jax
from hybrid.errors import HybridError, UsageError
from hybrid.fold.alphafold.plan import Order
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.msa import Msa
from hybrid.fold.search.stages import Align, Target
from hybrid.fold.store import Relaxation, Slot, Summary, bundle, pack
from hybrid.pipelines import Artifacts, Context, Failed, Joined, Split

if TYPE_CHECKING:
    from hybrid.fold.alphafold.features import Features
    from hybrid.fold.alphafold.prediction import Prediction
    from hybrid.fold.structure import Structure


@dataclass(frozen=True)
class Job:
    """Several models with one seed, which share their features. `models` gives each one's name in the store."""

    settings: Settings
    bucket: int
    seed: int
    models: dict[int, str]


@dataclass(frozen=True)
class Pending:
    slot: Slot
    msa: Msa
    order: Order


@dataclass(frozen=True)
class Best:
    slot: Slot
    summary: Summary
    structure: "Structure"


class Assign(Align):
    def proceed(self, target: Target, msa: Msa) -> Split:
        order: Order = target.order
        jobs = [Job(order.settings, order.bucket, seed, models) for seed, models in order.missing.items()]
        return Split([(job, msa) for job in jobs], Pending(target.slot, msa, order))


@dataclass(frozen=True)
class Featurized:
    job: Job
    features: "Features"

    def shape(self) -> tuple[int, ...]:
        """Equal for the items that share an executable."""
        settings, arrays = self.features.settings, self.features.arrays
        return self.job.bucket, settings.clusters, len(arrays["msa"]) if settings.multimer else 0


class Featurize:
    def __call__(self, batch: list[tuple[Job, Msa]]) -> list[Featurized]:
        from hybrid.fold.alphafold.features import make_features

        return [Featurized(job, make_features(msa, job.settings, job.seed)) for job, msa in batch]


@dataclass
class Predict:
    weights: Path

    def setup(self, context: Context) -> None:
        device = prepare_jax(context.device, context.warn)
        from hybrid.fold.alphafold.network import Network

        self.network = Network(self.weights, on_gpu=device == "gpu")

    def __call__(self, batch: list[Featurized]) -> list[Artifacts | Failed]:
        return [self._run(item) for item in batch]

    def _run(self, item: Featurized) -> Artifacts | Failed:
        job, length = item.job, len(item.features.order)
        # Padding must not be what makes a query too large for the device.
        for padded in dict.fromkeys((job.bucket, length)):
            try:
                made = [self.network.predict(item.features, model, job.seed, padded) for model in job.models]
            except MemoryError:
                continue
            except (HybridError, UsageError) as error:
                return Failed(str(error))
            return Artifacts({job.models[one.model]: pack(one.pack()) for one in made}, made)
        return Failed(f"out of memory at {length:,} residues; lower --max-msa, or fold its domains one by one")


@dataclass
class Finish:
    plots: bool
    relax: bool

    def __call__(self, batch: "list[Joined[Pending, list[Prediction]]]") -> list[Artifacts]:
        from hybrid.fold.alphafold import outputs
        from hybrid.fold.alphafold.prediction import Prediction

        results = []
        for joined in batch:
            slot, msa, order = joined.whole.slot, joined.whole.msa, joined.whole.order
            ranked = outputs.rank(itertools.chain(map(Prediction.unpack, order.made), *joined.parts))
            files = outputs.files(ranked, msa, order.settings.family, self.plots)
            best = ranked[0]
            summary = Summary(
                msa.homologs,
                msa.pairs,
                confidence=round(float(best.plddt.mean()), 1),
                ptm=round(best.ptm, 3),
                iptm=None if best.iptm is None else round(best.iptm, 3),
                model=outputs.tag(best, order.settings.family),
            )
            result = Best(slot, summary, outputs.structure(best, msa.chains)) if self.relax else summary
            results.append(Artifacts({slot.outputs: bundle(files)}, result))
        return results


class Keep:
    """Settles a query beside `Relax`, so that it keeps its model even if OpenMM kills its worker."""

    def __call__(self, batch: list[Best]) -> list[Summary]:
        return [best.summary for best in batch]


class Relax:
    def setup(self, context: Context) -> None:
        self.context = context

    def __call__(self, batch: list[Best]) -> list[Artifacts | Relaxation]:
        return [self._relax(best) for best in batch]

    def _relax(self, best: Best) -> Artifacts | Relaxation:
        from hybrid.fold.alphafold.outputs import model_file
        from hybrid.fold.alphafold.relax import relax

        try:
            pdb = relax(best.structure, self.context.threads).pdb()
        except HybridError as error:
            return Relaxation(str(error))
        files = {"structures/{id}.pdb": pdb, model_file(f"relaxed_rank_001_{best.summary.model}.pdb"): pdb}
        return Artifacts({best.slot.relaxed: bundle(files)}, Relaxation())
