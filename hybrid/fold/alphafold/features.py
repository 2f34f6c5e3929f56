"""The network's input arrays, made as ColabFold makes them without templates, and their padding."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from alphafold.data import feature_processing, msa_pairing, pipeline, pipeline_multimer
from alphafold.model import config as configs
from alphafold.model import features as transforms
from alphafold.model.tf.shape_placeholders import NUM_RES
from numpy.typing import NDArray

from hybrid.fold.alphafold import sampling
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.msa import Alignment, Msa

Arrays = dict[str, NDArray[Any]]

# An alignment of no more rows than this gets a small shape of its own, since masked rows cost as much as real ones.
SHALLOW = 16

_SCALARS = ("seq_length", "num_alignments", "num_templates", "assembly_num_chains", "cluster_bias_mask")
_ROWS = ("msa", "msa_mask", "bert_mask", "deletion_matrix")


@dataclass(frozen=True)
class Features:
    settings: Settings
    arrays: Arrays
    """A monomer's have a leading axis with a fresh sample of the alignment for each pass."""
    order: NDArray[np.int64]
    """Where each of the query's residues lies in the arrays, which keep the copies of a chain together."""


def make_features(msa: Msa, settings: Settings, seed: int) -> Features:
    rows = msa.homologs + msa.pairs + len(msa.unpaired) + bool(msa.paired)
    shallow = rows <= SHALLOW < settings.clusters
    if shallow:
        settings = replace(settings, clusters=SHALLOW, extra=1)
    if not settings.multimer:
        return Features(settings, _monomer(msa.unpaired[0], settings, seed), np.arange(len(msa.chains[0])))
    # The multimer samples rows inside the network, so it gets them all. A dimer has at most one step of them.
    arrays, step = _multimer(msa), 2 * feature_processing.MSA_CROP_SIZE
    depth = SHALLOW if shallow else step * math.ceil(len(arrays["msa"]) / step)
    arrays = pipeline_multimer.pad_msa(arrays, max(depth, settings.clusters + 1))
    entities = np.repeat([msa.chains.index(chain) for chain in msa.chains], [len(chain) for chain in msa.chains])
    return Features(settings, arrays, np.argsort(np.argsort(entities, kind="stable")))


def pad(arrays: Arrays, multimer: bool, length: int) -> Arrays:
    """One pass's arrays with masked residues added, up to `length`."""
    padded = {}
    for name, array in arrays.items():
        widths = [(0, 0)] * array.ndim
        if (axis := _residue_axis(name, multimer)) is not None:
            widths[axis] = (0, length - array.shape[axis])
        padded[name] = np.pad(array, widths) if array.ndim else array
    return padded


def _residue_axis(name: str, multimer: bool) -> int | None:
    if multimer:
        return None if name in _SCALARS else int(name in _ROWS or name.startswith("template_"))
    axes = configs.CONFIG.data.eval.feat[name]
    return axes.index(NUM_RES) if NUM_RES in axes else None


def _rows(alignment: Alignment) -> Arrays:
    return dict(pipeline.make_msa_features([pipeline.parsers.parse_a3m(alignment.a3m())]))


def _chain(alignment: Alignment) -> Arrays:
    return dict(pipeline.make_sequence_features(alignment.query, "query", len(alignment.query))) | _rows(alignment)


def _monomer(alignment: Alignment, settings: Settings, seed: int) -> Arrays:
    sampling.install()
    config = configs.model_config("model_3_ptm")
    config.data.eval.max_msa_clusters, config.data.common.max_extra_msa = settings.clusters, settings.extra
    config.data.common.num_recycle = settings.recycles
    return dict(transforms.np_example_to_features(_chain(alignment), config, seed))


def _multimer(msa: Msa) -> Arrays:
    """AlphaFold's `pair_and_merge`, for rows that are paired already."""
    chains: dict[str, Arrays] = {}
    for index, alignment in enumerate(msa.unpaired):
        paired = _rows(msa.paired[index] if msa.paired else Alignment(alignment.query))
        arrays = _chain(alignment) | _blank_template(len(alignment.query))
        arrays |= {f"{name}_all_seq": paired[name] for name in ("msa", "deletion_matrix_int")}
        arrays["num_alignments_all_seq"] = np.asarray(len(paired["msa"]))
        for copy in range(msa.chains.count(alignment.query)):
            chains[f"{index}_{copy}"] = pipeline_multimer.convert_monomer_features(arrays, f"{index}_{copy}")
    chains = pipeline_multimer.add_assembly_features(chains)
    feature_processing.process_unmerged_features(chains)
    options = {"pair_msa_sequences": bool(msa.paired), "max_templates": feature_processing.MAX_TEMPLATES}
    cropped = feature_processing.crop_chains(list(chains.values()), feature_processing.MSA_CROP_SIZE, **options)
    merged = feature_processing.process_final(msa_pairing.merge_chain_features(cropped, **options))
    return {name: np.asarray(array) for name, array in merged.items()}


def _blank_template(length: int) -> Arrays:
    """Polyalanine with no atoms. The multimer cannot run without a template."""
    return {
        "template_aatype": np.eye(22)[np.zeros((1, length), int)],
        "template_all_atom_positions": np.zeros((1, length, 37, 3), np.float32),
        "template_all_atom_masks": np.zeros((1, length, 37), np.float32),
    }
