"""`hybrid-sat`, which takes Kissat's place in tools that are given a solver's path."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from hybrid.console import say
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines import build_config
from hybrid.sat.cdcl import Tuning
from hybrid.sat.command import EXIT_CODES, answer
from hybrid.sat.config import STANDARD_OUTPUT, SatConfig


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see hybrid-sat --help")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^31 - 1")
    return int(text)


def _parser() -> _Parser:
    parser = _Parser(
        "hybrid-sat",
        "%(prog)s [options] [FILE [PROOF]]",
        "Solve a CNF formula on all cores. Exits 10 if it is satisfiable, 20 if not, 0 at a limit and 1 on an error.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", default="-", help="DIMACS, plain or compressed; standard input by default")
    add("proof", metavar="PROOF", nargs="?", help="for a DRAT proof: a file, a pipe, or - for standard output")
    add("-q", "--quiet", action="store_true", help="print no comment lines")
    add("-n", dest="model", action="store_false", help="print no model")
    add("-v", "--verbose", action="count", default=0, help="print progress more often")
    add("-f", "--force", action="store_true", help="let the proof replace a file that holds something else")
    add("--time", type=float, metavar="SECONDS", help="give up after this long")
    add("--conflicts", type=_count, metavar="N", help="give up once Kissat has had this many")
    add("--threads", type=_count, metavar="N", help="cores to use; all by default. With 1, Kissat runs alone")
    add("--seed", type=_count, metavar="N", default=0)
    bias = parser.add_mutually_exclusive_group()
    for name, kind in (("default", "any"), ("sat", "satisfiable"), ("unsat", "unsatisfiable")):
        bias.add_argument(f"--{name}", dest="bias", action="store_const", const=name, help=f"tune for {kind} formulas")
    add("--relaxed", action="store_true", help="solve a file that looks cut off")
    add("--strict", action="store_true", help="refuse a file with a missing or wrong header")
    add("--no-binary", dest="binary", action="store_false", help="write the proof as text, as it is for -")
    add("--version", action="store_true", help="print the version")
    return parser


def main(argv: list[str] | None = None) -> int:
    try:
        code = _run(_parser().parse_intermixed_args(argv))
        sys.stdout.flush()
        return code
    except (UsageError, HybridError) as error:
        say(f"hybrid-sat: error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"hybrid-sat: error: {error}")
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _run(flags: argparse.Namespace) -> int:
    if flags.version:
        from importlib.metadata import version

        print(version("hybrid"))
        return 0
    if flags.quiet and flags.verbose:
        raise UsageError("-q contradicts -v: leave out one of them")
    for name in ("threads", "time"):
        if (value := getattr(flags, name)) is not None and not 0 < value < 1e15:
            raise UsageError(f"--{name}={value:g}: must be above 0; leave it out for no limit")
    settings = {"inputs": flags.file, "proof": flags.proof, "timeout": flags.time, "cpus": flags.threads}
    settings |= {name: getattr(flags, name) for name in ("seed", "relaxed", "strict", "quiet")}
    settings |= {"binary": flags.binary and flags.proof not in (None, *STANDARD_OUTPUT)}
    config = build_config(SatConfig, settings | ({"lanes": "cdcl"} if flags.threads == 1 else {}))
    tuning = Tuning(flags.seed, flags.bias or "default", flags.conflicts)
    result = answer(config, Path(flags.file), tuning, overwrite=flags.force, first_pause=2 / 4 ** min(flags.verbose, 2))
    sys.stdout.writelines(result.competition_output(comments=not flags.quiet, model=flags.model))
    return EXIT_CODES.get(result.status, 0)
