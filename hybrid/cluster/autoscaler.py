"""Telling Ray's autoscaler how large a cluster the run could use."""

import logging
import signal
import subprocess
import sys

from hybrid.cluster.processes import python_command

_PATIENCE_SECONDS = 120


class ResourceRequests:
    """Asks for no more than `most_cpus` and `most_gpus`.

    Ray keeps a request until it is replaced, and the nodes cost money. So a second process withdraws it if this one is
    killed.
    """

    def __init__(self, most_cpus: int | None = None, most_gpus: int | None = None) -> None:
        self._most = most_cpus, most_gpus
        self._watchdog: subprocess.Popen[bytes] | None = None

    def ask(self, cpus: int, gpus: int, present: tuple[int, int] = (0, 0)) -> None:
        """`cpus` and `gpus` are totals. The cluster has one request, which is left alone while `present` will do."""
        import ray

        cpus, gpus = (
            count if most is None else min(count, most) for count, most in zip((cpus, gpus), self._most, strict=True)
        )
        if not self._watchdog:
            if cpus <= present[0] and gpus <= present[1]:
                return
            self._watchdog = subprocess.Popen(
                [*python_command(__name__), str(ray.get_runtime_context().gcs_address)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        _request(cpus, gpus)

    def close(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            _request(0, 0)
            watchdog.kill()
            watchdog.communicate()


def _request(cpus: int, gpus: int) -> None:
    from ray.autoscaler.sdk import request_resources

    request_resources(num_cpus=cpus, bundles=[{"GPU": 1}] * gpus)


def main() -> None:
    sys.stdin.buffer.read()
    # If the cluster has gone too, Ray would try it again for many minutes.
    signal.alarm(_PATIENCE_SECONDS)
    import ray

    ray.init(sys.argv[1], log_to_driver=False, logging_level=logging.ERROR)
    _request(0, 0)
