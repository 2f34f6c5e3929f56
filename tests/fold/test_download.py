"""Every download here is from a server that the test starts on loopback."""

import gzip
import io
import random
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hybrid.cli.main import main
from hybrid.files import lock_file
from hybrid.fold.alphafold.parameters import find_parameters

NAMES = [f"params_model_{n}_{kind}.npz" for n in range(1, 6) for kind in ("ptm", "multimer_v3")]


def database(seed):
    return gzip.compress(b">a\n" + bytes(random.Random(seed).choices(b"ACDEFGHIKL", k=50_000)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, 0
        tag = f'"{hash(server.body)}"'
        if server.ranges and self.headers["If-Range"] == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.starts.append(start)
        self.send_response(404 if server.body is None else 206 if start else 200)
        body = server.body or b""
        self.send_header("ETag", tag)
        self.send_header("Content-Length", server.claimed or len(body) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        self.wfile.write(body[start : server.cut])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.cut, server.claimed, server.ranges, server.starts = database(0), None, None, True, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(server, tmp_path, capsys):
    def download(name="swissprot"):
        code = main(
            ["download", name, "--to", str(tmp_path / "to"), "--url", f"http://127.0.0.1:{server.server_port}/f"]
        )
        files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if not path.is_dir()}
        return code, capsys.readouterr(), files

    return download


def test_a_database_arrives_once_with_its_licence(download, server, tmp_path):
    for _ in range(2):
        code, printed, files = download()
        assert (code, files) == (0, {"to/uniprot_sprot.fasta.gz"})
        assert printed.out == f"{tmp_path}/to/uniprot_sprot.fasta.gz\n"
        assert "CC BY 4.0" in printed.err
    assert (tmp_path / "to/uniprot_sprot.fasta.gz").read_bytes() == server.body
    assert server.starts == [0]


@pytest.mark.parametrize(("change", "start"), [({}, 9999), ({"ranges": False}, 0), ({"body": database(1)}, 0)])
def test_a_broken_download_resumes_unless_the_server_cannot_or_the_file_changed(
    download, server, tmp_path, change, start
):
    server.cut = 10_000
    code, printed, files = download("uniref90")
    assert (code, "to/uniref90.fasta.gz" in files) == (1, False)
    assert "run the same command again" in printed.err
    vars(server).update(change, cut=None)
    assert download("uniref90")[::2] == (0, {"to/uniref90.fasta.gz"})
    assert (tmp_path / "to/uniref90.fasta.gz").read_bytes() == server.body
    assert server.starts == [0, start]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("swissprot", {"body": b"<html>Sign in</html>"}, "damaged or wrong"),
        ("swissprot", {"body": database(0)[:-8] + bytes(8)}, "damaged or wrong"),
        ("alphafold2", {"body": b"<html>Sign in</html>"}, "damaged or wrong"),
        ("swissprot", {"body": b""}, "it is empty"),
        ("swissprot", {"body": None}, "404"),
        ("swissprot", {"claimed": 10**18}, "make room"),
    ],
    ids=["page", "checksum", "archive", "empty", "missing", "huge"],
)
def test_a_bad_download_leaves_nothing_that_passes_for_good(download, server, name, change, cause):
    vars(server).update(change)
    code, printed, files = download(name)
    assert (code, printed.out) == (1, "")
    assert cause in printed.err
    assert not files


def test_two_downloads_do_not_write_one_file(download, tmp_path):
    (tmp_path / "to").mkdir()
    with lock_file(tmp_path / "to/uniprot_sprot.fasta.gz.part.lock"):
        code, printed, _ = download()
    assert (code, "another download" in printed.err) == (2, True)


def archive(names, links=()):
    arrays, packed = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(arrays, "w") as file:
        for scope in ("pair_activiations", "position_activations", "predicted_aligned_error_head/logits"):
            file.writestr(f"alphafold/{scope}//bias.npy", b"0")
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name in (*links, *names):
            member = tarfile.TarInfo(name)
            if name in links:
                member.type, member.linkname = tarfile.SYMTYPE, "../outside"
            else:
                member.size = len(arrays.getvalue())
            tar.addfile(member, io.BytesIO(arrays.getvalue()))
    return packed.getvalue()


def test_only_the_parameters_and_their_licence_are_unpacked(download, server, tmp_path):
    server.body = archive([f"../{NAMES[0]}", *NAMES[1:], "LICENSE", "params_model_1.npz", "../../outside"], ["link"])
    code, _, files = download("alphafold2")
    assert (code, files) == (0, {f"to/alphafold2/{name}" for name in (*NAMES, "LICENSE")})
    assert find_parameters(tmp_path / "to/alphafold2", 5, multimer=True).is_file()


def test_a_link_does_not_count_as_a_parameter_file(download, server):
    server.body = archive(NAMES[1:], links=NAMES[:1])
    code, printed, files = download("alphafold2")
    assert (code, files) == (1, set())
    assert f"no {NAMES[0]}" in printed.err
