"""The four sources of alignments: how each is known, what it does not support, and what its stage needs."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hybrid.console import say
from hybrid.errors import UsageError
from hybrid.fold.msa import PairStrategy
from hybrid.fold.search import mmseqs
from hybrid.fold.search.colabfold import ColabFoldDatabases, ColabFoldSearch
from hybrid.fold.search.config import SearchConfig
from hybrid.fold.search.database import check_fasta, text_bytes
from hybrid.fold.search.partitions import Fasta, Shard
from hybrid.fold.search.prebuilt import Prebuilt
from hybrid.fold.search.server import CHAINS_PER_TICKET, MsaServer
from hybrid.fold.search.stages import AskAligner, Lookup, Request, SearchFasta, SearchPrebuilt
from hybrid.fold.store import database_digest, files_id
from hybrid.pipelines import Carried, Context, Machine, RunSession, content_id

# For HMMER, loading a shard costs about as much as one query. MMseqs2 builds an index, so it wants large batches.
QUERIES_PER_READING = {"pyhmmer": 16, "mmseqs2": 256}
# The least of a file that repays the start of a search, and the most that one batch gets through in a few minutes.
SHARD_BYTES = {"pyhmmer": (4e6, 512e6), "mmseqs2": (32e6, 128e6)}
_QUERIES_PER_INDEXED_SEARCH = 64
_WORTH_A_NOTICE = 256e6


@dataclass(frozen=True, kw_only=True)
class Source:
    stage: Any
    options: dict[str, Any]
    """For `Pipeline.stage`."""
    replicas: int = 1
    """About the most that it will have."""
    shards: list[Shard] | None = None
    """None for an `Aligner`."""
    identity: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Recipe` that it decides."""
    notices: Sequence[str] = ()
    """For the user, when a chain has to be searched."""


def find_source(config: SearchConfig, session: RunSession[Any]) -> Source:
    found = [ColabFoldDatabases.find(path) or Prebuilt.find(path) or path for path in config.db]
    folders = list(dict.fromkeys(database for database in found if isinstance(database, ColabFoldDatabases)))
    prebuilt = [database for database in found if isinstance(database, Prebuilt)]
    files = [database for database in found if isinstance(database, Path)]
    for path in files:
        check_fasta(path)
    if folders and (folders[1:] or prebuilt or files):
        raise UsageError(f"--db {folders[0].folder}: ColabFold's databases are searched alone; give no other --db")
    if prebuilt and files:
        raise UsageError(f"--db {files[0]}: a FASTA file cannot join MMseqs2 databases; make it one with hybrid index")
    _check_flags(config, is_aligner=bool(folders or config.msa_server), is_prebuilt=bool(folders or prebuilt))
    if (folders or prebuilt or (files and config.search == "mmseqs2")) and not session.on_cluster:
        mmseqs.find_program()
    if config.msa_server:
        return _server(config, config.msa_server)
    if folders:
        return _colabfold(config, session, folders[0])
    if prebuilt:
        return _prebuilt(config, session, prebuilt)
    digests = {path.resolve(): database_digest(path, config.quiet) for path in files}
    databases = {digest: Fasta(path, digest, path.stat().st_size) for path, digest in digests.items()}
    cores = session.machine.cpus if files and config.executor == "ray" else 1
    return fasta_source(config.search or "pyhmmer", databases, cores, session.on_cluster, files_id(digests, digests))


def _check_flags(config: SearchConfig, is_aligner: bool, is_prebuilt: bool) -> None:
    for flag, is_given in (("--no-environmental", not config.environmental), ("--templates", config.templates)):
        if is_given and not is_aligner:
            own = "; for structures of your own, give --template-path" * (flag == "--templates")
            raise UsageError(f"{flag} needs ColabFold's databases in --db, or --msa-server{own}")
    if config.gpu_search and not is_prebuilt:
        raise UsageError("--gpu-search needs a padded MMseqs2 database in --db; build one with hybrid index --gpu")
    if (config.search and config.msa_server) or (config.search == "pyhmmer" and is_prebuilt):
        raise UsageError(f"--search {config.search} is for FASTA files: leave it out")
    if config.search == "mmseqs2" and not config.searches:
        say("warning: --search mmseqs2 has no --db to search")


def fasta_source(program: str, databases: dict[str, Fasta], cores: int, on_cluster: bool, dated: str) -> Source:
    """A shard for each core, so that even one query uses them all. On a cluster, small files travel with the stage."""
    least, most = SHARD_BYTES[program]
    files = sorted(databases.values(), key=lambda file: file.size)
    shards = [shard for file in files for shard in file.shards(max(min(cores, file.size // least), file.size / most))]
    totals = zip(files, itertools.accumulate(file.size for file in files), strict=True)
    carried = {file.digest: Carried(file.path) for file, total in totals if on_cluster and total <= Carried.MOST_BYTES}
    uses_mmseqs = bool(files) and program == "mmseqs2"
    return Source(
        stage=SearchFasta(program, databases, carried),
        options={
            "replicas": "auto",
            "key": Lookup.key,
            "batch": QUERIES_PER_READING[program],
            # The search of a file that is too small to be partitioned is not worth saving.
            "cache": any(file.partitions > 1 for file in files) or "memory",
            "memory": mmseqs.MEMORY * uses_mmseqs,
            "needs": [*(file.path for file in files if file.digest not in carried), *["mmseqs"] * uses_mmseqs],
        },
        replicas=cores,
        shards=shards,
        identity={"search": [program, _set_id(databases)], "dated": [program, dated]} if files else {},
        notices=[
            f"parsing {file.path} once, into about {text_bytes(file.path) / 1e9:,.1f} GB in {file.folder.parent}"
            for file in files
            if file.size > _WORTH_A_NOTICE and not file.is_parsed
        ],
    )


def _set_id(digests: Iterable[str]) -> str:
    """For files that are not huge, this equals their `files_id`."""
    return content_id(sorted(digests))


def _prebuilt(config: SearchConfig, session: RunSession[Any], found: list[Prebuilt]) -> Source:
    for database in found:
        if config.gpu_search and not database.is_padded:
            raise UsageError(f"--gpu-search: {database.path} is not padded; build it with hybrid index --gpu")
        if database.is_padded and not session.on_cluster:
            mmseqs.require_padding(f"the padded database {database.path}")
        if Path(f"{database.path}_aln.dbtype").exists():
            say(f"warning: {database.path} holds only representatives; for ColabFold's search, give --db its folder")
    databases = {database.digest(config.quiet): database for database in found}
    unindexed = [database for database in found if not (database.has_kmers or config.gpu_search)]
    batch = QUERIES_PER_READING["mmseqs2"] if unindexed else _QUERIES_PER_INDEXED_SEARCH
    needs = [path for database in databases.values() for path in database.files]
    return Source(
        stage=SearchPrebuilt(databases, config.gpu_search),
        options={"key": Lookup.key, "batch": batch, **_whole_nodes(config, session.machine, needs)},
        replicas=len(session.machine.nodes),
        shards=[Shard(digest) for digest in databases],
        identity={"search": ["prebuilt", _set_id(databases)]},
        notices=[f"{database.path} has no k-mer index, so each batch of queries builds one" for database in unindexed],
    )


def _colabfold(config: SearchConfig, session: RunSession[Any], databases: ColabFoldDatabases) -> Source:
    databases.require(environmental=config.environmental, templates=config.templates)
    connect = partial(_open_colabfold, databases, config.environmental, config.pair_strategy, config.gpu_search)
    connect(Context())  # It refuses databases that do not suit the GPU.
    if databases.uniref.is_padded and not session.on_cluster:
        mmseqs.require_padding(f"the padded folder {databases.folder}")
    resources = _whole_nodes(config, session.machine, databases.paths)
    search = ["colabfold", databases.identity]
    return Source(
        stage=AskAligner(connect, config.templates),
        options={"key": Request.kind, "batch": QUERIES_PER_READING["mmseqs2"], **resources},
        replicas=len(session.machine.nodes),
        identity={
            "search": [*search, config.environmental],
            "pairs": search,
            "templates": config.templates and databases.pdb and databases.pdb.identity,
        },
    )


def _open_colabfold(
    databases: ColabFoldDatabases, environmental: bool, strategy: PairStrategy, gpu: bool, context: Context
) -> ColabFoldSearch:
    return ColabFoldSearch(databases, context.threads, environmental, strategy, gpu)


def _server(config: SearchConfig, url: str) -> Source:
    say(f"note: --msa-server: your sequences leave this machine for {url}, unless their alignments are cached")
    return Source(
        stage=AskAligner(partial(_open_server, url, config.environmental, config.pair_strategy), config.templates),
        # The public server asks for one request at a time from one address. The client does its own retries.
        options={"key": Request.ticket, "batch": CHAINS_PER_TICKET, "cpus": 0, "local": True, "retries": 0},
        identity={
            "search": ["server", url, config.environmental],
            "pairs": ["server", url],
            "templates": config.templates,
        },
    )


def _open_server(url: str, environmental: bool, strategy: PairStrategy, context: Context) -> MsaServer:
    return MsaServer(url, environmental, strategy, lambda text: context.warn(text.removeprefix("warning: ")))


def _whole_nodes(config: SearchConfig, machine: Machine, paths: list[Path]) -> dict[str, Any]:
    """MMseqs2 holds a database in memory once for all of its threads, so it gets one replica on each node."""
    options: dict[str, Any] = {"memory": mmseqs.MEMORY, "needs": [*paths, "mmseqs"]}
    cores = min(machine.cpus, statistics.median_high([node.cpus for node in machine.nodes if node.cpus] or [1]))
    # A quarter of the cores is left to the stages that feed the GPUs.
    threads = cores if config.search_only or not machine.gpus else max(1, cores * 3 // 4)
    if not config.gpu_search:
        return options | {"cpus": threads, "replicas": partial(_nodes_with, threads)}
    if not machine.gpus:
        raise UsageError("--gpu-search: this run has no GPU; leave it out")
    if machine.gpus == 1 and not config.search_only:
        raise UsageError(
            "--gpu-search needs a GPU of its own, and this run has one for folding: "
            "run with --search-only first, and then fold without --gpu-search"
        )
    cards = machine.gpus if config.search_only and config.executor == "ray" else 1
    return options | {"gpus": 1, "replicas": cards, "cpus": max(1, threads // max(node.gpus for node in machine.nodes))}


def _nodes_with(cores: int, machine: Machine) -> int:
    return max(1, min(machine.cpus // cores, sum(node.cpus >= cores for node in machine.nodes)))
