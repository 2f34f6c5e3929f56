"""DRAT proofs, which every solver here writes in binary and over the formula's own numbering.

A binary step is "a" or "d", then each literal as 2·variable + sign in little-endian base 128, then a zero byte.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from hybrid.sat.formula import Formula

_BLOCK_BYTES = 1 << 20
_ADD, _DELETE = b"ad"
_EMPTY_CLAUSE = b"a\0"


def additions(clauses: Iterable[Sequence[int]]) -> bytes:
    steps = bytearray()
    for clause in clauses:
        steps.append(_ADD)
        for literal in clause:
            code = 2 * abs(literal) + (literal < 0)
            while code > 127:
                steps.append(code & 127 | 128)
                code >>= 7
            steps.append(code)
        steps.append(0)
    return bytes(steps)


def fingerprints(literals: NDArray[np.int32], starts: NDArray[np.integer]) -> NDArray[np.uint64]:
    """A number for each clause, whatever the order of its literals."""
    return _sums(_mixed(2 * np.abs(literals) + (literals < 0)), starts[:-1], starts[1:])


def without_deletions(steps: bytes, needed: set[int]) -> bytes:
    """Leave out the deletions of clauses whose fingerprints are `needed`, and of units and binary clauses."""
    codes, ends = _decode(steps)
    zeros = np.flatnonzero(codes == 0)
    kinds = np.concatenate([[0], zeros + 1])[:-1]
    deletions = np.flatnonzero(codes[kinds] == _DELETE)
    first, last = kinds[deletions] + 1, zeros[deletions]
    is_needed = [number in needed for number in _sums(_mixed(codes), first, last).tolist()]
    kept = np.ones(len(kinds), np.bool_)
    kept[deletions] = ~np.array(is_needed, np.bool_) & (last - first > 2)
    return np.frombuffer(steps, np.uint8)[np.repeat(kept, np.diff(ends[zeros], prepend=-1))].tobytes()


def translate(source: IO[bytes], formula: Formula, target: IO[bytes], binary: bool) -> None:
    """Write a refutation over the user's variables. It ends with the empty clause, which a solver may leave implicit.

    Variables that a solver has introduced come after the user's last.
    """
    if binary and formula.declared == formula.variable_count:
        shutil.copyfileobj(source, target, _BLOCK_BYTES)
    else:
        words = _words(formula, formula.variable_count, binary)
        for codes in _blocks(source):
            is_kind = np.concatenate([[True], codes[:-1] == 0])
            rows = np.where(is_kind, codes == _DELETE, codes + 2)
            if rows.max() >= len(words):
                words = _words(formula, int(rows.max()), binary)
            text = words[rows].view(np.uint8).reshape(len(rows), -1)
            is_written = text != 0
            is_written[:, 0] |= binary
            target.write(text[is_written].tobytes())
    target.write(_EMPTY_CLAUSE if binary else b"0\n")


def _words(formula: Formula, variables: int, binary: bool) -> NDArray[np.bytes_]:
    """How to write "a", "d", and then each code from 0. Zero bytes pad them to one width."""
    added = formula.declared + np.arange(1, variables - formula.variable_count + 1)
    literals = np.outer(np.concatenate([[0], formula.names, added]), [1, -1]).ravel()
    if not binary:
        texts = np.char.add(literals.astype(f"S{len(str(literals[-1]))}"), b" ")
        return np.concatenate([[b"", b"d ", b"0\n"], texts[1:]])
    shifted = (2 * np.abs(literals) + (literals < 0))[:, None] >> np.arange(0, 35, 7)
    digits = (shifted & 127 | (shifted > 127) << 7).astype(np.uint8)
    return np.concatenate([[b"a", b"d"], digits.view("S5").ravel()])


def _blocks(source: IO[bytes]) -> Iterator[NDArray[np.int32]]:
    pending = b""
    while block := source.read(_BLOCK_BYTES):
        steps, zero, pending = (pending + block).rpartition(b"\0")
        if zero:
            yield _decode(steps + zero)[0]


def _decode(steps: bytes) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The numbers in whole steps, and where each one's last byte is."""
    digits = np.frombuffer(steps, np.uint8)
    ends = np.flatnonzero(digits < 128)
    codes, lengths = digits[ends].astype(np.int32), np.diff(ends, prepend=-1)
    for back in range(1, lengths.max(initial=0)):
        codes = np.where(lengths > back, codes << 7 | digits[ends - back] & 127, codes)
    return codes, ends


def _mixed(codes: NDArray[np.integer]) -> NDArray[np.uint64]:
    product = codes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed: NDArray[np.uint64] = (product ^ product >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed


def _sums(values: NDArray[np.uint64], starts: NDArray[np.integer], ends: NDArray[np.integer]) -> NDArray[np.uint64]:
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])
    sums: NDArray[np.uint64] = running[ends] - running[starts]
    return sums
