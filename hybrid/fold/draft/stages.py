"""The draft model's stages: thin shells round the coevolution analysis and the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hybrid.accelerators.environment import prepare_jax
from hybrid.accelerators.selfcheck import Kernels
from hybrid.fold.draft.buckets import length_bucket
from hybrid.fold.draft.weights import find_checkpoint
from hybrid.fold.search.stages import Aligned
from hybrid.fold.store import Slot, bundle
from hybrid.fold.summary import Summary
from hybrid.pipelines import Artifacts, Context

if TYPE_CHECKING:
    from hybrid.fold.draft.model import Problem
    from hybrid.fold.draft.restraints import Floats

# Raise it when a change to the code changes a structure, so that a resumed run does not mix old with new.
VERSION = 2


@dataclass(frozen=True)
class Features:
    sequence: str
    slot: Slot
    homologs: int
    couplings: "Floats"
    logits: "Floats | None" = None

    def bucket(self) -> int:
        return length_bucket(len(self.sequence))


@dataclass(frozen=True)
class Restrained:
    slot: Slot
    homologs: int
    problem: "Problem"

    def bucket(self) -> int:
        return length_bucket(len(self.problem.sequence))


@dataclass(frozen=True)
class Folded:
    slot: Slot
    homologs: int
    sequence: str
    odds: "Floats"
    models: "Floats"


class Featurize:
    def __call__(self, batch: list[Aligned]) -> list[Features]:
        from hybrid.fold.draft.coevolution import coupling_scores

        return [
            Features(item.msa.chains[0], item.slot, item.msa.homologs, coupling_scores(item.msa.unpaired[0]))
            for item in batch
        ]


def _stacks(kernels: Kernels, device: str, context: Context, part: str, disagreement: Callable[[], float]) -> bool:
    """Whether to take the tuned path, which batches proteins. A GPU needs that to be busy, and a CPU gains nothing."""
    from hybrid.fold.draft.selfcheck import passes

    if kernels == "auto" and device == "gpu":
        return passes(part, disagreement, context.warn, context.restarts)
    return kernels == "tuned"


@dataclass
class Contacts:
    esm: str
    kernels: Kernels = "auto"

    def setup(self, context: Context) -> None:
        device = prepare_jax(context.device, context.warn)
        from hybrid.fold.draft.esm import load_parameters
        from hybrid.fold.draft.selfcheck import contacts_disagreement

        self.parameters = load_parameters(find_checkpoint(self.esm))
        self.stacked = _stacks(
            self.kernels, device, context, "contacts", lambda: contacts_disagreement(self.parameters)
        )

    def __call__(self, batch: list[Features]) -> list[Features]:
        from hybrid.fold.draft.model import contacts

        maps = contacts(self.parameters, [item.sequence for item in batch], self.stacked)
        return [replace(item, logits=logits) for item, logits in zip(batch, maps, strict=True)]


class Restrain:
    def setup(self, context: Context) -> None:
        self.seed = context.seed

    def __call__(self, batch: list[Features]) -> list[Restrained]:
        from hybrid.fold.draft.model import make_problem

        results = []
        for item in batch:
            assert item.logits is not None
            problem = make_problem(item.sequence, item.logits, item.couplings, self.seed)
            results.append(Restrained(item.slot, item.homologs, problem))
        return results


@dataclass
class Predict:
    kernels: Kernels = "auto"

    def setup(self, context: Context) -> None:
        device = prepare_jax(context.device, context.warn)
        from hybrid.fold.draft.selfcheck import folding_disagreement

        self.stacked = _stacks(self.kernels, device, context, "folding", folding_disagreement)

    def __call__(self, batch: list[Restrained]) -> list[Folded]:
        from hybrid.fold.draft.model import fold_problems

        folded = fold_problems([item.problem for item in batch], self.stacked)
        return [
            Folded(item.slot, item.homologs, item.problem.sequence, item.problem.odds, models)
            for item, models in zip(batch, folded, strict=True)
        ]


class Finish:
    def __call__(self, batch: list[Folded]) -> list[Artifacts]:
        from hybrid.fold.draft.model import make_structure

        results = []
        for item in batch:
            structure = make_structure(item.sequence, item.odds, item.models)
            summary = Summary(item.homologs, confidence=round(float(structure.confidence.mean()), 1), model="draft")
            results.append(Artifacts({item.slot.outputs: bundle({"structures/{id}.pdb": structure.pdb()})}, summary))
        return results
