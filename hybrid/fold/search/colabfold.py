"""ColabFold's search (Mirdita et al. 2022), run with MMseqs2 on a folder of its databases.

A profile search finds clusters by their representatives. Each is then expanded to its members, which are realigned.
"""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hybrid.console import listed, say
from hybrid.errors import HybridError, UsageError
from hybrid.fold.msa import Alignment, PairStrategy, TemplateHit, distinct
from hybrid.fold.search.aligner import Homologs
from hybrid.fold.search.colabfold_folder import ColabFoldDatabases, Database
from hybrid.fold.search.colabfold_output import best_pdb_chains, read_alignment
from hybrid.fold.search.colabfold_program import has_gpu_search, run_mmseqs
from hybrid.fold.search.colabfold_species import is_binary_mapping, open_mapping

__all__ = ["ColabFoldDatabases", "ColabFoldSearch"]

_ITERATIONS = "--num-iterations 3 -a -e 0.1 --max-seqs 10000"
# ColabFold asks for k-mer scores that amount to about 8, but in quotes that make MMseqs2 ignore them and use this.
_SENSITIVITY = 5.7
_TEMPLATE_SENSITIVITY = 7.5
_EXPANSION = "--expansion-mode 0 -e inf"
_REALIGNMENT = "-a -e 10 --max-accept 100000 --alt-ali 10"
_QUALITY = "--qid 0 --qsc 0.8 --diff 0 --max-seq-id 1.0 --filter-min-enable 100"
_DIVERSITY = (
    "--filter-msa 1 --filter-min-enable 1000 --diff 3000 --qid 0.0,0.2,0.4,0.6,0.8,1.0 --qsc 0 --max-seq-id 0.95"
)
# ColabFold's name for a row of gaps.
_ABSENT = "DUMMY"


class ColabFoldSearch:
    """An `Aligner`. Each call reads the databases once, so give it many chains at a time.

    Args:
        environmental: Search the environmental database as well as UniRef.
        gpu: Run the first step of each search on the visible GPUs. It needs padded databases and MMseqs2 16 or later.
    """

    def __init__(
        self,
        databases: ColabFoldDatabases,
        threads: int = 1,
        environmental: bool = True,
        pair_strategy: PairStrategy = "greedy",
        gpu: bool = False,
    ) -> None:
        databases.require(environmental=environmental)
        if gpu and not databases.is_padded:
            raise UsageError(f"{databases.folder} is not padded for a GPU; get it with hybrid download colabfold --gpu")
        self._databases, self._threads, self._pair_strategy, self._gpu = databases, threads, pair_strategy, gpu
        self._environmental = databases.environmental if environmental else None

    def unpaired(self, chains: Sequence[str], templates: bool) -> list[Homologs]:
        if not chains:
            return []
        self._databases.require(templates=templates)
        with self._batch(chains) as batch:
            uniref = self._databases.uniref
            profile = batch.search("queries", uniref, "uniref")
            blocks = [
                batch.diverse("queries", profile, uniref, "uniref", "--expand-filter-clusters 1 --max-seq-id 0.95")
            ]
            if self._environmental:
                refined = batch.search(profile, self._environmental, "environmental")
                blocks.append(batch.diverse(profile, refined, self._environmental, "environmental", ""))
            pdb = self._databases.pdb if templates else None
            hits = batch.pdb_chains(profile, pdb) if pdb else [[] for _ in chains]
            alignments = map(read_alignment, chains, zip(*blocks, strict=True))
            return list(map(Homologs, alignments, self._templates(hits)))

    def paired(self, complexes: Sequence[tuple[str, ...]]) -> list[tuple[Alignment, ...]]:
        """The rows of `mmseqs pairaln`: each chain's best hit in each species, in the order of the species' taxa.

        That program needs a search of its own for each chain of each complex, so a screen would search its bait once
        for each candidate. In release 14 it also lacks greedy pairing. So the hits are matched here.
        """
        if not complexes:
            return []
        self._databases.require(pairing=True)
        chains = distinct(chain for members in complexes for chain in members)
        with self._batch(chains) as batch:
            uniref = self._databases.uniref
            profile = batch.search("queries", uniref, "uniref")
            best = dict(zip(chains, batch.best_by_species(profile, uniref, self._databases.mapping), strict=True))
            taxa = [self._shared_species([best[chain] for chain in members]) for members in complexes]
            wanted: dict[str, set[int]] = {chain: set() for chain in chains}
            for members, shared in zip(complexes, taxa, strict=True):
                for chain in members:
                    wanted[chain].update(shared)
            hits = [{taxon: hit for taxon, hit in best[chain].items() if taxon in wanted[chain]} for chain in chains]
            rows = dict(zip(chains, batch.rows_by_species(profile, uniref, chains, hits), strict=True))
        return [
            tuple(_in_order(chain, rows[chain], shared) for chain in members)
            for members, shared in zip(complexes, taxa, strict=True)
        ]

    def _shared_species(self, species: Sequence[Iterable[int]]) -> list[int]:
        least = 2 if self._pair_strategy == "greedy" else len(species)
        return sorted(taxon for taxon, count in Counter(t for own in species for t in own).items() if count >= least)

    def _templates(self, hits: list[list[tuple[str, str]]]) -> list[tuple[TemplateHit, ...]]:
        files = {entry: self._databases.mmcif(entry) for entry in {entry for own in hits for entry, _ in own}}
        if missing := sorted(entry for entry, mmcif in files.items() if not mmcif):
            say(f"warning: {self._databases.folder / 'pdb'} has no file for the templates {listed(missing)}")
        return [
            tuple(TemplateHit(entry, name, mmcif) for entry, name in own if (mmcif := files[entry])) for own in hits
        ]

    @contextlib.contextmanager
    def _batch(self, chains: Sequence[str]) -> Iterator["_Batch"]:
        if self._databases.uniref.is_padded and not has_gpu_search():
            raise UsageError(f"{self._databases.folder} is padded for GPUs, which needs MMseqs2 release 16 or later")
        with tempfile.TemporaryDirectory(prefix="hybrid-mmseqs-") as name:
            try:
                yield _Batch(Path(name), self._databases.folder, chains, self._threads, self._gpu)
            except ValueError as error:
                raise HybridError(f"the search of {self._databases.folder} gave a wrong result: {error}") from error


def _in_order(chain: str, rows: dict[int, tuple[str, str]], taxa: list[int]) -> Alignment:
    chosen = [rows.get(taxon, (_ABSENT, "-" * len(chain))) for taxon in taxa]
    return Alignment(chain, tuple(name for name, _ in chosen), tuple(row for _, row in chosen))


class _Batch:
    """A scratch folder that holds some chains as the database `queries`, and the results of each step by name."""

    def __init__(self, folder: Path, databases: Path, chains: Sequence[str], threads: int, gpu: bool) -> None:
        self._folder, self._count, self._threads, self._gpu = folder, len(chains), threads, gpu
        # MMseqs2 passes paths through shell scripts, so it is given none of the user's.
        (folder / "db").symlink_to(databases)
        (folder / "queries.fasta").write_text("".join(f">101\n{chain}\n" for chain in chains))
        run_mmseqs(folder, "createdb queries.fasta queries --dbtype 1 --shuffle 0")

    def search(self, queries: str, database: Database, name: str) -> str:
        """Leaves the hits among the representatives in `name`. Returns the profile that the last iteration used."""
        self._step(database, f"search {queries} db/{database.name} {name} {name}_tmp {_ITERATIONS}", _SENSITIVITY)
        run_mmseqs(self._folder, f"mvdb {name}_tmp/latest/profile_1 {name}_profile")
        run_mmseqs(self._folder, f"lndb queries_h {name}_profile_h")
        return f"{name}_profile"

    def diverse(self, queries: str, profile: str, database: Database, name: str, options: str) -> list[str]:
        """For each chain, a block of A3M with a diverse choice among the members of the clusters in `name`."""
        members = self._expand(queries, database, name, options)
        self._step(database, f"align {profile} {members} {name}_members {name}_aligned {_REALIGNMENT}")
        self._step(database, f"filterresult queries {members} {name}_aligned {name}_good {_QUALITY}")
        self._step(database, f"result2msa queries {members} {name}_good {name}_a3m --msa-format-mode 6 {_DIVERSITY}")
        return list(self._entries(f"{name}_a3m"))

    def pdb_chains(self, profile: str, pdb: Database) -> list[list[tuple[str, str]]]:
        self._step(pdb, f"search {profile} db/{pdb.name} pdb pdb_tmp -a -e 0.1", _TEMPLATE_SENSITIVITY)
        self._step(pdb, f"convertalis {profile} db/{pdb.name} pdb pdb_names --format-output target --db-output 1")
        return [best_pdb_chains(names.split()) for names in self._entries("pdb_names")]

    def best_by_species(self, profile: str, uniref: Database, mapping: Path) -> list[dict[int, str]]:
        """For each chain and taxon, the line of the best hit among the members of the clusters in `uniref`."""
        members = self._expand("queries", uniref, "uniref", "--expand-filter-clusters 0 --max-seq-id 0.95")
        options = "--alignment-mode 1 -e 0.001 --max-accept 1000000"
        self._step(uniref, f"align {profile} {members} uniref_members scored {options}")
        if not is_binary_mapping(mapping):
            run_mmseqs(self._folder, f"createbintaxmapping db/{mapping.name} mapping")
            mapping = self._folder / "mapping"
        with open_mapping(mapping) as taxon_of:
            # Hits come best first, so in reverse the best one of a species is the one that stays.
            hits = (reversed(entry.splitlines()) for entry in self._entries("scored"))
            return [{taxon_of(_key(hit)): hit for hit in own} for own in hits]

    def rows_by_species(
        self, profile: str, uniref: Database, chains: Sequence[str], hits: list[dict[int, str]]
    ) -> list[dict[int, tuple[str, str]]]:
        """The name and A3M row of each hit."""
        members = self._members(uniref)
        self._write_like("scored", "chosen", ("".join(f"{hit}\n" for hit in own.values()) for own in hits))
        self._step(uniref, f"align {profile} {members} chosen traced -a -e inf")
        self._step(uniref, f"result2msa queries {members} traced rows --msa-format-mode 5 --filter-msa 0")
        found = []
        for chain, own, traced, block in zip(chains, hits, self._entries("traced"), self._entries("rows"), strict=True):
            alignment = read_alignment(chain, [block], names_only=True)
            taxa = {_key(hit): taxon for taxon, hit in own.items()}
            rows = zip(traced.splitlines(), alignment.headers, alignment.rows, strict=True)
            found.append({taxa[_key(hit)]: (name, row) for hit, name, row in rows})
        return found

    def _uses_index(self, database: Database) -> bool:
        return database.is_indexed and (self._gpu or database.has_kmers) and "MMSEQS_IGNORE_INDEX" not in os.environ

    def _members(self, database: Database) -> str:
        return f"db/{database.name}{'.idx' if self._uses_index(database) else '_seq'}"

    def _expand(self, queries: str, database: Database, name: str, options: str) -> str:
        members = self._members(database)
        alignments = members if self._uses_index(database) else f"db/{database.name}_aln"
        self._step(database, f"expandaln {queries} {members} {name} {alignments} {name}_members {_EXPANSION} {options}")
        return members

    def _step(self, database: Database, command: str, sensitivity: float | None = None) -> None:
        if sensitivity:
            command += " --gpu 1 --prefilter-mode 1" if self._gpu else f" -s {sensitivity}"
        environment = {} if self._uses_index(database) else {"MMSEQS_IGNORE_INDEX": "1"}
        run_mmseqs(self._folder, f"{command} --threads {self._threads}", environment)

    def _entries(self, name: str) -> Iterator[str]:
        """What a result holds for each chain."""
        (unpacked := self._folder / f"{name}_entries").mkdir()
        run_mmseqs(self._folder, f"unpackdb {name} {unpacked.name} --unpack-name-mode 0")
        return ((unpacked / str(key)).read_text(errors="replace") for key in range(self._count))

    def _write_like(self, model: str, name: str, entries: Iterable[str]) -> None:
        """A result of the same type as `model`, whose flags tell MMseqs2 that its keys are those of members."""
        (self._folder / f"{name}.dbtype").write_bytes((self._folder / f"{model}.dbtype").read_bytes())
        with (self._folder / name).open("wb") as data, (self._folder / f"{name}.index").open("w") as index:
            for key, entry in enumerate(entries):
                print(key, data.tell(), data.write(entry.encode() + b"\0"), sep="\t", file=index)


def _key(hit: str) -> int:
    return int(hit.partition("\t")[0])
