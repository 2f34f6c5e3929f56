"""Reading DIMACS CNF as people write it.

Text is taken a block at a time. Python sees only the lines that are not numbers; numpy converts the rest.
"""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import UsageError
from hybrid.sat.formula import MAX_CLAUSES, MAX_LITERALS, MAX_VARIABLE, Formula
from hybrid.textio import display_name, read_blocks

MAX_BYTES = 2 << 30
"""The limit on unpacked text."""

_NUMERIC = b"0123456789- \t\n\v\f"
_WORDS = re.compile(rb"[^0-9\s-][^\n]*")
_HEADER = re.compile(rb"p\s+cnf\s+(\d{1,30})\s+(\d{1,30})\s*(?:\sc(?:\s.*)?)?", re.IGNORECASE)
_COMMENT = re.compile(rb"\A\s*c|\sc\s")
_COMMENT_LINE = re.compile(rb"\nc[^\n]*")
_LITERAL = re.compile(rb"0+|-?0*([1-9]\d*)")
_LONGEST_LINE = 1 << 16
_OTHER_ARCHIVES = {b"PK": "zip", b"7z": "7z"}
_OTHER_FORMATS = (
    (re.compile(rb"p\s+wcnf|h\s"), "this is WCNF (MaxSAT)"),
    (re.compile(rb"[ae]\s+\d"), "this is QDIMACS (a quantified formula)"),
    (re.compile(rb"x\s*-?\d"), "this is an XOR constraint"),
)


@dataclass(frozen=True)
class Parsed:
    formula: Formula
    warnings: tuple[str, ...]


def read_dimacs(path: Path, *, strict: bool = False, relaxed: bool = False, deadline: float | None = None) -> Parsed:
    """Read a CNF file, or standard input for `-`.

    Raises UsageError for anything that is not CNF or is past a limit and, if `strict`, in place of a warning.
    Unless `relaxed`, it also refuses a file that looks cut off, since the missing clauses could change the answer.
    Raises TimeoutError once `time.monotonic()` passes `deadline`.
    """
    parser = _Parser(display_name(path))
    pending = b""
    for number, block in enumerate(map(str.encode, read_blocks(path, MAX_BYTES))):
        if not number and (kind := _OTHER_ARCHIVES.get(block[:2])):
            raise UsageError(
                f"{display_name(path)}: a {kind} archive; unpack it first (gz, bz2 and xz are read as they are)"
            )
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError
        lines, newline, pending = (pending + block).rpartition(b"\n")
        parser.feed(lines + newline)
        if len(pending) > _LONGEST_LINE:
            pending = parser.feed_part_of_line(pending)
    parser.feed(pending)
    parsed = parser.finish(relaxed)
    if strict and parsed.warnings:
        raise UsageError(f"{parsed.warnings[0]}; correct the file or leave out --strict")
    return parsed


class _Parser:
    def __init__(self, name: str) -> None:
        self._name = name
        self._line = 1
        self._header: tuple[int, int] | None = None
        self._ended = False
        self._chunks: list[NDArray[np.int32]] = []
        self._clauses = 0
        self._literals = 0

    def feed(self, text: bytes) -> None:
        """Take whole lines."""
        if b"\nc" in text:
            text = _COMMENT_LINE.sub(b"\n", text)
        numeric = []
        position, line = 0, self._line
        for words in _WORDS.finditer(text) if text.translate(None, _NUMERIC) else ():
            numeric.append(text[position : words.start()])
            line += numeric[-1].count(b"\n")
            position = words.end()
            before = text[text.rfind(b"\n", 0, words.start()) + 1 : words.start()]
            if before.strip():
                if not (before[-1:].isspace() and words[0].split(None, 1)[0] == b"c"):
                    raise self._bad_token(before + words[0], line)
            elif not words[0].startswith(b"c"):
                self._feed_numbers(b"".join(numeric))
                numeric.clear()
                self._feed_directive(words[0].rstrip())
        numeric.append(text[position:])
        self._feed_numbers(b"".join(numeric))

    def feed_part_of_line(self, text: bytes) -> bytes:
        """Take what can be taken of a very long line, so that it is never held whole. Returns the rest."""
        if comment := _COMMENT.search(text):
            self.feed(text[: comment.start()])
            return b"c "
        cut = max(text.rfind(b" "), text.rfind(b"\t"), 0)
        if len(text) - cut > _LONGEST_LINE:
            raise self._bad_token(text[cut:], self._line)
        self.feed(text[:cut])
        return text[cut:]

    def finish(self, relaxed: bool) -> Parsed:
        if self._header is None and not self._chunks:
            raise UsageError(f'{self._name}: no header and no clauses; a formula starts with "p cnf VARIABLES CLAUSES"')
        warnings = []
        is_open = bool(self._chunks and self._chunks[-1][-1] != 0)
        found, declared = self._clauses + is_open, self._header[1] if self._header else 0
        if not relaxed and (found < declared or is_open):
            cause = (
                f"it has {found:,} of the {declared:,} clauses that its header declares"
                if found < declared
                else "its last clause has no closing 0"
            )
            raise UsageError(f"{self._name} is cut off: {cause}; copy it again, or pass --relaxed if it is whole")
        if is_open:
            warnings.append("the last clause does not end in 0")
            self._chunks.append(np.zeros(1, np.int32))
        numbers = np.concatenate([np.zeros(0, np.int32), *self._chunks])
        self._chunks.clear()
        variables, clauses = self._header or (0, 0)
        formula = Formula.from_terminated(numbers, variables)
        if self._header is None:
            warnings.append('no "p cnf" header')
        else:
            if formula.declared > variables:
                warnings.append(f"the header declares {variables} variables, but variable {formula.declared} is used")
            if formula.clause_count != clauses:
                warnings.append(f"the header declares {clauses} clauses, but the file has {formula.clause_count}")
        return Parsed(formula, tuple(f"{self._name}: {warning}" for warning in warnings))

    def _feed_directive(self, text: bytes) -> None:
        if text in (b"%", b"\x1a"):
            # SATLIB ends its files with "%" and a lone 0; DOS ends them with Ctrl-Z.
            self._ended = True
        elif header := _HEADER.fullmatch(text):
            if self._header is not None or self._chunks:
                raise self._error("a header may come only once, before the clauses; give one formula per file")
            self._header = int(header[1]), int(header[2])
            if self._header[0] > MAX_VARIABLE:
                raise self._error(f"{self._header[0]} variables is past the limit of {MAX_VARIABLE:,}")
            if self._header[1] > MAX_CLAUSES:
                raise self._error(f"{self._header[1]} clauses is past the limit of {MAX_CLAUSES:,}")
        else:
            for pattern, cause in _OTHER_FORMATS:
                if pattern.match(text):
                    raise self._error(f"{cause}; only plain CNF can be solved")
            if text.split()[0] == b"p":
                raise self._error(f'the header is {_quoted(text)}; expected "p cnf VARIABLES CLAUSES"')
            raise self._bad_token(text, self._line)

    def _feed_numbers(self, text: bytes) -> None:
        """Take text that holds only digits, minus signs and white space."""
        if text and not text.isspace():
            numbers = _to_integers(text)
            if numbers is None or numbers.max() > MAX_VARIABLE or numbers.min() < -MAX_VARIABLE:
                raise self._bad_token(text, self._line)
            literals = int(np.count_nonzero(numbers))
            if not self._ended:
                self._chunks.append(numbers.astype(np.int32))
                self._literals += literals
                self._clauses += len(numbers) - literals
            elif literals:
                self._line += text.count(b"\n", 0, len(text) - len(text.lstrip(b"0 \t\n")))
                raise self._error('a clause after the "%" line that ends the formula; remove one of them')
            if self._clauses > MAX_CLAUSES or self._literals > MAX_LITERALS:
                raise self._error(f"past the limit of {MAX_CLAUSES:,} clauses or {MAX_LITERALS:,} literals")
        self._line += text.count(b"\n")

    def _bad_token(self, text: bytes, first_line: int) -> UsageError:
        for token in re.finditer(rb"\S+", text):
            literal = _LITERAL.fullmatch(token[0])
            if literal and len(literal[1] or b"") < 10 and int(literal[1] or 0) <= MAX_VARIABLE:
                continue
            self._line = first_line + text.count(b"\n", 0, token.start())
            if literal:
                return self._error(f"variable {_quoted(literal[1])} is past the limit of {MAX_VARIABLE:,}")
            return self._error(f'{_quoted(token[0])} is not a literal; expected integers, or "c" before a comment')
        return self._error(f"{_quoted(text)} is too long to be a literal")

    def _error(self, message: str) -> UsageError:
        return UsageError(f"{self._name}, line {self._line}: {message}")


def _to_integers(text: bytes) -> NDArray[np.int64] | None:
    """None unless each minus sign starts a negative number: numpy alone would take "- 1", "1-2" and "-0"."""
    characters = np.frombuffer(b" " + text + b" ", np.uint8)
    minus = characters[1:-1] == ord("-")
    if (minus & ((characters[:-2] > ord(" ")) | (characters[2:] < ord("0")))).any():
        return None
    numbers = np.fromstring(text, np.int64, sep=" ")
    return numbers if np.count_nonzero(numbers < 0) == np.count_nonzero(minus) else None


def _quoted(text: bytes) -> str:
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:40].decode(errors="replace"))
    return f'"{shown}..."' if len(text) > 40 else f'"{shown}"'
