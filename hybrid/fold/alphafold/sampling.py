"""A monomer's alignment as bytes, and the sample of it that each pass reads (Jumper et al. 2021, §1.2.7).

The samples are exactly those of AlphaFold's own input pipeline, which draws from TensorFlow's Philox streams. That
pipeline copies the whole alignment in floats for each pass. Here a sample is row numbers, and the device does the rest.
"""

from typing import Any

import numpy as np
from alphafold.common import residue_constants
from alphafold.model.tf import random_philox
from numpy.typing import NDArray

from hybrid.fold.msa import Alignment

Array = NDArray[Any]

_GAP = 21
_MASKED_SHARE = 0.15
# The chances that a masked residue is drawn at random, is drawn from its column, or stays. Otherwise it is hidden.
_UNIFORM = _PROFILE = _SAME = 0.1
_DRAWS_AT_ONCE = 4096
_ROWS_AT_ONCE = 2048
_LARGEST_SEED = 2**31 - 1


def encode(alignment: Alignment) -> tuple[NDArray[np.uint8], NDArray[np.uint16]]:
    """[row, column], with the query first: residues in HHblits' order, and how many were deleted before each."""
    codes = np.full(256, residue_constants.HHBLITS_AA_TO_ID["X"], np.uint8)
    for letter, code in residue_constants.HHBLITS_AA_TO_ID.items():
        codes[ord(letter)] = code
    rows = (alignment.query, *alignment.rows)
    residues, deletions = [], []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        # The end of each line is a column too, so that what is deleted after a row is not counted into the next.
        text = np.frombuffer("".join(f"{row}\n" for row in rows[start : start + _ROWS_AT_ONCE]).encode(), np.uint8)
        places, shape = np.flatnonzero(text < ord("a")), (-1, len(alignment.query) + 1)
        residues.append(codes[text[places]].reshape(shape)[:, :-1])
        deletions.append((np.diff(places, prepend=-1) - 1).clip(max=2**16 - 1).astype(np.uint16).reshape(shape)[:, :-1])
    return np.concatenate(residues), np.concatenate(deletions)


def sample_passes(msa: NDArray[np.uint8], clusters: int, extra: int, passes: int, seed: int) -> dict[str, Array]:
    """`msa` is in AlphaFold's order of residues. Each array has an axis of passes first, and -1 is no row.

    - `centre_rows` [cluster] and `extra_rows` [extra]: the rows that the Evoformer and the stack before it read.
    - `centres` [cluster, column]: the rows of `centre_rows`, with some residues masked.
    - `cluster` [row]: the centre that each other row is nearest to.
    """
    counts = np.stack([np.count_nonzero(msa == residue, axis=0) for residue in range(22)], axis=1)
    profile, planes = counts.astype(np.float32) / np.float32(len(msa)), _bit_planes(msa, filling=30)
    samples: list[dict[str, Array]] = []
    for number in range(passes):
        # TensorFlow seeds each random op by its number. A single pass runs outside the loop, after two other ops.
        shuffling, masking, replacing, cropping = (_stream(seed, 2 * (passes == 1) + step) for step in range(4))
        order = np.append(0, random_philox.random_shuffle(*shuffling, np.arange(1, len(msa)), number)).astype(np.int32)
        chosen, rest = order[:clusters], order[clusters:]
        is_masked = random_philox.uniform_float(*masking, (len(chosen), msa.shape[1]), number) < _MASKED_SHARE
        centres = msa[chosen]
        centres[is_masked] = _replacements(centres, is_masked, profile, replacing, number)
        cluster = np.full(len(msa), -1, np.int32)
        cluster[rest] = _nearest(centres, planes[:, :, rest])
        cropped = random_philox.random_shuffle(*cropping, rest, number)[:extra]
        rows = {"centre_rows": _filled(chosen, clusters), "extra_rows": _filled(cropped, extra)}
        samples.append(rows | {"centres": centres, "cluster": cluster})
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _stream(seed: int, operation: int) -> tuple[int, int]:
    return (seed % _LARGEST_SEED, operation) if seed % _LARGEST_SEED or operation else (0, _LARGEST_SEED)


def _filled(rows: Array, count: int) -> Array:
    return np.pad(rows, (0, count - len(rows)), constant_values=-1)


def _replacements(centres: Array, is_masked: Array, profile: Array, stream: tuple[int, int], number: int) -> Array:
    """New residues for the masked cells. The stream has a number for every cell, and only theirs are used."""
    words = random_philox._u32_stream(*stream, 2 * centres.size, number * centres.size * 2048).reshape(-1, 2)
    uniforms = random_philox._u64_to_double(*words[is_masked.ravel()].T)[:, None]
    anything, same = np.array([0.05] * 20 + [0, 0], np.float32), np.eye(22, dtype=np.float32)[centres[is_masked]]
    chances = _UNIFORM * anything + _PROFILE * profile[is_masked.nonzero()[1]] + _SAME * same
    chances = np.pad(chances, [(0, 0), (0, 1)], constant_values=1 - _PROFILE - _SAME - _UNIFORM)
    # The library's own compiled function, in pieces of one shape: numpy would round its exponentials differently.
    padding = ((0, _DRAWS_AT_ONCE - len(uniforms) % _DRAWS_AT_ONCE), (0, 0))
    logits = np.log(chances + 1e-10)
    pieces = (np.pad(array, padding).reshape(-1, _DRAWS_AT_ONCE, array.shape[1]) for array in (logits, uniforms))
    drawn = [random_philox._categorical_inner(*piece) for piece in zip(*pieces, strict=True)]
    return np.concatenate(drawn)[: len(uniforms), 0]


def _bit_planes(rows: Array, filling: int) -> NDArray[np.uint64]:
    """[bit, word, row]: each of a residue's five bits, with 64 columns to a word."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 64)], constant_values=filling)
    return np.stack([np.packbits(padded >> bit & 1, axis=1).view(np.uint64).T for bit in range(5)])


def _nearest(centres: Array, planes: NDArray[np.uint64]) -> Array:
    """For each row of `planes`, the first of the centres with which it shares most residues. Gaps are not shared."""
    theirs = _bit_planes(np.where(centres < _GAP, centres, 31).astype(np.uint8), filling=31)
    nearest = np.zeros(planes.shape[2], np.int32)
    for start in range(0, len(nearest), _ROWS_AT_ONCE):
        part = np.ascontiguousarray(planes[:, :, start : start + _ROWS_AT_ONCE])
        differences = [
            np.bitwise_count(np.bitwise_or.reduce(part ^ theirs[:, :, centre, None])).sum(0, np.uint16)
            for centre in range(len(centres))
        ]
        nearest[start : start + _ROWS_AT_ONCE] = np.argmin(differences, axis=0)
    return nearest
