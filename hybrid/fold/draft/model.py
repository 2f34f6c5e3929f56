"""The draft model: ESM-2's contacts, plus coevolution where there is an alignment, folded under restraints."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from hybrid.fold.draft import esm
from hybrid.fold.draft.buckets import length_bucket, stack_size
from hybrid.fold.draft.confidence import confidence
from hybrid.fold.draft.folding import fold, starting_chains
from hybrid.fold.draft.restraints import Floats, make_restraints, pad_restraints, with_coevolution
from hybrid.fold.structure import Structure

ATOM_NAMES = ("N", "CA", "C", "O", "CB")
REMARKS = (
    "DRAFT MODEL: ESM-2 CONTACTS AND RESTRAINED FOLDING, BY HYBRID.",
    "IT SHOWS THE TOPOLOGY AND IS FAR LESS ACCURATE THAN ALPHAFOLD.",
    "THE B-FACTOR COLUMN HOLDS CONFIDENCE, FROM 0 TO 100.",
)


class DraftModel:
    """With `stacked`, proteins go through JAX several at a time. Either way, each bucket has one compiled shape."""

    def __init__(self, checkpoint: Path, seed: int = 0, stacked: bool = False) -> None:
        self._parameters = esm.load_parameters(checkpoint)
        self._seed, self._stacked = seed, stacked

    def predict(self, sequences: Sequence[str], couplings: Sequence[Floats]) -> list[Structure]:
        """`couplings` are each sequence's `coupling_scores`. All are padded to the bucket of the longest."""
        bucket = length_bucket(max(map(len, sequences)))
        size = stack_size(bucket) if self._stacked else 1
        structures = []
        for first in range(0, len(sequences), size):
            structures += self._stack(sequences[first : first + size], couplings[first : first + size], bucket, size)
        return structures

    def _stack(self, sequences: Sequence[str], couplings: Sequence[Floats], bucket: int, size: int) -> list[Structure]:
        spare = size - len(sequences)
        tokens = esm.tokenize([*sequences, *[""] * spare], bucket)
        maps = np.asarray(esm.contact_logits(self._parameters, tokens))
        logits = [with_coevolution(maps[row, : len(z), : len(z)], z) for row, z in enumerate(couplings)]
        problems = []
        for sequence, odds in zip(sequences, logits, strict=True):
            restraints = make_restraints(sequence, odds)
            problems.append((starting_chains(restraints, bucket, self._seed), pad_restraints(restraints, bucket)))
        stack = jax.tree.map(lambda *parts: jnp.asarray(np.stack(parts)), *problems, *problems[-1:] * spare)
        structures = []
        for sequence, odds, padded in zip(sequences, logits, np.asarray(fold(*stack)), strict=False):
            models = padded[:, : len(sequence)]
            positions = models[0] - models[0, :, 1].mean(0)
            positions[[letter == "G" for letter in sequence], ATOM_NAMES.index("CB")] = np.nan
            scores = confidence(models, odds).astype(np.float32)
            structures.append(Structure((sequence,), ATOM_NAMES, positions, scores, REMARKS))
        return structures
