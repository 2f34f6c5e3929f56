"""An MSA server on loopback, written from ColabFold's protocol. It makes up each chain's homologs from the chain."""

import base64
import contextlib
import hashlib
import io
import json
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

from tests.fold.colabfold_folder import PDB_CHAINS, mmcif, mutant

UNIREF, ENVIRONMENTAL = "uniref.a3m", "bfd.mgnify30.metaeuk30.smag30.a3m"
MODES = {"msa": ("env", "all", "env-nofilter", "nofilter"), "pair": ("pairgreedy", "paircomplete")}


def homologs(chain, source, count):
    """Names and rows, each with a gap and an insertion."""
    rows = (mutant(chain, 0.3, random.Random(f"{chain} {source} {n}")) for n in range(count))
    return [(f"{source}_{len(chain)}_{n}", f"-{row[1:3]}gs{row[3:]}") for n, row in enumerate(rows)]


def paired(chains, mode):
    """Two species have every chain. A third lacks the last chain, so only greedy pairing of three or more keeps it."""
    blocks = [homologs(chain, "Paired", 3) for chain in chains]
    blocks[-1][2] = ("DUMMY", "-" * len(chains[-1]))
    return [block[: 3 if mode == "pairgreedy" and len(chains) > 2 else 2] for block in blocks]


def a3m(numbers, chains, blocks):
    """The last chain comes first, as it may when threads write the file."""
    texts = [
        f">{number}\n{chain}\n" + "".join(f">{name}\t99\t0.7\t1E-20\n{row}\n" for name, row in block) + "\0"
        for number, chain, block in zip(numbers, chains, blocks, strict=True)
    ]
    return "".join(reversed(texts)).encode()


def results(fasta, mode):
    numbers, chains = [line[1:] for line in fasta.split()[::2]], fasta.split()[1::2]
    if mode.startswith("pair"):
        return {"pair.a3m": a3m(numbers, chains, paired(chains, mode))}
    hits = (
        f"{number}\t{name}\t0.8\t50\t10\t0\t1\t50\t1\t50\t1E-20\t99\t50M\n"
        for number, chain in zip(numbers, chains, strict=True)
        for name in PDB_CHAINS.get(chain, ())
    )
    files = {UNIREF: a3m(numbers, chains, [homologs(chain, "UniRef100", 3) for chain in chains])}
    if mode.startswith("env"):
        files[ENVIRONMENTAL] = a3m(numbers, chains, [homologs(chain, "Env", 2) for chain in chains])
    return files | {"pdb70.m8": "".join(hits).encode()}


def tar_gz(files):
    """A value that is text is the target of a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, length = self.server, int(self.headers["Content-Length"] or 0)
        form = {name: values[0] for name, values in parse_qs(self.rfile.read(length).decode()).items()}
        path = self.path.removeprefix(f"{server.prefix}/")
        step = "submit" if form else "poll" if path.startswith("ticket/") else path.partition("/")[0]
        server.requests.append((step, path, form, self.headers))
        code, body = self.answer(step, path, form) if not server.faults.get(step) else server.faults[step].pop(0)
        if body == "cut":
            body, missing = self.answer(step, path, form)[1][:-20], 20
        else:
            body, missing = json.dumps(body).encode() if isinstance(body, dict) else body, 0
        self.send_response(code)
        self.send_header("Content-Length", len(body) + missing)
        if code // 100 == 3:
            self.send_header("Location", f"{server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def answer(self, step, path, form):
        server, last = self.server, path.rpartition("/")[2]
        if server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            return 401, b"Unauthorized"
        if step == "submit" and path in ("ticket/msa", "ticket/pair") and form["mode"] in MODES[last]:
            ticket = hashlib.sha224(repr(form).encode()).hexdigest()
            server.jobs[ticket] = form, iter(server.progress)
            return 200, {"id": ticket, "status": next(server.jobs[ticket][1], "COMPLETE")}
        if step == "poll":
            return 200, {"id": last, "status": next(server.jobs[last][1], "COMPLETE")}
        if step == "result":
            form = server.jobs[last][0]
            return 200, tar_gz(server.edit(results(form["q"], form["mode"])))
        if step == "template":
            structures = {f"{name[:4]}.cif": mmcif(name[:4]) for name in last.split(",")}
            return 200, tar_gz(server.edit({"pdb70_a3m.ffdata": b"", "pdb70_a3m.ffindex": b"", **structures}))
        return 404, b"404 page not found"

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve(prefix="", progress=()):
    """A ticket has the statuses `progress` before it is complete.

    The server has its `url` and a log of `requests`. Set `login` to b"NAME:PASSWORD", or `edit` to a function that
    changes an archive's files. `faults` maps a step (submit, poll, result, template) to the (code, body) of its next
    replies.
    """
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.prefix = f"http://127.0.0.1:{server.server_port}{prefix}", prefix
        server.progress, server.login, server.edit = progress, None, dict
        server.requests, server.faults, server.jobs = [], {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
