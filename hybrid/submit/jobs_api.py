"""A client of Ray's Jobs API.

Ray's own client lets RAY_ADDRESS override the address that it is given, sets no time limit on a request, and cannot
pick up a log where a broken connection left it.
"""

import asyncio
import contextlib
import hashlib
import io
import ipaddress
import json
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp

from hybrid.cluster.connect import TOKEN_ADVICE
from hybrid.cluster.ray_internals import token_header
from hybrid.errors import HybridError, UsageError

T = TypeVar("T")

_WEEK = 7 * 86_400
_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_FIRST_PATIENCE = 8.0
_PATIENCE = 120.0
# A connection that has carried nothing for this long may be dead, and is made again.
_SILENCE = 180.0
_NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)


class Unreachable(HybridError):
    """The server did not answer, which says nothing about its jobs."""


class JobServer:
    """Raises UsageError at once if the address or the token is wrong."""

    def __init__(self, address: str, insecure: bool = False) -> None:
        self.url, self.insecure = _url(address), insecure
        self._headers = token_header()
        parts = urlsplit(self.url)
        if parts.scheme == "http" and not (insecure or _is_loopback(parts.hostname or "")):
            port = parts.port or 80
            raise UsageError(
                f"--address {address}: your token, code and inputs would cross the network in clear. Use https, or "
                f"open a tunnel with `ssh -N -L 8265:127.0.0.1:{port} {parts.hostname}` and give --address "
                "http://127.0.0.1:8265; on a network that you trust, pass --insecure"
            )
        hint = "give the dashboard's URL, whose usual port is 8265"
        try:
            is_ray = "ray_version" in self._request("GET", "version", patience=_FIRST_PATIENCE)
        except Unreachable as error:
            raise UsageError(f"--address {address}: cannot reach Ray's job server there ({error}); {hint}") from None
        except UsageError:
            raise
        except (HybridError, TypeError):
            is_ray = False
        if not is_ray:
            raise UsageError(f"--address {address}: what listens there is not Ray's job server; {hint}")

    def submit(
        self,
        job: str,
        command: str,
        archive: bytes,
        env: Mapping[str, str],
        metadata: Mapping[str, str],
        pip: Sequence[str] = (),
    ) -> None:
        """Run a shell command on the head node, with a zip file of under 100 MiB.

        Each node that the job uses unpacks the zip into a folder on PYTHONPATH, whose name is in HYBRID_PACKAGE.
        """
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}"
        self._request("PUT", f"packages/gcs/{name}.zip", data=io.BytesIO(archive))
        # Not `working_dir`: each further node that shares Ray's own folder would delete it while the job runs.
        runtime = {"py_modules": [f"gcs://{name}.zip"], "env_vars": {**env, "HYBRID_PACKAGE": name}}
        runtime |= {"pip": list(pip)} if pip else {}
        request = {"submission_id": job, "entrypoint": command, "runtime_env": runtime, "metadata": metadata}
        self._request("POST", "jobs/", json=request)

    def jobs(self) -> list[dict[str, Any]]:
        return list(self._request("GET", "jobs/") or ())

    def details(self, job: str) -> dict[str, Any]:
        if not (details := self._request("GET", f"jobs/{quote(job)}")):
            raise UsageError(f"{self.url} knows no job {job}; hybrid submit --list shows yours")
        return dict(details)

    def stop(self, job: str) -> None:
        """Have SIGTERM sent to each of the job's processes."""
        self._request("POST", f"jobs/{quote(job)}/stop")

    def follow(self, job: str, hear: Callable[[str], None]) -> dict[str, Any]:
        """Give each line of the log to `hear`, once, until the job has ended. Returns its details."""
        log, heard_at = _Log(hear), time.monotonic()
        while True:
            try:
                self.details(job)
                heard_at = time.monotonic()
                is_whole = _finished(self._tail(job, log))
                heard_at = time.monotonic()
                if is_whole and (details := self.details(job))["status"] in _ENDED:
                    return details
            except Unreachable as error:
                if time.monotonic() - heard_at > _PATIENCE:
                    raise Unreachable(f"lost the connection to {self.url} ({error})") from None
            time.sleep(1)

    async def _tail(self, job: str, log: "_Log") -> bool:
        log.rewind()
        timeout = aiohttp.ClientTimeout(total=None, connect=_FIRST_PATIENCE)
        # Ray's server never answers a request to close.
        closing = aiohttp.ClientWSTimeout(ws_close=0.1)
        try:
            async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
                url = f"{self.url}/api/jobs/{quote(job)}/logs/tail"
                async with session.ws_connect(url, heartbeat=_SILENCE, timeout=closing, max_msg_size=0) as socket:
                    async for message in socket:
                        if message.type == aiohttp.WSMsgType.TEXT:
                            log.add(message.data)
                    return socket.close_code == aiohttp.WSCloseCode.OK
        except _NETWORK_ERRORS:
            return False

    def download(self, job: str, file: str, keep: Callable[[bytes], None]) -> None:
        """A file that lies beside a job's log, a piece at a time."""
        query = {"node_id": self.details(job)["driver_node_id"], "filename": file, "lines": -1, "timeout": _WEEK}
        self._request("GET", "v0/logs/file", keep=keep, params=query)

    def _request(
        self,
        method: str,
        path: str,
        patience: float | None = None,
        keep: Callable[[bytes], None] | None = None,
        **body: Any,
    ) -> Any:
        """The response's JSON, or None if the body is not JSON or a GET gives 404."""

        async def send() -> tuple[int, bytes]:
            timeout = aiohttp.ClientTimeout(total=patience, connect=_FIRST_PATIENCE, sock_read=_PATIENCE)
            async with (
                aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session,
                session.request(method, f"{self.url}/api/{path}", allow_redirects=False, **body) as response,
            ):
                if keep and response.status == 200:
                    async for piece in response.content.iter_any():
                        keep(piece)
                return response.status, await response.read()

        try:
            status, data = _finished(send())
        except _NETWORK_ERRORS as error:
            raise Unreachable(_cause(error)) from None
        text = data.decode(errors="replace").strip()
        if status in (401, 403):
            fault = "refuses this machine's token" if self._headers else "wants a token, and this machine has none"
            raise UsageError(f"--address {self.url}: the cluster {fault}: {TOKEN_ADVICE}")
        if status == 404 and method == "GET":
            return None
        if status != 200:
            kind = Unreachable if status in (502, 503, 504) else HybridError
            raise kind(f"{self.url} answered {status}: {text.rpartition(chr(10))[2][:300]}")
        try:
            return json.loads(text)
        except ValueError:
            return None


def _finished(coroutine: Coroutine[Any, Any, T]) -> T:
    """In a thread, since a notebook's own is running an event loop already."""
    with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as pool:
        task = loop.create_task(coroutine)
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)


class _Log:
    """Whole lines from pieces of text. The server resends the log from its start at each connection."""

    def __init__(self, hear: Callable[[str], None]) -> None:
        self._hear, self._partial = hear, ""
        self._taken = self._position = 0

    def rewind(self) -> None:
        self._position = 0

    def add(self, text: str) -> None:
        new = text[max(0, self._taken - self._position) :]
        self._position += len(text)
        self._taken += len(new)
        *lines, self._partial = (self._partial + new).split("\n")
        for line in lines:
            self._hear(line)


def _url(address: str) -> str:
    url = (address if "://" in address else f"http://{address}").rstrip("/")
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            # A URL copied from the browser ends in the dashboard's own "#/jobs".
            return parts._replace(query="", fragment="").geturl().rstrip("/")
    except ValueError:
        pass
    raise UsageError(f"--address {address}: give the URL of the cluster's dashboard, such as http://127.0.0.1:8265")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else str(error.os_error.strerror or error.os_error)
    return "it does not speak HTTP" if isinstance(error, aiohttp.ClientResponseError) else str(error)
