"""From a record as it was written to its chains, or to the reason why it is not a protein that can be folded."""

import itertools
import re
from dataclasses import dataclass

from hybrid.console import shortened
from hybrid.fold.alphafold.settings import MAX_CHAINS, MAX_LENGTH
from hybrid.fold.inputs.records import Record, visible

NEAREST_RESIDUE = {"U": "C", "O": "K", "B": "D", "Z": "E", "J": "L", "X": "X"}

_CODES = (
    "ALA CYS ASP GLU PHE GLY HIS ILE LYS LEU MET ASN PRO GLN ARG SER THR VAL TRP TYR SEC PYL ASX GLX XLE XAA UNK TER"
)
_LETTERS = dict(zip(_CODES.split(), "ACDEFGHIKLMNPQRSTVWYUOBZJXX*", strict=True))
_CODE = f"(?:{'|'.join(_LETTERS)})"
_SPELT_OUT = re.compile(rf"(?i:{_CODE}(?:[\s-]+{_CODE})+)|(?:(?=[A-Z][a-z][a-z])(?i:{_CODE})\s*){{2,}}")
_RUN_TOGETHER = re.compile(f"{_CODE}{{3,}}")
_WORDS = re.compile(
    "NA|NAN|ND|NIL|NO|NONE|NULL|YES|TRUE|FALSE|TBA|TBD|TODO|TOTAL|SUM|MEAN|AVERAGE|SAME|DITTO|EMPTY|BLANK|MISSING|PENDING"
    "|UNKNOWN|FAILED|WT|WILDTYPE"
)
_LABELS = re.compile(
    r"(HEAVY|LIGHT|ALPHA|BETA)(CHAIN)?|CHAIN.?|V[HL]|[HL]C|SEQ(UENCE)?|PROTEIN|PEPTIDE|ANTIGEN|TARGET|BINDER"
)
_SHORTEST_DNA, _LONGEST_WORD = 12, 14
_OVERRIDE = "if it really is a protein, pass --protein"


@dataclass(frozen=True)
class Limits:
    residues: int = MAX_LENGTH
    complexes: bool = True
    is_protein: bool = False
    """From --protein: accept a sequence even if it looks like DNA or like text."""
    single_sequence: bool = False

    def fault(self, chains: tuple[str, ...]) -> str | None:
        if len(chains) > 1 and not self.complexes:
            return f"is a complex of {len(chains)} chains, which the draft model cannot fold; use --model alphafold2"
        if len(chains) > MAX_CHAINS:
            return f"has {len(chains):,} chains and the limit is {MAX_CHAINS}"
        if (length := sum(map(len, chains))) > self.residues:
            return f"has {length:,} residues and the limit is {self.residues:,}; fold its domains one by one"
        return None


@dataclass(frozen=True)
class Checked:
    chains: tuple[str, ...]
    """In capitals, with any unusual letters still in them."""
    line: int
    fault: str | None


def check(record: Record, limits: Limits) -> Checked:
    if record.fault:
        return Checked((), record.line, record.fault)
    written = [_in_letters(part.strip()) for part in "\n".join(text for _, text in record.lines).split(":")]
    text = ":".join(map(visible, written))
    chains = tuple(re.sub("[^A-Za-z]", "", part).upper() for part in written)
    # A stop may end each chain.
    if stray := re.search(r"[^A-Za-z:*]|\*(?=[A-Za-z])", text):
        ends = itertools.accumulate(len(visible(part)) for _, part in record.lines)
        line = next(line for (line, _), end in zip(record.lines, ends, strict=True) if end > stray.start())
        shown = stray[0] if stray[0].isprintable() else ascii(stray[0]).strip("'")
        meaning = "a stop inside the sequence" if shown == "*" else "not an amino acid"
        return Checked(chains, line, f'has "{shown}" at position {stray.end()}, which is {meaning}')
    fault = _emptiness(chains)
    if not (fault or limits.is_protein):
        doubts = (
            _doubt(part, chain, record, is_last=index == len(chains))
            for index, (part, chain) in enumerate(zip(written, chains, strict=True), 1)
        )
        fault = next((f"{doubt}; {_OVERRIDE}" for doubt in doubts if doubt), None)
    return Checked(chains, record.line, fault or limits.fault(chains))


def _in_letters(chain: str) -> str:
    """Convert three-letter codes that are set apart by spaces, hyphens or capitals. Any other text is unchanged."""
    if not _SPELT_OUT.fullmatch(chain):
        return chain
    return "".join(_LETTERS[code] for code in re.findall("[A-Z]{3}", chain.upper()))


def _emptiness(chains: tuple[str, ...]) -> str | None:
    if not any(chains):
        return "has no sequence"
    if not all(chains):
        return "has an empty chain; a colon goes between two sequences"
    return "has a chain of unknown residues alone" if any(not chain.strip("X") for chain in chains) else None


def is_nucleic(letters: str) -> bool:
    """`letters` is in upper case. Three different bases must occur, so that silk and polyalanine are not DNA."""
    if len(letters) < _SHORTEST_DNA or letters.strip("ACGTUNRYSWKMBDHVX"):
        return False
    counts = [letters.count("A"), letters.count("C"), letters.count("G"), letters.count("T") + letters.count("U")]
    return sum(map(bool, counts)) >= 3 and sum(counts) + letters.count("N") >= 0.75 * len(letters)


def _doubt(written: str, chain: str, record: Record, is_last: bool) -> str | None:
    """Why the chain may not be a protein, or None. Nearly any word or gene is spelt with valid residue letters."""
    if is_nucleic(chain):
        return "looks like DNA or RNA, so translate it first"
    if _RUN_TOGETHER.fullmatch(chain):
        return "looks like three-letter codes, so put spaces between them"
    lines = written.splitlines()
    # Sequences in small letters come whole, or in blocks of ten.
    prose = (line for line in lines if not line.isupper() and {len(word) for word in line.split()[:-1]} - {10})
    words = [*prose, *(line for line in lines if re.fullmatch(r"[A-Z][a-z]{1,13}", line.strip()))]
    last = lines[-1].split()[-1]
    is_label = not is_last and (_LABELS.fullmatch(last.upper()) or _LABELS.fullmatch(visible(lines[-1]).upper()))
    is_odd = record.is_cell and len(chain) <= _LONGEST_WORD and set(chain) & set("BJOZ")
    if words or is_label or is_odd or _WORDS.fullmatch(chain):
        return f'has "{shortened(words[0] if words else lines[-1], 30)}", which reads as text and not as residues'
    return None
