"""The job files of other predictors: Boltz's YAML, AlphaFold 3's JSON, and AlphaFold Server's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.fold.alphafold.settings import MAX_CHAINS
from hybrid.fold.inputs.fasta import not_protein, own_alignment
from hybrid.fold.inputs.files import NoQueriesError, clean_header, stem, suffix
from hybrid.fold.inputs.records import MOST_CHARACTERS, Record, copy_count
from hybrid.textio import read_blocks

_MOST_BYTES = 16 << 20
_KINDS = {"proteinChain": "protein", "dnaSequence": "dna", "rnaSequence": "rna"}
# The keys that are accepted. Seeds, which AlphaFold 3 requires, and the two template options, which its server adds
# itself, are ignored: they do not change what the complex is.
_OF_A_JOB = {"name", "sequences", "version", "dialect", "modelSeeds"}
_ALIGNMENTS = ("msa", "unpairedMsa", "pairedMsa", "unpairedMsaPath", "pairedMsaPath")
_OF_A_CHAIN = {"id", "sequence", "count", "description", *_ALIGNMENTS, "useStructureTemplate", "maxTemplateDate"}
_NOTHING: tuple[Any, ...] = (None, "", [], {}, False, "false", "False", "null")


def job_records(path: Path, single_sequence: bool) -> Iterator[Record]:
    text = "".join(read_blocks(path, _MOST_BYTES))
    try:
        # The base loader keeps text as text: the chain N and the peptide NO are not booleans.
        found = json.loads(text) if suffix(path) == ".json" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise NoQueriesError(f"{path} is not valid: {shortened(' '.join(str(error).split()), 200)}") from None
    jobs = found if isinstance(found, list) else [found]
    if not all(isinstance(job, dict) and isinstance(job.get("sequences"), list) for job in jobs):
        raise NoQueriesError(f'{path} is not a job for Boltz or AlphaFold 3: it has no list called "sequences"')
    for job in jobs:
        name = clean_header(name) if isinstance(name := job.get("name"), str) and name.strip() else stem(path)
        record = Record(path, 1, name, name)
        try:
            _refuse_the_rest(job, _OF_A_JOB)
            for entity in job["sequences"]:
                _add(record, entity, single_sequence)
        except UsageError as error:
            record.fault = str(error)
        yield record


def _add(record: Record, entity: Any, single_sequence: bool) -> None:
    kind, chain = next(iter(entity.items())) if isinstance(entity, dict) and len(entity) == 1 else ("", None)
    if not isinstance(chain, dict):
        raise UsageError('has an entry in "sequences" that is not one molecule')
    known_as = next((chain[key] for key in ("id", "ligand", "ion") if isinstance(chain.get(key), str)), "")
    alignments = (own_alignment(chain.get(key), single_sequence) for key in _ALIGNMENTS)
    if fault := not_protein(_KINDS.get(kind, kind), known_as or "entry") or next(filter(None, alignments), None):
        raise UsageError(fault)
    _refuse_the_rest(chain, _OF_A_CHAIN)
    sequence, ids = chain.get("sequence"), chain.get("id")
    copies = len(ids) if isinstance(ids, list) else chain.get("count", 1)
    if not isinstance(sequence, str) or len(sequence) > MOST_CHARACTERS // MAX_CHAINS:
        raise UsageError("has a protein with no sequence, or with one that is far too long")
    if not (count := copy_count(str(copies)) if isinstance(copies, int | float | str) else None):
        raise UsageError(f"has a protein whose number of copies is not from 1 to {MAX_CHAINS}")
    if len(record.lines) > 2 * MAX_CHAINS:
        raise UsageError(f"has more chains than the limit of {MAX_CHAINS}")
    for _ in range(count):
        record.add_chains([(record.line, sequence)])


def _refuse_the_rest(fields: dict[str, Any], known: set[str]) -> None:
    if name := next((name for name, value in fields.items() if name not in known and value not in _NOTHING), None):
        raise UsageError(f'sets "{shortened(name, 40)}", which cannot be used here; remove it to fold the plain chains')
