"""Choosing the command, and turning errors into exit codes. A command's module is imported only if it is chosen."""

import importlib
import os
import sys

from hybrid import registry
from hybrid.errors import HybridError, UsageError

_HELP = """\
usage: hybrid COMMAND ...

Keep CPUs and GPUs busy at once.

commands:
{pipelines}
  run FILE.py:NAME    run a pipeline of your own; module:NAME works too
  eval RUN            score a trained policy
  status RUN          show how far a run has got, also while it is live
  report RUN...       write a run's report.html, also while it is live, or compare runs
  plan RUN            predict a run on other hardware
  submit -- run ...   send a run to a Ray cluster, and bring back its outputs
  download NAME       fetch AlphaFold2's parameters or a sequence database
  index FASTA         build an MMseqs2 database once, for fast searches
  clean [RUN...]      list stale outputs and old caches, and remove them with --yes
  bench               time the tuned kernels beside the plain ones, and check that they agree
  doctor              check the devices, libraries, models and programs

Each command takes --help. hybrid --version prints the version.
"""
_COMMANDS = ("run", "clean", "bench", "doctor", "status", "report", "plan", "eval", "download", "index", "submit")


def main(argv: list[str] | None = None) -> int:
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return code
    except (UsageError, HybridError) as error:
        _complain(f"error: {error}", *getattr(error, "__notes__", ()))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        folder = getattr(getattr(interrupt, "run", None), "folder", None)
        _complain("interrupted" + (f"; to resume, run the same command with --out {folder}" if folder else ""))
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _help() -> str:
    listings = registry.installed().items()
    lines = (f"  {f'run {name} {listing.arguments}':<19} {listing.summary}" for name, listing in listings)
    return _HELP.format(pipelines="\n".join(lines))


def _complain(*lines: str) -> None:
    from hybrid.console import say

    say("\n".join(line.rstrip() for line in lines if line))


def _dispatch(argv: list[str]) -> int:
    match argv:
        case ["-h" | "--help" | "help", *_] | ["run", "-h" | "--help", *_]:
            print(_help(), end="")
            return 0
        case ["--version"]:
            from importlib.metadata import version

            print(f"hybrid {version('hybrid')}")
            return 0
        case [name, *rest] if name in _COMMANDS:
            return _command(name, rest)
        case [name, *_]:
            hint = f"did you mean hybrid run {name}?" if name in registry.PIPELINES else "see hybrid --help"
            raise UsageError(f'"{name}" is not a command; {hint}')
    print(_help(), end="", file=sys.stderr)
    return 2


def _command(module: str, argv: list[str]) -> int:
    code: int = importlib.import_module(f"hybrid.cli.{module}").main(argv)
    return code
