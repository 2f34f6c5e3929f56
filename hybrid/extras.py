"""The optional dependencies, and how to install one that is missing."""

import importlib.metadata
import importlib.util

from hybrid.errors import UsageError


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in hybrid\'s checkout'


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on without an extra's modules. Imports none of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"{module} is not installed: run {install_command(extra)}")
