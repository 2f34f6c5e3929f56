"""Keep CPUs and accelerators busy at the same time.

`hybrid.data`, `fold`, `rl`, `sat`, `pipelines` and `submit` are imported at first use.
"""

import importlib
from typing import TYPE_CHECKING

from hybrid.errors import HybridError, UsageError

__all__ = ["HybridError", "UsageError", "data", "fold", "pipelines", "rl", "sat", "submit"]

if TYPE_CHECKING:
    from hybrid import data, fold, pipelines, rl, sat, submit
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
        return importlib.import_module(f"hybrid.{name}")
