"""The draft model: ESM-2's contacts, plus coevolution where there is an alignment, folded under restraints.

`contacts` and `fold_problems` run on the device, and the step after each runs in numpy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from hybrid.fold.draft import esm
from hybrid.fold.draft.backbone import Chain
from hybrid.fold.draft.buckets import length_bucket, stack_size
from hybrid.fold.draft.confidence import confidence
from hybrid.fold.draft.folding import fold
from hybrid.fold.draft.restraints import Floats, Restraints, make_restraints, pad_restraints, with_coevolution
from hybrid.fold.draft.starts import starting_chains
from hybrid.fold.structure import Structure

ATOM_NAMES = ("N", "CA", "C", "O", "CB")
REMARKS = (
    "DRAFT MODEL: ESM-2 CONTACTS AND RESTRAINED FOLDING, BY HYBRID.",
    "IT SHOWS THE TOPOLOGY AND IS FAR LESS ACCURATE THAN ALPHAFOLD.",
    "THE B-FACTOR COLUMN HOLDS CONFIDENCE, FROM 0 TO 100.",
)


@dataclass(frozen=True)
class Problem:
    sequence: str
    odds: Floats
    """The log odds that each pair of residues is in contact."""
    starts: Chain
    restraints: Restraints[Floats]
    """`starts` and `restraints` are padded to the sequence's bucket."""


def contacts(parameters: esm.Parameters, sequences: Sequence[str], stacked: bool) -> list[Floats]:
    """With `stacked`, sequences go through JAX several at a time. Either way, each bucket has one compiled shape."""
    bucket = length_bucket(max(map(len, sequences)))
    size = stack_size(bucket) if stacked else 1
    tokens = esm.tokenize([*sequences, *[""] * (-len(sequences) % size)], bucket)
    maps = jax.device_get([esm.contact_logits(parameters, stack) for stack in tokens.reshape(-1, size, bucket + 2)])
    return [maps[row // size][row % size, : len(text), : len(text)] for row, text in enumerate(sequences)]


def make_problem(sequence: str, logits: Floats, couplings: Floats, seed: int) -> Problem:
    """`logits` are the sequence's `contacts`, and `couplings` its alignment's `coupling_scores`."""
    odds, bucket = with_coevolution(logits, couplings), length_bucket(len(sequence))
    restraints = make_restraints(sequence, odds)
    return Problem(sequence, odds, starting_chains(restraints, bucket, seed), pad_restraints(restraints, bucket))


def fold_problems(problems: Sequence[Problem], stacked: bool) -> list[Floats]:
    """Each problem's models, best first. The problems must all be in one bucket."""
    size = stack_size(len(problems[0].restraints.present)) if stacked else 1
    filled = [
        (problem.starts, problem.restraints) for problem in (*problems, *[problems[-1]] * (-len(problems) % size))
    ]
    stacks = (
        jax.tree.map(lambda *parts: np.stack(parts), *filled[at : at + size]) for at in range(0, len(filled), size)
    )
    models = jax.device_get([fold(*stack) for stack in stacks])
    return [models[row // size][row % size, :, : len(problem.sequence)] for row, problem in enumerate(problems)]


def make_structure(sequence: str, odds: Floats, models: Floats) -> Structure:
    positions = models[0] - models[0, :, 1].mean(0)
    positions[[letter == "G" for letter in sequence], ATOM_NAMES.index("CB")] = np.nan
    return Structure((sequence,), ATOM_NAMES, positions, confidence(models, odds).astype(np.float32), REMARKS)
