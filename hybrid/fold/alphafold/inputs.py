"""Features on the device. They are uploaded as bytes and row numbers, and expanded to floats there for each pass."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hybrid.fold.alphafold.features import ALIGNMENT_TYPES, Arrays, Features

Batch = dict[str, Array]

_SCALARS = ("seq_length", "num_alignments", "num_templates", "assembly_num_chains")
_BY_COLUMN = ("msa", "msa_mask", "bert_mask", "deletion_matrix", "centres")
_KEPT_ALIGNMENTS = 4


@dataclass(frozen=True)
class Inputs:
    features: Features
    length: int
    arrays: Batch
    samples: list[Batch]

    def batch(self, recycle: int) -> Batch:
        batch: Batch = (
            monomer_batch(self.arrays, self.samples[recycle]) if self.samples else multimer_batch(self.arrays)
        )
        return batch


class Uploader:
    """Keeps the latest alignments on the device, since all of a query's seeds read the same one."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, int], Batch] = OrderedDict()

    def upload(self, features: Features, length: int) -> Inputs:
        """With masked residues added, up to `length`."""
        key = features.digest, length
        self._kept[key] = self._kept.pop(key, {}) or jax.device_put(_padded(features.arrays, features, length))
        while len(self._kept) > _KEPT_ALIGNMENTS:
            self._kept.popitem(last=False)
        passes = (dict(zip(features.samples, row, strict=True)) for row in zip(*features.samples.values(), strict=True))
        samples = jax.device_put([_padded(sample, features, length) for sample in passes])
        return Inputs(features, length, self._kept[key], samples)


def _padded(arrays: Arrays, features: Features, length: int) -> Arrays:
    def shape(name: str, array: Any) -> tuple[int, ...]:
        if name in (*_SCALARS, "template_mask") or name.endswith("_rows"):
            return tuple(array.shape)
        if name in ("cluster", "cluster_bias_mask"):
            return (features.depth,)
        if name in _BY_COLUMN:
            return features.settings.clusters if name == "centres" else features.depth, length
        return (len(array), length, *array.shape[2:]) if name.startswith("template_") else (length, *array.shape[1:])

    padded = {}
    for name, array in arrays.items():
        padded[name] = np.full(shape(name, array), -(name == "cluster"), array.dtype)
        padded[name][tuple(map(slice, array.shape))] = array
    return padded


@jax.jit
def multimer_batch(arrays: Batch) -> Batch:
    """The multimer samples its rows itself."""
    return arrays | {name: arrays[name].astype("int32" if name == "msa" else "float32") for name in ALIGNMENT_TYPES}


@jax.jit
def monomer_batch(arrays: Batch, sample: Batch) -> Batch:
    """Table 1 of Jumper et al. 2021's supplement. Every sum is of whole numbers, so its order does not matter."""
    msa, deletions, present = arrays["msa"], arrays["deletion_matrix"].astype(jnp.float32), arrays["seq_mask"]
    centre_rows, extra_rows, centres = (
        sample["centre_rows"],
        sample["extra_rows"],
        jax.nn.one_hot(sample["centres"], 23),
    )
    centre_mask, extra_mask = ((rows >= 0)[:, None] * present for rows in (centre_rows, extra_rows))

    cluster = jnp.where(sample["cluster"] < 0, len(centres), sample["cluster"])
    members = jnp.full(len(centres), 1 + 1e-6) + jnp.zeros(len(centres)).at[cluster].add(1, mode="drop")
    residues = centres.at[cluster[:, None], jnp.arange(len(present)), msa].add(1, mode="drop")
    deleted = deletions[centre_rows]
    mean_deleted = deleted.at[cluster].add(deletions, mode="drop") / members[:, None]
    own = jnp.stack([deleted.clip(0, 1), _squashed(deleted)], axis=-1)
    columns = [centres, own, residues / members[:, None, None], _squashed(mean_deleted)[..., None]]

    extra_deleted = deletions[extra_rows] * extra_mask
    return {name: array for name, array in arrays.items() if name not in ALIGNMENT_TYPES} | {
        "target_feat": jax.nn.one_hot(arrays["aatype"] + 1, 22) * present[:, None],
        "msa_feat": jnp.concatenate(columns, axis=-1) * centre_mask[..., None],
        "msa_mask": centre_mask,
        "extra_msa": (msa[extra_rows] * extra_mask).astype(jnp.int32),
        "extra_msa_mask": extra_mask,
        "extra_has_deletion": extra_deleted.clip(0, 1),
        "extra_deletion_value": _squashed(extra_deleted),
    }


def _squashed(deletions: Array) -> Array:
    return jnp.arctan(deletions / 3) * (2 / np.pi)
