"""A query's files, under ColabFold's names and with its JSON keys, so that tools made for those read them."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from alphafold.common.residue_constants import atom_types

from hybrid.fold import interfaces
from hybrid.fold.alphafold.prediction import Prediction
from hybrid.fold.alphafold.settings import Rank
from hybrid.fold.msa import Msa
from hybrid.fold.structure import Structure

REMARKS = ("PREDICTED WITH ALPHAFOLD2, BY HYBRID.", "THE B-FACTOR COLUMN HOLDS PLDDT, FROM 0 TO 100.")


def rank(predictions: Iterable[Prediction], by: Rank) -> list[Prediction]:
    return sorted(predictions, key=lambda prediction: (-prediction.ranking(by), prediction.seed, prediction.model))


def tag(prediction: Prediction, family: str) -> str:
    return f"{family}_model_{prediction.model}_seed_{prediction.seed:03d}"


def model_file(ending: str) -> str:
    return "models/{id}/{id}_" + ending


def structure(prediction: Prediction, chains: tuple[str, ...]) -> Structure:
    return Structure(chains, tuple(atom_types), prediction.positions, prediction.plddt, REMARKS)


def files(ranked: list[Prediction], msa: Msa, family: str, plots: bool) -> dict[str, bytes | str]:
    """For `store.bundle`."""
    made: dict[str, bytes | str] = {}
    table: list[interfaces.Interface] = []
    for place, prediction in enumerate(ranked, start=1):
        name = f"rank_{place:03d}_{tag(prediction, family)}"
        pdb, scores = structure(prediction, msa.chains).pdb(), _scores(prediction)
        if len(msa.chains) > 1:
            found = interfaces.directions(pdb, scores["pae"])
            scores |= interfaces.json_keys(found)
            table += interfaces.interfaces(place, tag(prediction, family), prediction.ranking("multimer") / 100, found)
        made |= {model_file(f"unrelaxed_{name}.pdb"): pdb, model_file(f"scores_{name}.json"): _json(scores)}
        if place == 1:
            made["structures/{id}.pdb"] = pdb
            errors = {"predicted_aligned_error": scores["pae"], "max_predicted_aligned_error": scores["max_pae"]}
            made[model_file("predicted_aligned_error_v1.json")] = _json(errors)
    if table:
        made[interfaces.TABLE] = interfaces.table_text(table)
    if plots:
        from hybrid.fold.alphafold.plots import draw

        made |= {model_file(f"{name}.png"): image for name, image in draw(ranked, msa).items()}
    return made


def _scores(prediction: Prediction) -> dict[str, Any]:
    scores = {
        "plddt": np.round(prediction.plddt.astype(float), 2).tolist(),
        "max_pae": float(prediction.pae.max()),
        "pae": np.round(prediction.pae.astype(float), 2).tolist(),
        "ptm": round(prediction.ptm, 2),
    }
    return scores if prediction.iptm is None else scores | {"iptm": round(prediction.iptm, 2)}


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
