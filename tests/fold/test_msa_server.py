"""Every request here goes to a server that the test starts on loopback."""

import gzip
import socket
import time
from types import SimpleNamespace

import pytest

from hybrid.errors import HybridError, UsageError
from hybrid.fold.search import server as client
from hybrid.fold.search.server import MsaServer, ServerUnavailableError
from tests.fold.colabfold_folder import ORPHAN, A, B, C, mmcif, protein
from tests.fold.msa_server import ENVIRONMENTAL, UNIREF, homologs, paired, serve, tar_gz


@pytest.fixture
def waits(monkeypatch):
    """The client's pauses, which are noted and not made."""
    waits = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waits.append, monotonic=time.monotonic))
    return waits


@pytest.fixture
def server(monkeypatch, tmp_path, waits):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve("/api") as server:
        yield server


def records(alignment):
    return [(header.split()[0], row) for header, row in zip(alignment.headers, alignment.rows, strict=True)]


def steps(server):
    return [step for step, *_ in server.requests]


@pytest.mark.parametrize("environmental", [True, False])
def test_each_chain_gets_its_own_homologs_from_uniref_and_then_the_environment(server, environmental):
    chains = [protein(seed, 20 + seed) for seed in range(client.CHAINS_PER_TICKET + 2)]
    server.progress = ["PENDING", "UNKNOWN", "RUNNING"]
    found = MsaServer(f"{server.url}/", environmental).unpaired(chains, templates=False)
    for chain, each in zip(chains, found, strict=True):
        assert (each.alignment.query, each.template_hits) == (chain, ())
        assert records(each.alignment) == homologs(chain, "UniRef100", 3) + homologs(chain, "Env", 2 * environmental)
    assert steps(server) == ["submit", "poll", "poll", "poll", "result"] * 2
    assert all(headers["User-Agent"].startswith("hybrid/") for *_, headers in server.requests)


@pytest.mark.parametrize(("strategy", "rows"), [("greedy", [3, 2]), ("complete", [2, 2])])
def test_each_complex_is_paired_by_a_ticket_of_its_own(server, strategy, rows):
    complexes = [(A, B, C), (B, A)]
    found = MsaServer(server.url, pair_strategy=strategy).paired(complexes)
    assert [len(alignments[0].rows) for alignments in found] == rows
    for chains, alignments in zip(complexes, found, strict=True):
        assert [list(zip(a.headers, a.rows, strict=True)) for a in alignments] == paired(chains, f"pair{strategy}")


def test_the_best_twenty_templates_come_with_their_entries_and_a_missing_one_is_named(server):
    said, server.edit = [], lambda files: {name: data for name, data in files.items() if name != "2b02.cif"}
    a, orphan, b = MsaServer(server.url, say=said.append).unpaired([A, ORPHAN, B], templates=True)
    assert [(hit.entry, hit.chain) for hit in a.template_hits] == [(f"1a{n:02}", "A") for n in range(20)]
    assert [(hit.entry, hit.chain) for hit in b.template_hits] == [("2b01", "A"), ("2b01", "BB")]
    assert all(gzip.decompress(hit.mmcif) == mmcif(hit.entry) for hit in a.template_hits + b.template_hits)
    assert (orphan.template_hits, steps(server).count("template")) == ((), 2)
    assert said == [f"warning: {server.url} sent no structure for the templates 2b02"]


def test_a_limited_client_waits_longer_each_time_and_says_so(server, waits):
    said = []
    server.faults["submit"] = [(200, {"status": "RATELIMIT"}), (429, b"slow down"), (200, {"status": "UNKNOWN"})] * 3
    assert MsaServer(server.url, say=said.append).unpaired([A], False)[0].alignment.rows
    assert waits == [5, 10, 20, 40, 80, 160, 300, 300, 300]
    assert said[0] == f"{server.url} is limiting requests; trying again in 5.0 s"


def test_a_ticket_that_never_finishes_is_given_up(server, waits, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 30)
    server.progress = ["PENDING"] * 100
    with pytest.raises(ServerUnavailableError, match="still says PENDING after 35 s"):
        MsaServer(server.url).unpaired([A], False)
    assert waits == [1, 2, 4, 8, 10, 10]


@pytest.mark.parametrize("step", ["submit", "poll", "result", "template"])
def test_a_passing_fault_or_a_cut_off_reply_is_tried_again(server, waits, step):
    server.progress = ["RUNNING"] * 3
    expected = MsaServer(server.url).unpaired([B], True)
    server.faults[step] = [(502, b"Bad Gateway"), (200, "cut")]
    assert MsaServer(server.url).unpaired([B], True) == expected
    assert [seconds for seconds in waits if seconds >= 5] == [5, 10]


@pytest.mark.parametrize(
    ("step", "replies", "error", "cause"),
    [
        ("submit", [(200, {"status": "MAINTENANCE"})], ServerUnavailableError, "down for maintenance"),
        ("poll", [(503, {"status": "MAINTENANCE"})], ServerUnavailableError, "down for maintenance"),
        ("submit", [(200, b"<html>Sign in</html>")], ServerUnavailableError, "<html>Sign in</html>.*not a ticket"),
        ("poll", [(200, b"[]")], ServerUnavailableError, "not a ticket"),
        ("submit", [(404, b"not found")], ServerUnavailableError, "HTTP 404 .not found.*/api"),
        ("submit", [(307, b"")], ServerUnavailableError, "redirects to .*/elsewhere"),
        ("poll", [(302, b"")], ServerUnavailableError, "redirects to .*/elsewhere"),
        ("poll", [(500, b"disk full")] * 6, ServerUnavailableError, "HTTP 500 .disk full"),
        ("result", [(200, tar_gz({UNIREF: b">101"})[:-8])] * 6, ServerUnavailableError, "cut off or damaged"),
        ("poll", [(200, {"status": "ERROR"})], HybridError, "could not search for this query: it says ERROR"),
        ("submit", [(400, b"invalid query")], HybridError, "HTTP 400 .invalid query"),
        ("submit", [(200, {"status": "PENDING", "id": "../queue"})], HybridError, "ticket has no id"),
        ("submit", [(200, b" " * 70_000)], HybridError, "over the limit"),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_a_fault_is_named_and_nothing_more_is_sent(server, step, replies, error, cause):
    server.progress, server.faults[step] = ["PENDING"], list(replies)
    with pytest.raises(HybridError, match=f"^the MSA server {server.url} .*{cause}") as raised:
        MsaServer(server.url).unpaired([A], False)
    assert type(raised.value) is error
    assert steps(server)[steps(server).index(step) :] == [step] * len(replies)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        (UNIREF, A, A[::-1], "starts with another sequence"),
        (ENVIRONMENTAL, ">102", ">103", "no alignment for the sequence >102"),
        (UNIREF, "gs", "GS", "is not aligned"),
        ("pdb70.m8", "1a00_A", "../x_A", "not named like a chain of the PDB"),
        ("pair.a3m", A, A[::-1], "starts with another sequence"),
        ("pair.a3m", f"{A}\n", f"{A}\n>extra\n{A}\n", "different numbers of paired rows"),
    ],
)
def test_a_result_that_is_not_for_what_was_sent_is_refused(server, name, old, new, cause):
    server.edit = lambda files: files | {name: files[name].replace(old.encode(), new.encode())}
    with pytest.raises(HybridError, match=f"sent a wrong result: .*{cause}"):
        MsaServer(server.url).paired([(A, B)]) if name == "pair.a3m" else MsaServer(server.url).unpaired([A, B], True)


def test_an_archive_writes_no_file_and_its_links_are_not_followed(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.edit = lambda files: files | {"here": b"x", str(tmp_path / "absolute"): b"x"}
    assert MsaServer(server.url).unpaired([A], False)[0].alignment.rows
    assert not list(tmp_path.iterdir())
    server.edit = lambda files: files | {UNIREF: ENVIRONMENTAL}
    with pytest.raises(HybridError, match=r"there is no uniref\.a3m"):
        MsaServer(server.url).unpaired([A], False)


@pytest.mark.parametrize("limit", ["MOST_ARCHIVE_BYTES", "MOST_UNPACKED_BYTES"])
def test_an_archive_over_a_limit_is_refused(server, monkeypatch, limit):
    monkeypatch.setattr(client, limit, 200)
    with pytest.raises(HybridError, match="over the limit of 200 bytes"):
        MsaServer(server.url).unpaired([A], False)


def test_the_password_for_this_host_and_no_other_is_taken_from_netrc(server, tmp_path):
    (tmp_path / "netrc").write_text("not a netrc file")
    assert MsaServer(server.url).unpaired([A], False)[0].alignment.rows
    server.login = b"ada:secret"
    (tmp_path / "netrc").write_text("machine other login ada password secret\ndefault login ada password secret\n")
    with pytest.raises(ServerUnavailableError, match=r"machine 127\.0\.0\.1 login NAME password PASSWORD"):
        MsaServer(server.url).unpaired([A], False)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ada password secret\n")
    assert MsaServer(server.url).unpaired([A], False)[0].alignment.rows


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_server_that_never_answered_fails_at_once(server, waits, monkeypatch, listens, cause):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        with pytest.raises(ServerUnavailableError, match=f"{cause}; check the address"):
            MsaServer(f"http://127.0.0.1:{silent.getsockname()[1]}").unpaired([A], False)
    assert not waits


@pytest.mark.parametrize(
    "url", ["", "127.0.0.1:80", "file:///x", "http://", "http://127.0.0.1:99999", "http://ada:secret@127.0.0.1"]
)
def test_a_bad_address_is_refused_without_showing_a_password(url):
    with pytest.raises(UsageError, match="--msa-server") as raised:
        MsaServer(url)
    assert "secret" not in str(raised.value)
