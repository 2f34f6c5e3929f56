"""A pipeline as a command of the `hybrid` program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Command:
    """All that `hybrid run`, `hybrid submit` and `hybrid report` need to know of a pipeline.

    Args:
        config: A dataclass whose fields become the flags, and their docstrings the help.
        run: Takes that config, prints the results and returns the exit code.
        description: For `--help`.
        section: Makes the pipeline's part of the report, for `hybrid report`. See `Pipeline.describe`.
        compare: Makes the HTML for `hybrid report RUN RUN…`, from a `Subject` for each run.
        rewrite_flags: Changes the command line before it is parsed.

    A job is sent the file or folder of every setting that is a `Path`. These name the exceptions:

    Args:
        outputs: Files that the run writes, and that are brought back.
        on_cluster: Paths on the cluster, which are neither sent nor brought back.
        paths: Settings of type `str` that may name a file or folder.
        models: Files that refer to further files, as a robot does to its meshes.
        code: Settings that may be `FILE.py:NAME`.
        for_job: Changes the settings of a job. It is given them with an `out`, and whether the user chose that.

    >>> from hybrid.pipelines import RunConfig
    >>> HELLO = Command(config=RunConfig, run=lambda config: print(config.seed) or 0)
    """

    config: type
    run: Callable[[Any], int]
    description: str | None = None
    section: Callable[[Any], str] | None = None
    compare: Callable[[Sequence[Any]], str] | None = None
    rewrite_flags: Callable[[list[str]], list[str]] = list
    outputs: Sequence[str] = ()
    on_cluster: Sequence[str] = ()
    paths: Sequence[str] = ()
    models: Sequence[str] = ()
    code: Sequence[str] = ()
    for_job: Callable[[dict[str, Any], bool], dict[str, Any]] = lambda settings, has_out: settings
