"""The draft model's stages: thin shells round the coevolution analysis and the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybrid.cluster.frameworks import prepare_jax
from hybrid.fold.draft.weights import find_checkpoint
from hybrid.fold.msa import Msa
from hybrid.fold.search.stages import Align, Target
from hybrid.fold.store import Slot, Summary, bundle
from hybrid.pipelines import Artifacts, Context

if TYPE_CHECKING:
    from hybrid.fold.draft.restraints import Floats
    from hybrid.fold.structure import Structure

# Raise it when a change to the code changes a structure, so that a resumed run does not mix old with new.
VERSION = 2


@dataclass(frozen=True)
class Features:
    sequence: str
    slot: Slot
    homologs: int
    couplings: "Floats"


@dataclass(frozen=True)
class Folded:
    slot: Slot
    homologs: int
    structure: "Structure"


class Featurize(Align):
    def proceed(self, target: Target, msa: Msa) -> Features:
        from hybrid.fold.draft.coevolution import coupling_scores

        return Features(target.chains[0], target.slot, msa.homologs, coupling_scores(msa.unpaired[0]))


@dataclass
class Predict:
    esm: str

    def setup(self, context: Context) -> None:
        device = prepare_jax(context.device, context.warn)
        from hybrid.fold.draft.model import DraftModel

        self.model = DraftModel(find_checkpoint(self.esm), context.seed, stacked=device == "gpu")

    def __call__(self, batch: list[Features]) -> list[Folded]:
        structures = self.model.predict([item.sequence for item in batch], [item.couplings for item in batch])
        return [Folded(item.slot, item.homologs, one) for item, one in zip(batch, structures, strict=True)]


class Finish:
    def __call__(self, batch: list[Folded]) -> list[Artifacts]:
        return [
            Artifacts(
                {item.slot.outputs: bundle({"structures/{id}.pdb": item.structure.pdb()})},
                Summary(item.homologs, confidence=round(float(item.structure.confidence.mean()), 1), model="draft"),
            )
            for item in batch
        ]
