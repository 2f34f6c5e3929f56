"""The network's input arrays, in compact form. `inputs` expands them to ColabFold's features."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from alphafold.common import residue_constants
from alphafold.data import feature_processing, msa_pairing, pipeline, pipeline_multimer
from alphafold.model.tf import data_transforms
from numpy.typing import NDArray

from hybrid.fold.alphafold import sampling
from hybrid.fold.alphafold.settings import Settings
from hybrid.fold.msa import Alignment, Msa
from hybrid.fold.templates.template import MAX_TEMPLATES, Template

Arrays = dict[str, NDArray[Any]]

# An alignment of no more rows than this gets a small shape of its own, since masked rows cost as much as real ones.
SHALLOW = 16

ALIGNMENT_TYPES = {"msa": np.uint8, "deletion_matrix": np.uint16, "msa_mask": np.bool_, "bert_mask": np.bool_}

_LEAST_DEPTH = 1024


@dataclass(frozen=True)
class Features:
    settings: Settings
    seed: int
    arrays: Arrays
    """The same for every seed. The alignment is not padded yet."""
    depth: int
    """The number of rows that the alignment is padded to on the device."""
    order: NDArray[np.int64]
    """Where each of the query's residues lies in the arrays, which keep the copies of a chain together."""
    digest: str
    """Of `arrays` and `depth`."""
    samples: Arrays
    """A monomer's sample of the alignment for each pass."""

    def with_seed(self, seed: int) -> "Features":
        return replace(self, seed=seed, samples=_samples(self.arrays, self.settings, seed))


def make_features(
    msa: Msa, settings: Settings, seed: int, templates: Mapping[str, Sequence[Template]] | None = None
) -> Features:
    """`templates` are those of each distinct chain that has any."""
    templates = templates or {}
    rows = msa.homologs + msa.pairs + len(msa.unpaired) + bool(msa.paired)
    shallow = rows <= SHALLOW < settings.clusters
    if shallow:
        settings = replace(settings, clusters=SHALLOW, extra=1)
    if settings.multimer:
        # The multimer samples rows itself, so it gets them all, padded to a multiple of `step`. A dimer fits in one.
        arrays, step = _multimer(msa, templates), 2 * feature_processing.MSA_CROP_SIZE
        depth = max(SHALLOW if shallow else step * math.ceil(len(arrays["msa"]) / step), settings.clusters + 1)
    else:
        arrays, depth = _monomer(msa.unpaired[0]), max(_LEAST_DEPTH, 1 << (rows - 1).bit_length())
        if settings.templates:
            arrays |= _monomer_templates(msa.chains[0], templates.get(msa.chains[0], ()))
    digest = hashlib.sha256(repr([depth, *(array.shape for array in arrays.values())]).encode())
    for array in arrays.values():
        digest.update(np.ascontiguousarray(array).data)
    entities = np.repeat([msa.chains.index(chain) for chain in msa.chains], [len(chain) for chain in msa.chains])
    order = np.argsort(np.argsort(entities, kind="stable"))
    return Features(settings, seed, arrays, depth, order, digest.hexdigest(), _samples(arrays, settings, seed))


def _samples(arrays: Arrays, settings: Settings, seed: int) -> Arrays:
    if settings.multimer:
        return {}
    return sampling.sample_passes(arrays["msa"], settings.clusters, settings.extra, settings.recycles + 1, seed)


def _sequence(chain: str) -> Arrays:
    return dict(pipeline.make_sequence_features(chain, "query", len(chain)))


def _monomer(alignment: Alignment) -> Arrays:
    sequence, (residues, deletions) = _sequence(alignment.query), sampling.encode(alignment)
    return dict(data_transforms.make_atom14_masks({"aatype": sequence["aatype"].argmax(-1).astype(np.int32)})) | {
        "residue_index": sequence["residue_index"],
        "seq_mask": np.ones(len(alignment.query), np.float32),
        "msa": np.array(residue_constants.MAP_HHBLITS_AATYPE_TO_OUR_AATYPE, np.uint8)[residues],
        "deletion_matrix": deletions,
    }


def _rows(alignment: Alignment) -> Arrays:
    residues, deletions = (array.astype(np.int32) for array in sampling.encode(alignment))
    count = np.full(len(alignment.query), len(residues), np.int32)
    return {"msa": residues, "deletion_matrix_int": deletions, "num_alignments": count}


def _multimer(msa: Msa, templates: Mapping[str, Sequence[Template]]) -> Arrays:
    """AlphaFold's `pair_and_merge`, for rows that are paired already."""
    chains: dict[str, Arrays] = {}
    for index, alignment in enumerate(msa.unpaired):
        paired = _rows(msa.paired[index] if msa.paired else Alignment(alignment.query))
        arrays = _sequence(alignment.query) | _rows(alignment)
        arrays |= template_arrays(alignment.query, templates.get(alignment.query, ()))
        arrays |= {f"{name}_all_seq": paired[name] for name in ("msa", "deletion_matrix_int")}
        arrays["num_alignments_all_seq"] = np.asarray(len(paired["msa"]))
        for copy in range(msa.chains.count(alignment.query)):
            chains[f"{index}_{copy}"] = pipeline_multimer.convert_monomer_features(arrays, f"{index}_{copy}")
    chains = pipeline_multimer.add_assembly_features(chains)
    feature_processing.process_unmerged_features(chains)
    options = {"pair_msa_sequences": bool(msa.paired), "max_templates": MAX_TEMPLATES}
    cropped = feature_processing.crop_chains(list(chains.values()), feature_processing.MSA_CROP_SIZE, **options)
    merged = feature_processing.process_final(msa_pairing.merge_chain_features(cropped, **options))
    return {name: np.asarray(array, ALIGNMENT_TYPES.get(name)) for name, array in merged.items()}


def template_arrays(chain: str, templates: Sequence[Template]) -> Arrays:
    """With none, as in ColabFold, it is polyalanine with no atoms, since the network cannot run without a template."""
    templates = templates or [Template("", "A" * len(chain), np.full((len(chain), 37, 3), np.nan, np.float32))]
    positions = np.stack([template.positions for template in templates])
    types = [[residue_constants.HHBLITS_AA_TO_ID[letter] for letter in template.residues] for template in templates]
    return {
        "template_aatype": np.eye(22)[np.array(types)],
        "template_all_atom_positions": np.nan_to_num(positions),
        "template_all_atom_masks": np.isfinite(positions[..., 0]).astype(np.float32),
    }


def _monomer_templates(chain: str, templates: Sequence[Template]) -> Arrays:
    arrays = data_transforms.make_pseudo_beta("template_")(
        data_transforms.fix_templates_aatype(template_arrays(chain, templates))
    )
    count = len(arrays["template_aatype"])
    return {
        name: np.pad(np.asarray(array), [(0, MAX_TEMPLATES - count), *[(0, 0)] * (array.ndim - 1)])
        for name, array in (arrays | {"template_mask": np.ones(count, np.float32)}).items()
    }
