"""`hybrid bench`"""

from typing import Any

from hybrid.bench.config import BenchConfig
from hybrid.bench.suite import run_suite
from hybrid.cli.flags import parse
from hybrid.console import counted, duration, number, say, visible
from hybrid.errors import UsageError
from hybrid.runs.folder import default_folder


def main(argv: list[str]) -> int:
    description = "Time each tuned kernel beside its plain path. Exits with 1 if one fails or disagrees."
    config = parse(BenchConfig, argv, prog="hybrid bench", description=description)
    out, failures = config.out or default_folder("bench"), 0
    if (out / "bench.json").exists():
        raise UsageError(f"--out {out}: it holds the figures of an earlier bench; choose another folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--out {out}: {error.strerror}") from None
    for section in run_suite(config, out):
        print(
            f"{section['pipeline']} {section['section']}, on the {section['device'].upper()}",
            *_lines(section),
            sep="\n  ",
        )
        if "failure" in section:
            failures += 1
            log = out / f"{section['pipeline']}-{section['section']}.log"
            print(visible(f"  FAILED: {section['failure']}; see {log}"))
        print(end="", flush=True)
    print(out / "bench.json")
    if failures:
        say(f"{counted(failures, 'section')} failed")
    return int(failures > 0)


def _lines(section: dict[str, Any]) -> list[str]:
    if "skipped" in section:
        return [f"skipped: {section['skipped']}"]
    if "share" in section:
        own = "" if section["utilisation"] is None else f"; GPU utilisation {section['utilisation']:.0%}"
        return [f"{section['case']}: the accelerator stage was busy {section['share']:.0%} of the time{own}"]
    if "ratio" not in section:
        return []
    paths = [
        f"{path}  {number(timing['per_second']):>7} {section['unit'] + '/s':<11}"
        f" compile {duration(timing['compile_seconds']):>7}   peak {timing['peak_bytes'] / 2**20:>7,.0f} MiB"
        for path in ("plain", "tuned")
        for timing in [section[path]]
    ]
    agreement = "" if "failure" in section else f", agrees to {section['error']:.1g}"
    return [
        "; ".join(filter(None, [section["case"], section["note"]])),
        *paths,
        f"ratio  {section['ratio']:>7.2f}{agreement}",
    ]
