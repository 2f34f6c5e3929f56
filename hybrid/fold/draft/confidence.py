"""How far to trust each residue of a draft."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist
from scipy.special import expit

from hybrid.fold.draft.restraints import Floats, separation

CA, CB = 1, 4


def lddt(model: Floats, reference: Floats) -> Floats:
    """Each point's share of distances under 15 Å that the model keeps (Mariani et al. 2013). Both are [point, xyz]."""
    distances = cdist(reference, reference)
    near = (distances < 15) & ~np.eye(len(reference), dtype=bool)
    error = np.abs(cdist(model, model) - distances)
    kept = np.mean([error < tolerance for tolerance in (0.5, 1, 2, 4)], axis=0)
    return np.asarray((kept * near).sum(1) / np.maximum(near.sum(1), 1))


def _evidence(models: Floats, logits: Floats) -> Floats:
    """[2, residue]: how well the runners-up agree with the best model, and the log of its satisfied contacts."""
    best, *others = models[: len(models) // 2]
    agreement = np.mean([lddt(other[:, CA], best[:, CA]) for other in others], axis=0)
    honoured = expit(logits) * (separation(len(logits)) >= 6) * (cdist(best[:, CB], best[:, CB]) < 9)
    return np.stack([agreement, np.log(gaussian_filter1d(honoured.sum(1), 2, mode="nearest") + 0.1)])


def confidence(models: Floats, logits: Floats) -> Floats:
    """Each residue's predicted CA lDDT in the first of the ranked `models`, from 0 to 100.

    A logistic fit to the tuning domains, folded with ESM-2 8M, 35M and 150M so as to include failures.
    """
    agreement, support = _evidence(models, logits)
    return np.asarray(100 * expit(-1.44 + 2.17 * agreement + 0.3 * support))
