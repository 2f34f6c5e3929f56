"""Whole runs that stop at the alignments, from each source of them. Every server is one on loopback."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import hybrid.fold
from hybrid.cli.main import main
from hybrid.cluster.machine import local_machine
from hybrid.errors import UsageError
from hybrid.fold import store
from hybrid.fold.config import FoldConfig
from hybrid.fold.inputs.a3m import read_msa
from hybrid.fold.inputs.query import Query
from hybrid.fold.search import hmmer, partitions, prebuilt, sources
from hybrid.fold.search.plan import SearchPlan
from hybrid.pipelines import Pipeline, content_id, open_run
from tests.fold.colabfold_folder import PDB_CHAINS, A, B, C, build_folder, mmcif, protein
from tests.fold.msa_server import homologs, paired, serve

needs_mmseqs = pytest.mark.skipif(not shutil.which("mmseqs"), reason="needs the program mmseqs")
SPECIES = {A: (10, 11, 12), B: (10, 11), C: (10, 13)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_CACHE", str(tmp_path / "cache"))
    records = (
        f">sp|P{len(chain)}{taxon}|X_Y Some protein\tOX={taxon} é\n{chain[:taxon]}W{chain[taxon + 1 :]}\n"
        for chain, taxa in SPECIES.items()
        for taxon in taxa
    )
    Path("db.fasta").write_text("".join(records) + "".join(f">d{n}\n{protein(100 + n, 90)}\n" for n in range(200)))


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve() as server:
        yield server


def align(*queries, inputs="q.fasta", **settings):
    """Each query is a tuple of chains. Returns the alignments of those that have one."""
    Path("q.fasta").write_text("".join(f">q{n}\n{':'.join(chains)}\n" for n, chains in enumerate(queries)))
    defaults = {"search_only": True, "executor": "inline", "quiet": True, "out": "run"}
    result = hybrid.fold.predict(inputs, **defaults | settings)
    rows = zip(result.table, queries, strict=True)
    return [row.error or read_msa(result.folder / f"alignments/{row.id}.a3m", chains) for row, chains in rows]


def searches(out="run"):
    return json.loads(Path(out, "summary.json").read_text())["stages"]["search"]["items"]


def shape(msa):
    return [len(alignment.rows) for alignment in msa.unpaired], msa.pairs


def sent(server):
    """Each chain and each complex that the server has been asked about since the last time."""
    forms = [(form["mode"], form["q"].split()[1::2]) for _, _, form, _ in server.requests if form]
    server.requests.clear()
    return sorted(
        (mode, *some) for mode, chains in forms for some in ([chains] if "pair" in mode else zip(chains, strict=True))
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ([3, 2, 2], 2)),
        ({"pair_strategy": "complete"}, ([3, 2, 2], 1)),
        ({"pair_mode": "paired"}, ([0, 0, 0], 2)),
        ({"pair_mode": "unpaired"}, ([3, 2, 2], 0)),
    ],
)
def test_pairing_flags_choose_the_rows_of_searched_and_given_alignments_with_no_new_search(settings, expected):
    align((A, B, C), (A, A), db="db.fasta")
    shutil.copy("run/alignments/q0.a3m", "given.a3m")
    trimer, dimer = align((A, B, C), (A, A), db="db.fasta", **settings)
    assert (shape(trimer), shape(dimer), searches()) == (expected, ([3], 0), 0)
    assert shape(align((A, B, C), inputs="given.a3m", **settings)[0]) == expected


def test_a_copy_of_a_huge_database_is_the_same_one_and_an_edit_is_not(monkeypatch):
    monkeypatch.setattr(store, "LARGEST_HASHED_FILE", 1000)
    first = align((A,), db="db.fasta")
    os.utime(shutil.copy("db.fasta", "copy.fasta"), (0, 0))
    assert (align((A,), db=["copy.fasta", "db.fasta"], out="other"), searches("other")) == (first, 0)
    with Path("copy.fasta").open("r+b") as file:
        file.write(b">tr")
    os.utime("copy.fasta", (0, 0))
    assert align((A,), db="copy.fasta")[0].unpaired[0].headers != first[0].unpaired[0].headers


@pytest.mark.parametrize("place", ["run/store", "cache/alignments/{:.2}"])
def test_what_the_release_stored_under_a_huge_databases_date_is_found(monkeypatch, place):
    monkeypatch.setattr(store, "LARGEST_HASHED_FILE", 1000)
    align((B,), db="db.fasta")
    status = Path("db.fasta").stat()
    name = content_id([content_id([2, ["pyhmmer", content_id([f"{status.st_size} {status.st_mtime_ns}"])]]), (A,)])
    (old := Path(place.format(name), f"{name}.a3m.gz")).parent.mkdir(exist_ok=True)
    old.write_bytes(gzip.compress(f">query\n{A}\n>old\n{A}\n".encode()))
    assert (align((A,), db="db.fasta")[0].unpaired[0].headers, searches()) == (("old",), 0)
    # Predictions are named after the alignment, so a folder of the release has to keep its names.
    assert (f"{name}.a3m.gz" in Path("run/ledger.jsonl").read_text()) == (place == "run/store")


def test_an_interrupted_search_goes_on_with_the_shards_that_are_left(monkeypatch):
    expected = align((A, B), db="db.fasta", out="whole", alignment_cache="other")
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 2000)
    monkeypatch.setitem(sources.SHARD_BYTES, "pyhmmer", (1000, 3000))
    search, calls = hmmer.search, []

    def interrupted(queries, *arguments):
        calls.append(len(queries))
        if len(calls) == 6:
            raise KeyboardInterrupt
        return search(queries, *arguments)

    monkeypatch.setattr(hmmer, "search", interrupted)
    with pytest.raises(KeyboardInterrupt):
        align((A, B), db="db.fasta")
    assert align((A, B), db="db.fasta") == expected
    assert (calls, searches()) == ([2] * 9, 6)
    assert not list(Path("run").rglob("*.sqlite"))


def test_a_second_pass_finds_the_alignments_of_the_first_even_with_force():
    config = FoldConfig(db=(Path("db.fasta"),), search_only=True, executor="inline", force=True)
    align((A,), db="db.fasta")
    with open_run(config) as session:
        plan = SearchPlan(config, session)
    kept, query = plan.store(Path("run")), Query("a", "a", (A,))
    slot = kept.slot(query, None)
    assert plan.target(query, slot, kept, None).unsearched == [A]
    kept.share(slot)
    assert plan.target(query, slot, kept, None).unsearched == []


def test_a_server_is_sent_nothing_twice_and_the_user_is_told_even_with_quiet(server, capsys):
    ab, _, a = align((A, B), (A, C, C), (A,), msa_server=server.url)
    assert f"your sequences leave this machine for {server.url}" in capsys.readouterr().err
    assert sent(server) == sorted([("env", A), ("env", B), ("env", C), ("pairgreedy", A, B), ("pairgreedy", A, C)])
    assert list(a.unpaired[0].rows) == [row for _, row in homologs(A, "UniRef100", 3) + homologs(A, "Env", 2)]
    assert [list(zip(x.headers, x.rows, strict=True)) for x in ab.paired] == paired((A, B), "pairgreedy")
    assert align((A, A, B), (A, B), (B, C), msa_server=f"{server.url}/", out="other")[1] == ab
    assert sent(server) == [("pairgreedy", B, C)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "requests", "expected"),
    [
        ({"environmental": False}, [("all", A), ("all", B), ("pairgreedy", A, B)], ([3, 3], 2)),
        ({"pair_mode": "paired", "pair_strategy": "complete"}, [("paircomplete", A, B)], ([0, 0], 2)),
        ({"pair_mode": "unpaired"}, [("env", A), ("env", B)], ([5, 5], 0)),
    ],
)
def test_a_server_is_asked_only_for_what_the_flags_need(server, settings, requests, expected):
    assert shape(align((A, B), msa_server=server.url, **settings)[0]) == expected
    assert sent(server) == sorted(requests)


@pytest.mark.long
def test_a_server_that_is_down_is_asked_once_and_cached_queries_still_finish(server):
    (before,) = align((A,), msa_server=server.url)
    server.requests.clear()
    server.faults["submit"] = [(200, {"status": "MAINTENANCE"})]
    *failed, after = align((A, B), (B, C), (A,), msa_server=server.url, out="other")
    assert (after, len(server.requests)) == (before, 1)
    assert all("down for maintenance" in error for error in failed)


@pytest.mark.long
def test_a_screen_keeps_a_chains_own_a3m_and_gets_the_rest_from_the_server(server):
    Path("bait.a3m").write_text(f">bait\n{A}\n>mine\n-{A[1:]}\n")
    Path("prey.fasta").write_text(f">prey\n{B}\n")
    (msa,) = align((A, B), inputs=(), pairs=["bait.a3m", "prey.fasta"], msa_server=server.url)
    assert (msa.unpaired[0].headers, shape(msa)) == (("mine",), ([1, 5], 2))
    assert sent(server) == [("env", B), ("pairgreedy", A, B)]


@pytest.mark.long
def test_template_hits_reach_the_model_for_searched_and_given_chains_and_are_cached(server):
    def hits(out, *queries):
        config = FoldConfig(msa_server=server.url, templates=True, search_only=True, executor="inline", out=Path(out))
        with open_run(config) as session:
            plan, folder = SearchPlan(config, session), session.folder("fold")
            kept = plan.store(folder.path)
            slots = [kept.slot(query, None) for query in queries]
            targets = [plan.target(query, slot, kept, None) for query, slot in zip(queries, slots, strict=True)]
            pipeline = plan.add_stages(Pipeline("fold", settings={}), is_last=False)
            run = pipeline.map(lambda aligned: aligned.template_hits).run(targets, config, out=folder, quiet=True)
        for slot in slots:
            kept.share(slot)
        return run.results

    align((B,), msa_server=server.url)
    sent(server)
    Path("a.a3m").write_text(f">a\n{A}\n")
    queries = Query("a", "a", (A,), a3m=Path("a.a3m")), Query("bc", "bc", (B, C))
    a, bc = first = hits("first", *queries)
    assert [f"{hit.entry}_{hit.chain}" for hit in a[A] + bc[B]] == PDB_CHAINS[A][:20] + PDB_CHAINS[B]
    assert (gzip.decompress(bc[B][0].mmcif), bc[C]) == (mmcif("2b01"), ())
    assert sent(server) == sorted([("env", A), ("env", B), ("env", C), ("pairgreedy", B, C)])
    assert (hits("second", *queries), sent(server)) == (first, [])


def test_a_password_in_a_servers_address_is_refused_and_written_nowhere(capsys):
    assert main(["run", "fold", "db.fasta", "--msa-server", "http://me:hunter2@127.0.0.1:9", "--search-only"]) == 2
    assert "hunter2" not in "".join(capsys.readouterr())
    assert [path.name for path in Path().iterdir()] == ["db.fasta"]


@pytest.mark.long
@needs_mmseqs
def test_colabfolds_folder_gives_each_chain_its_family_and_a_copy_needs_no_search():
    build_folder(Path("colabfold"))
    (msa,) = align((A, B), db="colabfold", environmental=False)
    assert [{header[:2] for header in chain.headers} for chain in msa.unpaired] == [{"U0"}, {"U1"}]
    assert (msa.pairs, searches()) == (6, 3)
    assert align((A, B), db=shutil.copytree("colabfold", "copy"), environmental=False, out="other") == [msa]
    assert searches("other") == 0


@pytest.mark.long
@needs_mmseqs
def test_an_index_gives_what_mmseqs_finds_in_the_fasta_file_and_its_headers_pair(capsys):
    assert main(["index", "db.fasta", "--to", "my $(db) 'x'", "--threads", "1"]) == 0
    printed = capsys.readouterr()
    assert (printed.out, "GB of disk" in printed.err) == (f"{Path.cwd()}/my $(db) 'x'\n", True)
    (msa,) = align((A, B), db=printed.out.strip())
    assert ([msa], shape(msa)) == (align((A, B), db="db.fasta", search="mmseqs2"), ([3, 2], 2))
    assert msa.unpaired[0].headers[0].endswith(" é")
    for index in Path(printed.out.strip()).glob("db.idx*"):
        index.unlink()
    assert (align((A, B), db=f"{printed.out.strip()}/db"), searches()) == ([msa], 0)


@pytest.mark.long
@needs_mmseqs
def test_mmseqs_own_database_is_searched_without_an_index():
    Path("own").mkdir()
    subprocess.run(["mmseqs", "createdb", "db.fasta", "own/name.v2", "--compressed", "1", "-v", "1"], check=True)
    assert shape(align((A, B), db="own/name.v2")[0]) == ([3, 2], 2)


@needs_mmseqs
def test_an_index_appears_only_when_whole_and_replaces_nothing(monkeypatch):
    def build(**options):
        return prebuilt.build(Path("db.fasta"), None, 1, kmers=False, quiet=True, **options)

    def killed(folder, command):
        (folder / "db.dbtype").write_bytes(bytes(4))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prebuilt, "run_mmseqs", killed)
        patch.setattr(shutil, "rmtree", lambda *arguments, **options: None)
        build()
    assert not Path("db.mmseqs").exists()
    built = (build() / "db").stat()
    assert (build() / "db").stat() == built
    assert sorted(path.name for path in Path().iterdir()) == ["db.fasta", "db.mmseqs"]
    Path("db.fasta").write_text(f">a\n{A}\n")
    with pytest.raises(UsageError, match="delete it, or give --to"):
        build()


@needs_mmseqs
def test_an_index_that_would_not_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5e8))
    with pytest.raises(UsageError, match=r"needs about 0\.9 GB of disk, and 0\.5 GB are free.*--no-kmers"):
        prebuilt.build(Path("db.fasta"), None, 1)


def stand_in(name, kind=0):
    """The files by which an MMseqs2 database is known, for the checks that come before any search."""
    for ending in ("", ".index", "_h", "_h.index", "_h.dbtype"):
        Path(name + ending).write_text(name)
    Path(f"{name}.dbtype").write_bytes(kind.to_bytes(4, "little"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"db": "db.fasta", "templates": True}, "--templates needs ColabFold's databases.*--template-path"),
        ({"db": "plain", "environmental": False}, "--no-environmental needs ColabFold's"),
        ({"db": "db.fasta", "msa_server": "http://127.0.0.1:9"}, "either it or --db"),
        ({"msa_server": "http://127.0.0.1:9", "search": "pyhmmer"}, "leave it out"),
        ({"msa_server": "http://127.0.0.1:9", "search": "mmseqs2"}, "leave it out"),
        ({"db": "db.fasta", "pair_mode": "unpaired", "pair_strategy": "complete"}, "pairs nothing"),
        ({"db": "db.fasta", "gpu_search": True}, "needs a padded MMseqs2 database"),
        ({"db": "plain", "search": "pyhmmer"}, "leave it out"),
        ({"db": ["plain", "db.fasta"]}, "make it one with hybrid index"),
        ({"db": "genes"}, "holds DNA or RNA, not proteins"),
        ({"db": "cut"}, "is not whole: cannot read cut_h.index"),
        ({"db": "."}, "holds several MMseqs2 databases"),
        ({"db": "empty"}, "holds no MMseqs2 database"),
    ],
)
def test_a_flag_or_database_that_cannot_be_used_is_refused_before_the_run(settings, cause):
    for name, kind in (("plain", 0), ("genes", 1), ("cut", 0)):
        stand_in(name, kind)
    Path("cut_h.index").unlink()
    Path("empty").mkdir()
    with pytest.raises(UsageError, match=cause):
        align((A,), **settings)
    assert not Path("run").exists()


def test_a_search_on_a_gpu_gets_a_card_that_the_model_does_not():
    def options(gpus, name="padded", **settings):
        config = sources.SearchConfig(db=(Path(name),), gpu_search=True, **settings)
        found = sources.find_source(config, SimpleNamespace(on_cluster=True, machine=local_machine(16, gpus))).options
        return found["gpus"], found["replicas"]

    stand_in("padded", 8 << 16)
    stand_in("plain")
    assert (options(4), options(4, search_only=True), options(1, search_only=True)) == ((1, 1), (1, 4), (1, 1))
    for gpus, name, cause in (
        (1, "padded", "--search-only first"),
        (0, "padded", "no GPU"),
        (2, "plain", "not padded"),
    ):
        with pytest.raises(UsageError, match=cause):
            options(gpus, name)
