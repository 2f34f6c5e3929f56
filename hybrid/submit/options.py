"""What a job has besides its run: a name, variables, packages and further files."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hybrid.accelerators.environment import worker_environment
from hybrid.errors import UsageError
from hybrid.runs.folder import dated_name
from hybrid.runs.secrets import looks_secret

SHOWN = "Ray would keep it on every node and show it in its dashboard"
# Wider than for a setting, whose name may well be `sort_key`.
_SECRET_VARIABLES = re.compile(
    r"(?i)(PASSW(OR)?D|SECRET|APIKEY|(AUTH|API)TOKEN|CONNECTION_STRING|_(KEY|PASS|PWD|PAT))$"
)
# As in a URL's query, a database's address or a list of headers.
_SECRET_PAIRS = re.compile(r"(?i)(token|password|pwd|secret|signature|\bsig|(api|account)[_-]?key|authorization)=\S")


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
        for package in self.pip:
            _check_package(package)
        for name, value in self.env.items():
            _check_variable(name, value)


def _check_package(package: str) -> None:
    if looks_secret("", package) or _SECRET_PAIRS.search(package.replace("==", " ")):
        raise UsageError(f"--pip has a password or a token in a URL, and {SHOWN}")
    # pip would take the name of a file that the node lacks for that of a package, which may be anybody's.
    if re.match(r"$|[-.~]|[^/@:]+(/|\.(txt|whl|toml|zip|gz)$)", package) or _is_local(package):
        raise UsageError(
            f"--pip {package!r}: give one package each time, by its name, its URL or its full path on the nodes; "
            "pip's options go in --env, as in PIP_INDEX_URL=..."
        )


def _is_local(package: str) -> bool:
    """A folder that is no project may have a package's name by chance, as `datasets` often has."""
    files = (Path(package, name) for name in ("", "pyproject.toml", "setup.py"))
    return not package.startswith("/") and any(map(os.path.isfile, files))


def _check_variable(name: str, value: object) -> None:
    if not (re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and isinstance(value, str)):
        raise UsageError("--env takes NAME=VALUE, where the value is text")
    if name == "HYBRID_PACKAGE" or name in worker_environment(threads=1, gpus=1):
        raise UsageError(f"--env {name}: hybrid sets this variable itself")
    if re.search(r"\$[\w{]", value):
        raise UsageError(f"--env {name}: Ray would replace what follows the $ in its value; give it in another way")
    if looks_secret(name, value) or _SECRET_VARIABLES.search(name) or _SECRET_PAIRS.search(value):
        raise UsageError(f"--env {name} is a secret, and {SHOWN}: start the nodes' Ray with that variable instead")


def default_out(pipeline: str) -> Path:
    """It may be made on the head node, where other users' jobs start in the same second."""
    return Path("runs", f"{dated_name(pipeline)}-{secrets.token_hex(2)}")
