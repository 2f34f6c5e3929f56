"""Choosing between a tuned path and the plain one. A user's GPU may be the first that a tuned path runs on, so the
two paths have to agree there before a run relies on the tuned one."""

import contextlib
import hashlib
import importlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hybrid.cache import cache_folder
from hybrid.errors import HybridError
from hybrid.files import lock_file

Kernels = Literal["auto", "tuned", "plain"]

_UNFINISHED = {"unfinished": True}


def relative_error(ours: Iterable[Any], reference: Iterable[Any]) -> float:
    """The largest distance between two arrays of a pair, over the reference's norm. Infinite if any is not finite."""
    import numpy as np

    errors = []
    for first, second in zip(ours, reference, strict=True):
        array, expected = np.asarray(first, np.float64), np.asarray(second, np.float64)
        error = float(np.linalg.norm(array - expected) / max(float(np.linalg.norm(expected)), 1e-30))
        errors.append(error if math.isfinite(error) else math.inf)
    return max(errors)


def require_agreement(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise HybridError(f"it differs from the plain path by {error:.2g}, and {tolerance:g} is allowed")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def cause_of(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    return first_line if isinstance(error, HybridError) else f"{type(error).__name__}: {first_line}"


@dataclass(frozen=True)
class SelfCheck:
    """A comparison with the plain path, made once for each device and set of versions."""

    name: str
    device: str
    libraries: Sequence[str]
    """The modules whose versions the outcome depends on."""
    source: Path
    """The folder of our own code that it depends on."""
    details: object = None
    """Whatever else it depends on, as JSON."""

    def passes(self, trial: Callable[[], object], warn: Callable[[str], None], restarts: int) -> bool:
        """`trial` raises if the tuned path fails or disagrees."""
        return "result" in self.outcome(trial, warn, restarts)

    def outcome(self, trial: Callable[[], object], warn: Callable[[str], None], restarts: int) -> dict[str, Any]:
        """`{"result": …}` with what `trial` returned, now or in an earlier run, or `{"failure": …}` after a warning.

        A trial that kills its process stays marked as unfinished. A restarted replica counts that mark as a failure.
        """
        path = self._path()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # With no cache, each run makes the trial.
                path.parent.mkdir(parents=True, exist_ok=True)
                # Replicas start together, and one trial serves them all.
                stack.enter_context(lock_file(path.with_suffix(".lock"), wait=True))
            outcome = _read(path)
            if outcome == _UNFINISHED and restarts:
                _write(path, outcome := {"failure": "its process died"})
            elif outcome in ({}, _UNFINISHED):
                _write(path, _UNFINISHED)
                try:
                    _write(path, outcome := {"result": trial()})
                except Exception as error:  # noqa: BLE001 - Whatever went wrong, the plain path is the answer.
                    outcome = {"failure": cause_of(error)}
                    # Running out of memory is not cached, since another program may have held it only briefly.
                    _write(path, {} if is_out_of_memory(error) else outcome)
        if "failure" in outcome:
            warn(self.complaint(outcome["failure"]))
        return outcome

    def complaint(self, cause: str) -> str:
        return f"the tuned path of {self.name} failed on {self.device}, so the plain one is used: {cause}"

    def _path(self) -> Path:
        versions = [str(importlib.import_module(library).__version__) for library in self.libraries]
        digest = hashlib.sha256(json.dumps([self.name, self.device, versions, self.details]).encode())
        for file in sorted(self.source.glob("*.py")):
            digest.update(file.read_bytes())
        return cache_folder("kernels") / f"{digest.hexdigest()[:32]}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def _write(path: Path, outcome: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        path.write_text(json.dumps(outcome))


def memory_of(compiled: Any) -> int:
    """The bytes that a compiled JAX program holds at its peak, with its arguments."""
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return int(held + used.temp_size_in_bytes)


def default_jax_device() -> Any:
    import jax.numpy as jnp

    return jnp.zeros(()).device


def jax_device() -> str:
    """The kind of device that JAX computes on, with its CUDA or ROCm version."""
    device = default_jax_device()
    if device.platform == "cpu":
        return "the CPU"
    return f"{device.device_kind} ({device.client.platform_version.splitlines()[-1]})"
