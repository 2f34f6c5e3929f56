"""What a job has besides its run: a name, variables, packages and further files."""

import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.accelerators.environment import worker_environment
from hybrid.errors import UsageError
from hybrid.runs.secrets import looks_secret

SHOWN = "Ray would keep it on every node and show it in its dashboard"


@dataclass(frozen=True)
class JobOptions:
    title: str
    """The command, for people to read."""
    name: str
    """How the job's name begins."""
    also: Sequence[Path]
    env: Mapping[str, str]
    pip: Sequence[str]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,59}", self.name, re.ASCII):
            raise UsageError(f"--name {self.name!r}: use up to 60 letters, digits, dots and dashes")
        if any(looks_secret("", package) for package in self.pip):
            raise UsageError(f"--pip has a password in a URL, and {SHOWN}")
        for name, value in self.env.items():
            _check_variable(name, value)


def _check_variable(name: str, value: object) -> None:
    if not (re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and isinstance(value, str)):
        raise UsageError("--env takes NAME=VALUE, where the value is text")
    if name == "HYBRID_PACKAGE" or name in worker_environment(threads=1, gpus=1):
        raise UsageError(f"--env {name}: hybrid sets this variable itself")
    if re.search(r"\$[\w{]", value):
        raise UsageError(f"--env {name}: Ray would replace what follows the $ in its value; give it in another way")
    if looks_secret(name, value):
        raise UsageError(f"--env {name} is a secret, and {SHOWN}: start the nodes' Ray with that variable instead")


def default_out(pipeline: str) -> Path:
    stem = re.sub(r"[^\w-]", "_", pipeline)
    return Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
