"""Every download here is from a server that the test starts on loopback."""

import gzip
import io
import json
import os
import random
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hybrid.cli.main import main
from hybrid.files import lock_file
from hybrid.fold.alphafold.parameters import find_parameters
from hybrid.fold.search.colabfold import ColabFoldDatabases
from tests.fold.colabfold_folder import ENVIRONMENTAL, PDB, UNIREF, build_folder, mmseqs
from tests.fold.msa_server import tar_gz

NAMES = [f"params_model_{n}_{kind}.npz" for n in range(1, 6) for kind in ("ptm", "multimer_v3")]


def database(seed):
    return gzip.compress(b">a\n" + bytes(random.Random(seed).choices(b"ACDEFGHIKL", k=50_000)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, 0
        whole = server.body.get(self.path.removeprefix("/f/")) if isinstance(server.body, dict) else server.body
        tag = f'"{hash(whole)}"'
        if server.ranges and self.headers["If-Range"] == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.starts.append(start)
        self.send_response(404 if whole is None else 206 if start else 200)
        body = whole or b""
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
    def download(name="swissprot", *flags):
        url = f"http://127.0.0.1:{server.server_port}/f"
        code = main(["download", name, "--to", str(tmp_path / "to"), "--url", url, *flags])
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


def test_a_download_that_the_release_began_goes_on(download, server, tmp_path):
    (tmp_path / "to").mkdir()
    (tmp_path / "to/uniref90.fasta.gz.part").write_bytes(server.body[:100])
    url, tag = f"http://127.0.0.1:{server.server_port}/f", f'"{hash(server.body)}"'
    (tmp_path / "to/uniref90.fasta.gz.part.json").write_text(
        json.dumps({"format_version": 1, "url": url, "validator": tag})
    )
    assert download("uniref90")[::2] == (0, {"to/uniref90.fasta.gz"})
    assert server.starts == [99]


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


@pytest.fixture(scope="module")
def by_hand(tmp_path_factory):
    return build_folder(tmp_path_factory.mktemp("by_hand"))


@pytest.fixture
def mirror(server, by_hand):
    """ColabFold's four files. The largest has a member that must not be unpacked."""

    def files(pattern):
        return {path.name: path.read_bytes() for path in by_hand.glob(pattern)}

    server.body = {
        f"{PDB}.fasta.gz": (by_hand / f"{PDB}.fasta.gz").read_bytes(),
        f"{UNIREF}_newtaxonomy.tar.gz": tar_gz(files("*_mapping") | files("*_taxonomy")),
        f"{UNIREF}.tar.gz": tar_gz(files(f"{UNIREF}*.tsv")),
        f"{ENVIRONMENTAL}.tar.gz": tar_gz(files(f"{ENVIRONMENTAL}*.tsv") | {"../../unasked": database(0)}),
    }
    return server


def test_colabfolds_databases_resume_and_equal_those_set_up_by_hand(download, mirror, by_hand, tmp_path):
    mirror.cut = 10_000
    code, printed, _ = download("colabfold")
    assert (code, (tmp_path / "to/colabfold").exists()) == (1, False)
    assert printed.err.index("GB of disk") < printed.err.index("downloading")
    mirror.cut, mirror.starts = None, []
    for _ in range(2):
        code, printed, files = download("colabfold")
        assert (code, printed.out) == (0, f"{tmp_path}/to/colabfold\n")
    # The four sizes are asked for, and then the rest of the last file.
    assert mirror.starts == [0, 0, 0, 0, 9999]
    expected = {path.name for path in by_hand.glob("*") if path.suffix not in (".tsv", ".gz") and not path.is_dir()}
    assert files == {f"to/colabfold/{name}" for name in expected}
    ours, theirs = ColabFoldDatabases.find(tmp_path / "to/colabfold"), ColabFoldDatabases.find(by_hand)
    mmseqs(tmp_path, "createbintaxmapping", theirs.mapping, "mapping")
    assert ours.mapping.read_bytes() == (tmp_path / "mapping").read_bytes()
    for name in (f"{UNIREF}_db_seq", f"{ENVIRONMENTAL}_db_seq", PDB):
        for fasta, folder in (("ours", ours.folder), ("theirs", by_hand)):
            mmseqs(tmp_path, "convert2fasta", folder / name, fasta)
        assert (tmp_path / "ours").read_text() == (tmp_path / "theirs").read_text() != ""


def test_a_failed_conversion_is_tried_again_without_its_download(download, mirror, tmp_path, monkeypatch):
    script = f'#!/bin/sh\ncase "$*" in *envdb*) echo "Killed"; exit 1;; esac\nexec {shutil.which("mmseqs")} "$@"\n'
    (tmp_path / "mmseqs").write_text(script)
    (tmp_path / "mmseqs").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    code, printed, _ = download("colabfold")
    assert (code, "tsv2exprofiledb ended with code 1: Killed" in printed.err) == (1, True)
    (tmp_path / "mmseqs").unlink()
    code, printed, _ = download("colabfold")
    assert (code, "downloading" in printed.err) == (0, False)
    assert ColabFoldDatabases.find(tmp_path / "to/colabfold").environmental


def test_colabfolds_databases_are_refused_on_a_disk_that_is_too_small(download, mirror):
    mirror.claimed = 10**15
    code, printed, files = download("colabfold")
    assert (code, files) == (1, set())
    assert "4,000,000.0 GB to download, and need about 16,000,000.0 GB of disk" in printed.err
    assert "make room" in printed.err


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda old: old[:-8] + bytes(8), "CRC"), (lambda _: tar_gz({}), "no uniref30")]
)
def test_a_damaged_archive_of_colabfolds_is_deleted(download, mirror, change, cause):
    name = f"{UNIREF}_newtaxonomy.tar.gz"
    mirror.body[name] = change(mirror.body[name])
    code, printed, files = download("colabfold")
    assert (code, f"damaged or wrong file ({cause}" in printed.err) == (1, True)
    assert not [file for file in files if "newtaxonomy" in file]


def test_a_folder_of_the_users_is_left_alone_and_no_flag_is_ignored(download, server, tmp_path):
    (tmp_path / "to/colabfold").mkdir(parents=True)
    (tmp_path / "to/colabfold/mine").touch()
    for arguments, cause in ((["colabfold"], "move it"), (["swissprot", "--gpu"], "for colabfold alone")):
        code, printed, files = download(*arguments)
        assert (code, cause in printed.err, files) == (2, True, {"to/colabfold/mine"})
    assert not server.starts
