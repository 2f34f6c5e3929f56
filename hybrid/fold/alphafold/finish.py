"""AlphaFold2's last stages: a query's predictions are ranked, scored and written, and the best is relaxed."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybrid.errors import HybridError
from hybrid.fold.config import FoldConfig
from hybrid.fold.search.stages import Aligned
from hybrid.fold.store import Slot, bundle
from hybrid.fold.summary import Relaxation, Summary
from hybrid.pipelines import Artifacts, Context, Joined

if TYPE_CHECKING:
    from hybrid.fold.alphafold.prediction import Prediction
    from hybrid.fold.structure import Structure


@dataclass(frozen=True)
class Best:
    slot: Slot
    summary: Summary
    structure: "Structure"


@dataclass
class Finish:
    config: FoldConfig

    def __call__(self, batch: "list[Joined[Aligned, list[Prediction]]]") -> list[Artifacts]:
        from hybrid.fold.alphafold import outputs

        results = []
        for joined in batch:
            slot, msa, order = joined.whole.slot, joined.whole.msa, joined.whole.order
            ranked = outputs.rank(order.predictions(itertools.chain(*joined.parts)), self.config.rank)
            files = outputs.files(ranked, msa, order.settings.family, self.config.plots)
            if order.settings.templates:
                files[outputs.model_file("template_domain_names.json")] = order.template_names(msa.chains)
            best = ranked[0]
            summary = Summary(
                msa.homologs,
                msa.pairs,
                confidence=round(float(best.plddt.mean()), 1),
                ptm=round(best.ptm, 3),
                iptm=None if best.iptm is None else round(best.iptm, 3),
                model=outputs.tag(best, order.settings.family),
            )
            result = Best(slot, summary, outputs.structure(best, msa.chains)) if self.config.relax else summary
            results.append(Artifacts({slot.outputs: bundle(files)}, result))
        return results


class Keep:
    """Returns the summary on a branch parallel to `Relax`, so a query keeps its model if OpenMM kills that worker."""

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
