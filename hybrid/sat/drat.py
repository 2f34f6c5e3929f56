"""Turning a solver's binary DRAT proof into text over the user's variable numbers."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 20


def write_text_proof(binary: BinaryIO, names: NDArray[np.int32], text: BinaryIO) -> None:
    """Convert a refutation a block at a time. It ends with the empty clause, which a solver may leave implicit.

    A binary step is "a" or "d", then each literal as 2·variable + sign in little-endian base 128, then a zero byte.
    """
    pending = b""
    while block := binary.read(_BLOCK_BYTES):
        steps, zero, pending = (pending + block).rpartition(b"\0")
        if zero:
            lines, empty_clause, _ = (b"\n" + _decode(steps + zero, names)).partition(b"\n0\n")
            text.write(lines[1:] + b"\n" if empty_clause and lines else lines[1:])
            if empty_clause:
                break
    text.write(b"0\n")


def _decode(steps: bytes, names: NDArray[np.int32]) -> bytes:
    digits = np.frombuffer(steps, np.uint8)
    ends = np.flatnonzero(digits < 128) + 1
    starts = np.concatenate([[0], ends[:-1]])
    shifts = 7 * (np.arange(len(digits)) - np.repeat(starts, ends - starts))
    numbers = np.add.reduceat((digits & 127).astype(np.int64) << shifts, starts)
    is_kind = np.concatenate([[True], numbers[:-1] == 0])
    is_literal = ~is_kind & (numbers != 0)
    codes = numbers[is_literal]
    words = np.full(len(numbers), "0\n", object)
    words[is_kind] = np.where(numbers[is_kind] == ord("d"), "d ", "")
    words[is_literal] = [f"{literal} " for literal in (names[(codes >> 1) - 1] * (1 - 2 * (codes & 1))).tolist()]
    return "".join(words).encode()
