"""The page: the verdict, where the time went, the pipeline's results, and what went wrong."""

import base64
import contextlib
import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid.buckets.access import here
from hybrid.buckets.urls import named
from hybrid.console import counted, duration, shortened
from hybrid.runs.metrics.bottleneck import judge
from hybrid.runs.metrics.history import History, PastRun, Problem
from hybrid.runs.report.charts import Line, chart, key
from hybrid.runs.report.markup import Html, asset, facts, join, table, tag
from hybrid.runs.report.timeline import timeline
from hybrid.tables import read_rows

_STATES = {
    "startup": "starting",
    "busy": "at work",
    "starved": "no input",
    "blocked": "held back",
    "waiting": "no core",
    "between": "between calls",
}
_TONES = {"done": "good", "running": "cpu", "partial": "warn", "interrupted": "warn"}
_FLAG = re.compile(r"(--[a-z-]+(?: (?!or\b)[a-z0-9]+(?:,[a-z]+)*)?)")
_QUICK_ROWS, _LEDGER_BYTES = 1000, 5_000_000
_MOST_RESULTS, _MOST_RUNS, _LONGEST_CONFIG = 200, 50, 20_000


@dataclass(frozen=True)
class Subject:
    """What a pipeline's section is about. The run may be live or may have been killed, so any file may be missing."""

    folder: Path
    history: History
    deadline: float = math.inf
    """By `time.monotonic`. It is near when the user is waiting for the run to stop."""
    scripts: list[str] = field(default_factory=list)
    """JavaScript that the section adds to the page. No other script may run, so keep users' text out of these."""

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def rows(self, name: str) -> Iterator[dict[str, str]]:
        """Of a CSV file in the folder. A long one raises TimeoutError at the deadline, and the page then says why."""
        for count, row in enumerate(read_rows(here(self.folder / name))):
            if count > _QUICK_ROWS and self.is_late:
                raise TimeoutError
            yield row


Section = Callable[[Subject], str]
"""Gives HTML."""


def page(pipeline: str, status: str, subject: Subject, section: Section | None, runs: Sequence[PastRun]) -> str:
    """`subject` has the history of the run that is drawn, which is the last of `runs` to have done any work."""
    history = subject.history
    problems = _problems(history)
    parts = [
        _heading(pipeline, status, subject, runs),
        problems if status == "failed" else None,
        _part("Timeline", timeline(history) if history.tracks else None, stage_table(history)),
        _part("Results", _own_section(section or _recorded, subject)),
        None if status == "failed" else problems,
        _part("Runs in this folder", _runs(runs, status)),
        _settings(subject.folder),
    ]
    return document(f"{pipeline} · {subject.folder.absolute().name}", parts, subject.scripts)


def document(title: str, parts: Sequence[Html | None], own_scripts: Sequence[str] = ()) -> str:
    scripts = [asset("table.js"), *map(Html, own_scripts)]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    # Should any text ever get through as markup, the browser would still neither run nor fetch anything for it.
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"
    head = join(
        [
            Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'),
            Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'),
            tag("title", f"{title} · hybrid"),
            tag("style", asset("page.css"), asset("parts.css")),
        ]
    )
    body = tag("body", tag("main.hybrid", parts), [tag("script", script) for script in scripts])
    return "<!doctype html>\n" + tag("html", tag("head", head), body, lang="en") + "\n"


def _part(title: str, *contents: Html | None) -> Html | None:
    return tag("section", tag("h2", title), *contents) if any(contents) else None


def _date(start: Mapping[str, Any]) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(start.get("time", 0)))


def badge(status: str) -> Html:
    return tag(f"span.badge.{_TONES.get(status, 'bad')}", status)


def _heading(pipeline: str, status: str, subject: Subject, runs: Sequence[PastRun]) -> Html:
    history = subject.history
    start, outcomes, verdict = history.start, history.outcomes, judge(history)
    about = [named(subject.folder)]
    if start:
        machine = f"{counted(start['cpus'], 'core')}, {counted(start['gpus'], 'GPU') if start['gpus'] else 'no GPU'}"
        about += [_date(start), machine, *(["inline executor"] if start["executor"] == "inline" else [])]
    notes = {
        "running": "The run is live. Repeat hybrid report to see more.",
        "killed": "The run ended without a word, so its last seconds are missing. The same command resumes it.",
        "interrupted": "The same command resumes the run.",
    }
    note = notes.get(status, "")
    if runs and start.get("time") != runs[-1].start.get("time"):
        note += " The latest run in this folder did no work, so the times are those of the last one that did."
    waited, has_inputs = verdict.accelerator_wait_seconds, history.shape != "loop"
    figures = {
        "Wall time": duration(history.now),
        "Start-up": duration(history.startup_seconds) if history.first_ready else None,
        f"{history.description.unit.capitalize()} done": outcomes.get("done") if has_inputs else None,
        "From earlier runs": outcomes.get("resumed") or None,
        "Out of time": outcomes.get("timeout") or None,
        "Failed": outcomes.get("failed") or None,
        "Bottleneck": verdict.bottleneck,
        "Accelerator stage idle": None if waited is None else duration(waited),
        "GPU utilisation": f"{history.gpu_percent_sum / history.gpu_samples:.0f}%" if history.gpu_samples else None,
    }
    return tag(
        "header",
        tag("h1", pipeline, " ", badge(status)),
        tag("p.note", " · ".join(about)),
        tag("p.verdict", [tag("code", part) if part[:2] == "--" else part for part in _FLAG.split(verdict.text)]),
        tag("p.note", note) if note else None,
        facts(figures),
    )


def stage_table(history: History) -> Html:
    stages = history.stages
    if not any(stage["replicas"] for stage in stages.values()):
        return Html()
    extras = [
        name for name in ("failed", "dropped", "retried", "deaths") if any(stage[name] for stage in stages.values())
    ]
    rows = []
    for name, stage in stages.items():
        seconds, up = {state: stage.get(f"{state}_seconds", 0) for state in _STATES}, stage["up_seconds"]
        seconds["between"] = max(up + seconds["startup"] - sum(seconds.values()), 0)
        total = sum(seconds.values()) or 1
        bar = [
            tag(f"i.{state}", style=f"width:{value / total:.1%}", title=f"{_STATES[state]}: {duration(value)}")
            for state, value in seconds.items()
            if value > 0
        ]
        each = seconds["busy"] / stage["items"] if stage["items"] else 0
        rows.append(
            (
                *(
                    tag("b", name),
                    stage["device"],
                    stage["replicas"],
                    stage["items"],
                    *(stage[extra] for extra in extras),
                ),
                "" if not each else duration(each) if each >= 0.1 else f"{each * 1000:.3g} ms",
                f"{min(seconds['busy'] / up, 1):.0%}" if up > 0 else "",
                tag("span.meter.long", bar),
            )
        )
    headings = ("Stage", "Device", ">Replicas", ">Items", *(f">{extra.capitalize()}" for extra in extras), ">Per item")
    keys = tag("p.keys", [key(state, label) for state, label in _STATES.items()])
    return join([table((*headings, ">Busy", "Its replicas' time"), rows), keys])


def _own_section(section: Section, subject: Subject) -> Html:
    try:
        return Html(section(subject))
    except TimeoutError:
        return tag("p.note", "Drawing these would have held up the end of the run. hybrid report draws them.")
    except Exception as error:  # noqa: BLE001 - The page says what went wrong, and the rest of it is still of use.
        return tag("p.note", f"This section could not be drawn: {type(error).__name__}: {error}")


def figure_charts(history: History) -> Html:
    """A chart of each number that the stages recorded."""
    lines: dict[str, list[Line]] = {}
    for (stage, name), series in history.figures.items():
        lines.setdefault(name, []).append(Line(stage, series.points()))
    charts = [chart(name.replace("_", " "), several) for name, several in lines.items()]
    return tag("div.charts", charts) if any(charts) else Html()


def _recorded(subject: Subject) -> Html:
    """For a pipeline with no section of its own: its figures, and the first results in its ledger."""
    lines, ledger = [], here(subject.folder / "ledger.jsonl")
    if ledger.exists():
        with ledger.open("rb") as file:
            lines = file.read(_LEDGER_BYTES).splitlines()
    rows = []
    for line in lines[:_MOST_RESULTS]:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            values = ", ".join(json.dumps(value, ensure_ascii=False) for value in entry["values"])
            files = tag("span.note", shortened(", ".join(entry["files"]), 200))
            rows.append(([tag("code", shortened(values, 300)), " ", files], f"{entry['seconds']:.3f}"))
    results = table(("Result and files", ">Seconds"), rows, sortable=True) if rows else None
    more = tag("p.note", f"These are the first {len(rows)} to finish. ledger.jsonl has all.")
    return join([figure_charts(subject.history), results, more if 0 < len(rows) < len(lines) else None])


def _problems(history: History) -> Html | None:
    problems = sorted(
        history.problems.values(), key=lambda problem: (problem.kind, bool(problem.inputs), -problem.count)
    )
    unlisted = history.failures - sum(problem.count for problem in problems if problem.kind == "failure")
    more = tag("p.note", f"{unlisted:,} more failed for other reasons. events.jsonl has all.") if unlisted else None
    return _part("Failures and warnings" if history.failures else "Warnings", *map(_problem, problems), more)


def _problem(problem: Problem) -> Html:
    where = [f"in {problem.stage}" if problem.stage else "", f"at {duration(problem.first_at)}"]
    if problem.inputs:
        others = problem.count - len(problem.inputs)
        where.insert(0, ", ".join(problem.inputs) + (f" and {others:,} more" if others else ""))
    return tag(
        f"div.problem.{'bad' if problem.kind == 'failure' else 'warn'}",
        tag("p", problem.text),
        tag("p.note", " · ".join(filter(None, where))),
        tag("details", tag("summary", "Traceback"), tag("pre", problem.traceback)) if problem.traceback else None,
    )


def _runs(runs: Sequence[PastRun], status: str) -> Html | None:
    rows = [
        (
            _date(run.start),
            badge(status if run is runs[-1] else str(run.end.get("status", "killed"))),
            duration(run.end["t"]) if run.end else "",
            *(run.start.get(name) for name in ("cpus", "gpus")),
            shortened(str(run.end.get("verdict", "")), 400),
        )
        for run in runs[-_MOST_RUNS:]
    ]
    return table(("Started", "Status", ">Wall time", ">Cores", ">GPUs", "Verdict"), rows) if len(runs) > 1 else None


def _settings(folder: Path) -> Html | None:
    if not here(folder / "config.yaml").exists():
        return None
    with (folder / "config.yaml").open(encoding="utf-8", errors="replace") as file:
        text = shortened(file.read(_LONGEST_CONFIG + 1), _LONGEST_CONFIG)
    return tag("section", tag("details", tag("summary", "Settings, as in config.yaml"), tag("pre", text)))
