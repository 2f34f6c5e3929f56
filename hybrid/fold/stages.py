"""The stages of `fold`: thin shells round the search, the coevolution analysis and the draft model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybrid.cluster.frameworks import prepare_jax
from hybrid.errors import UsageError
from hybrid.fold.alignment import Alignment, ShardHits, align
from hybrid.fold.database import Shard, read_chunks
from hybrid.fold.store import Prediction, Slot, pack_alignment, pack_text
from hybrid.fold.weights import find_checkpoint
from hybrid.pipelines import Artifacts, Context, Failed, Joined, Split

if TYPE_CHECKING:
    from hybrid.fold.restraints import Floats
    from hybrid.fold.structure import Structure


@dataclass(frozen=True)
class Target:
    """A distinct sequence, with its alignment if an earlier run left one."""

    sequence: str
    slot: Slot
    alignment: Alignment | None = None


@dataclass(frozen=True)
class Lookup:
    sequence: str
    shard: Shard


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


@dataclass
class Scatter:
    shards: list[Shard]

    def __call__(self, targets: list[Target]) -> list[Split]:
        return [
            Split([] if target.alignment else [Lookup(target.sequence, shard) for shard in self.shards], target)
            for target in targets
        ]


class Search:
    def __call__(self, lookups: list[Lookup]) -> list[ShardHits] | list[Failed]:
        """A batch is keyed by shard, so one reading of the file serves all of it."""
        from hybrid.fold.search import search

        try:
            return search([lookup.sequence for lookup in lookups], read_chunks(lookups[0].shard))
        except UsageError as error:
            return [Failed(str(error))] * len(lookups)


class Featurize:
    def __call__(self, batch: list[Joined[Target, ShardHits]]) -> list[Artifacts]:
        from hybrid.fold.coevolution import coupling_scores

        results = []
        for joined in batch:
            target = joined.whole
            alignment = target.alignment or align(target.sequence, joined.parts)
            features = Features(target.sequence, target.slot, len(alignment.rows), coupling_scores(alignment))
            results.append(Artifacts({target.slot.alignment: pack_alignment(alignment)}, features))
        return results


@dataclass
class Predict:
    esm: str

    def setup(self, context: Context) -> None:
        prepare_jax(context.device)
        from hybrid.fold.draft import DraftModel

        self.model = DraftModel(find_checkpoint(self.esm), context.seed, stacked=context.device == "gpu")

    def __call__(self, batch: list[Features]) -> list[Folded]:
        structures = self.model.predict([item.sequence for item in batch], [item.couplings for item in batch])
        return [Folded(item.slot, item.homologs, one) for item, one in zip(batch, structures, strict=True)]


class Finish:
    def __call__(self, batch: list[Folded]) -> list[Artifacts]:
        return [
            Artifacts(
                {item.slot.structure: pack_text(item.structure.pdb())},
                Prediction(round(float(item.structure.confidence.mean()), 1), item.homologs),
            )
            for item in batch
        ]
