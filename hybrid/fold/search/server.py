"""A client of ColabFold's MSA server (Mirdita et al. 2022): submit a ticket, poll it, and download its results."""

import base64
import gzip
import http.client
import json
import netrc
import os
import re
import tarfile
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.metadata import version
from io import BytesIO
from typing import Any

from hybrid import console
from hybrid.errors import HybridError, UsageError
from hybrid.fold.msa import Alignment, PairStrategy, TemplateHit
from hybrid.fold.search.aligner import Homologs
from hybrid.fold.search.colabfold_output import best_pdb_chains, read_alignment

CHAINS_PER_TICKET = 16
MOST_STATUS_BYTES = 1 << 16
MOST_ARCHIVE_BYTES = 1 << 30
MOST_UNPACKED_BYTES = 4 << 30
TIMEOUT_SECONDS = 60
DOWNLOAD_SECONDS = 3600
# The public server's queue can be hours long.
PATIENCE_SECONDS = 12 * 3600
RETRIES = 5

_FIRST_NUMBER = 101
_UNIREF, _ENVIRONMENTAL, _HITS, _PAIRED = "uniref.a3m", "bfd.mgnify30.metaeuk30.smag30.a3m", "pdb70.m8", "pair.a3m"
_BLOCK = 1 << 20


class ServerUnavailableError(HybridError):
    """The server cannot be used now, whatever the query."""


class _TransientError(Exception):
    """The same request may succeed later."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Sequences and passwords go only to the address that the user gave."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class MsaServer:
    """An `Aligner`. It waits for each reply before it sends the next request, as the public server asks.

    Args:
        url: The server's address, with any prefix such as /api. A password for its host is read from ~/.netrc.
        environmental: Search the environmental database as well as UniRef.
        say: Told why the client is waiting, and of templates that the server did not send.
    """

    def __init__(
        self,
        url: str,
        environmental: bool = True,
        pair_strategy: PairStrategy = "greedy",
        say: Callable[[str], None] = console.say,
    ) -> None:
        self.url = server_address(url)
        self._environmental, self._pair_strategy, self._say = environmental, pair_strategy, say
        self._has_answered = False

    def unpaired(self, chains: Sequence[str], templates: bool) -> list[Homologs]:
        databases = [_UNIREF, _ENVIRONMENTAL] if self._environmental else [_UNIREF]
        mode, names = "env" if self._environmental else "all", [*databases, _HITS] if templates else databases
        found: list[Homologs] = []
        structures: dict[str, bytes] = {}
        for start in range(0, len(chains), CHAINS_PER_TICKET):
            group = chains[start : start + CHAINS_PER_TICKET]
            files = self._job("msa", mode, group, names)
            try:
                blocks = zip(*(_blocks(files[name], len(group)) for name in databases), strict=True)
                alignments = list(map(read_alignment, group, blocks))
                hits = _hits(files.get(_HITS, ""), len(group))
            except ValueError as error:
                raise self._wrong(error) from error
            found += map(Homologs, alignments, [self._templates(own, structures) for own in hits])
        return found

    def paired(self, complexes: Sequence[tuple[str, ...]]) -> list[tuple[Alignment, ...]]:
        return [self._pair(chains) for chains in complexes]

    def _pair(self, chains: tuple[str, ...]) -> tuple[Alignment, ...]:
        text = self._job("pair", f"pair{self._pair_strategy}", chains, [_PAIRED])[_PAIRED]
        try:
            blocks = zip(chains, _blocks(text, len(chains)), strict=True)
            alignments = tuple(read_alignment(chain, [block], names_only=True) for chain, block in blocks)
        except ValueError as error:
            raise self._wrong(error) from error
        if len({len(alignment.rows) for alignment in alignments}) > 1:
            raise self._wrong("the chains have different numbers of paired rows")
        return alignments

    def _templates(self, hits: list[tuple[str, str]], structures: dict[str, bytes]) -> tuple[TemplateHit, ...]:
        """`structures` holds the entries that earlier chains needed, and gains this one's."""
        if new := [(entry, chain) for entry, chain in hits if entry not in structures]:
            entries = {f"{entry}.cif": entry for entry, _ in new}
            path = "template/" + ",".join(f"{entry}_{chain}" for entry, chain in new)
            packed = self._download(path, entries, lambda data: gzip.compress(data, compresslevel=3, mtime=0))
            structures.update({entries[name]: data for name, data in packed.items()})
            if missing := [entry for entry in entries.values() if entry not in structures]:
                self._say(f"warning: {self.url} sent no structure for the templates {console.listed(missing)}")
        return tuple(TemplateHit(entry, chain, structures[entry]) for entry, chain in hits if entry in structures)

    def _job(self, kind: str, mode: str, chains: Sequence[str], names: list[str]) -> dict[str, str]:
        fasta = "".join(f">{number}\n{chain}\n" for number, chain in enumerate(chains, _FIRST_NUMBER))
        form = urllib.parse.urlencode({"q": fasta, "mode": mode}).encode()
        reply = self._await(f"ticket/{kind}", form, ("RATELIMIT", "UNKNOWN"))
        ticket = reply.get("id")
        if not isinstance(ticket, str) or not re.fullmatch(r"[\w=-]{1,200}", ticket, re.ASCII):
            raise self._wrong("its ticket has no id")
        if reply["status"] != "COMPLETE":
            self._await(f"ticket/{ticket}", None, ("RATELIMIT", "UNKNOWN", "PENDING", "RUNNING"))
        files = self._download(f"result/download/{ticket}", names, bytes)
        if missing := [name for name in names if name not in files]:
            raise self._wrong(f"there is no {missing[0]} in it")
        return {name: data.decode(errors="replace") for name, data in files.items()}

    def _await(self, path: str, form: bytes | None, waiting: Collection[str]) -> dict[str, Any]:
        """Repeats a request for as long as its status is one of `waiting`."""
        polls, backoffs, waited = _doubling(1, 10), _doubling(5, 300), 0.0
        while (reply := self._status(path, form))["status"] in waiting:
            if waited >= PATIENCE_SECONDS:
                raise self._unavailable(f"still says {reply['status']} after {console.duration(waited)}; try later")
            is_refused = bool(form) or reply["status"] == "RATELIMIT"
            seconds = next(backoffs if is_refused else polls)
            if is_refused:
                self._say(f"{self.url} is limiting requests; trying again in {console.duration(seconds)}")
            time.sleep(seconds)
            waited += seconds
        if reply["status"] == "MAINTENANCE":
            raise self._unavailable("is down for maintenance; run the same command again later")
        if reply["status"] not in ("PENDING", "RUNNING", "COMPLETE"):
            said = console.shortened(" ".join(str(reply[key]) for key in ("status", "reason") if key in reply), 200)
            raise HybridError(f"the MSA server {self.url} could not search for this query: it says {said}")
        return reply

    def _status(self, path: str, form: bytes | None) -> dict[str, Any]:
        for attempt in range(RETRIES + 1):
            try:
                body = self._request(path, form, MOST_STATUS_BYTES)
                break
            except _TransientError as error:
                self._before_retry(attempt, error)
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict) or not isinstance(reply.get("status"), str):
            raise self._unavailable(f'answered "{_excerpt(body)}", which is not a ticket; is the address right?')
        return reply

    def _download(self, path: str, names: Collection[str], keep: Callable[[bytes], bytes]) -> dict[str, bytes]:
        attempt = 0
        while True:
            try:
                return {
                    name: keep(data) for name, data in _unpack(self._request(path, None, MOST_ARCHIVE_BYTES), names)
                }
            except _TransientError as error:
                self._before_retry(attempt, error)
            except ValueError as error:
                raise self._wrong(error) from error
            attempt += 1

    def _before_retry(self, attempt: int, error: _TransientError) -> None:
        # Until the server has answered once, a wrong address is likelier than a passing fault.
        if attempt == RETRIES or not self._has_answered:
            raise self._unavailable(f"failed: {error}; check the address, or try later") from error
        seconds = 5 * 2**attempt
        self._say(f"{self.url} failed: {error}; trying again in {console.duration(seconds)}")
        time.sleep(seconds)

    def _request(self, path: str, form: bytes | None, most: int) -> bytes:
        headers = {"User-Agent": f"hybrid/{version('hybrid')}", **_authorization(self.url)}
        request = urllib.request.Request(f"{self.url}/{path}", form, headers)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS) as response:
                self._has_answered = True
                return self._read(response, most)
        except urllib.error.HTTPError as error:
            with error:
                return self._refusal(path, error)
        except (OSError, http.client.HTTPException) as error:
            raise _TransientError(getattr(error, "reason", error)) from error

    def _read(self, response: http.client.HTTPResponse, most: int) -> bytes:
        body, deadline = BytesIO(), time.monotonic() + DOWNLOAD_SECONDS
        while block := response.read1(_BLOCK):
            if body.tell() + body.write(block) > most:
                raise self._wrong(f"it is over the limit of {most:,} bytes")
            if time.monotonic() > deadline:
                raise _TransientError(f"its reply took over {console.duration(DOWNLOAD_SECONDS)}")
        if response.length:
            raise _TransientError("its reply was cut off")
        return body.getvalue()

    def _refusal(self, path: str, error: urllib.error.HTTPError) -> bytes:
        """A ticket's status, if that is what the error amounts to."""
        try:
            body = error.read(MOST_STATUS_BYTES)
        except (OSError, http.client.HTTPException):
            body = b""
        said = f"HTTP {error.code} ({_excerpt(body) or error.reason})"
        self._has_answered = True
        if path.startswith("ticket/") and error.code == 429:
            return b'{"status": "RATELIMIT"}'
        if path.startswith("ticket/") and re.search(rb'"status": *"(ERROR|MAINTENANCE|RATELIMIT)"', body):
            return body
        if error.code in (408, 429) or error.code >= 500:
            raise _TransientError(said) from error
        if error.code == 401:
            entry = f"machine {urllib.parse.urlsplit(self.url).hostname} login NAME password PASSWORD"
            raise self._unavailable(f'wants a password, or another one: put "{entry}" in ~/.netrc, with mode 600')
        if error.code < 400:
            place = console.shortened(error.headers.get("Location", ""), 200)
            raise self._unavailable(f"redirects to {place}; if you trust that server, give its address")
        if error.code in (403, 404, 405) and path in ("ticket/msa", "ticket/pair"):
            raise self._unavailable(f"answered {said} to /{path}; the address of a self-hosted server may end in /api")
        raise HybridError(f"the MSA server {self.url} answered {said} to /{console.shortened(path, 60)}")

    def _unavailable(self, cause: str) -> ServerUnavailableError:
        return ServerUnavailableError(f"the MSA server {self.url} {cause}")

    def _wrong(self, cause: object) -> HybridError:
        return HybridError(f"the MSA server {self.url} sent a wrong result: {cause}")


def server_address(url: str) -> str:
    """The address without a final slash, or a UsageError."""
    if "@" in url:
        raise UsageError(
            "--msa-server: a password in the address would be kept in the run's records; "
            'put "machine HOST login NAME password PASSWORD" in ~/.netrc instead'
        )
    match = re.fullmatch(
        r"https?://(?:[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[\da-fA-F:]+\])(?::(\d+))?(/[\w./~%-]*)?", url
    )
    if not match or not url.isascii() or float(match[1] or 0) > 65535:
        raise UsageError(f"--msa-server {url}: give an address such as https://HOST or http://HOST:PORT/api")
    return url.rstrip("/")


def _authorization(url: str) -> dict[str, str]:
    try:
        entry = netrc.netrc(os.environ.get("NETRC")).hosts.get(urllib.parse.urlsplit(url).hostname or "")
    except (OSError, UnicodeError, netrc.NetrcParseError):
        # The file may be there for other programs, and most servers want no password. One that does says so.
        return {}
    return {"Authorization": "Basic " + base64.b64encode(f"{entry[0]}:{entry[2]}".encode()).decode()} if entry else {}


def _doubling(seconds: float, most: float) -> Iterator[float]:
    while True:
        yield seconds
        seconds = min(2 * seconds, most)


def _excerpt(body: bytes) -> str:
    return console.shortened(" ".join(body[:1000].decode(errors="replace").split()), 100)


def _unpack(archive: bytes, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The regular files of a tar.gz that have these names. None is written under a name that the server chose."""
    try:
        with gzip.GzipFile(fileobj=BytesIO(archive)) as source, tempfile.TemporaryFile() as unpacked:
            while block := source.read(_BLOCK):
                if unpacked.tell() + unpacked.write(block) > MOST_UNPACKED_BYTES:
                    raise ValueError(f"unpacked, it is over the limit of {MOST_UNPACKED_BYTES:,} bytes")
            unpacked.seek(0)
            with tarfile.open(fileobj=unpacked, mode="r:") as tar:
                for member in tar:
                    name = member.name.removeprefix("./")
                    if name in names and member.isreg() and not member.issparse() and (file := tar.extractfile(member)):
                        yield name, file.read()
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError) as error:
        raise _TransientError(f"its archive is cut off or damaged ({str(error).splitlines()[0]})") from error


def _blocks(text: str, count: int) -> list[str]:
    """Each chain's block. They end in NUL, and come in the order in which the server's threads finished them."""
    blocks = {re.split(r"\s", block, maxsplit=1)[0]: block for block in map(str.lstrip, text.split("\0"))}
    headers = [f">{_FIRST_NUMBER + index}" for index in range(count)]
    if missing := [header for header in headers if header not in blocks]:
        raise ValueError(f"there is no alignment for the sequence {missing[0]}")
    return [blocks[header] for header in headers]


def _hits(table: str, count: int) -> list[list[tuple[str, str]]]:
    rows = [row for row in map(str.split, table.replace("\0", "").splitlines()) if len(row) > 1]
    return [best_pdb_chains(row[1] for row in rows if row[0] == str(_FIRST_NUMBER + index)) for index in range(count)]
