"""One run, as its events tell it, in memory that does not grow with its length.

A live run feeds its `History` as it logs, and `hybrid report` feeds one from `events.jsonl`, so the two agree.
"""

import contextlib
import json
import math
import mmap
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hybrid.console import shortened
from hybrid.runs.metrics.series import Coverage, Series


@dataclass(frozen=True, kw_only=True)
class Description:
    """For the progress display, the verdict and the report. It changes no result."""

    unit: str = "inputs"
    """What the inputs are, in the plural."""
    total: int | None = None
    """How many there are, where `items` has no length."""
    goal: Mapping[str, float] = field(default_factory=dict)
    """The run ends when a recorded figure rises to its value here."""
    seconds: float | None = None
    """The stages end the run this long after start-up, at the latest."""
    lowest: Sequence[str] = ()
    """Figures that are shown as their lowest so far in the scope, and not as their latest."""
    setup: Mapping[str, str] = field(default_factory=dict)
    """What a stage's `setup` is doing, as in "loading the model"."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """What would help if a stage is the bottleneck or wins a race, besides hardware, as in "a smaller --size"."""
    section: Callable[[Any], str] | None = None
    """Given a `Subject`, it makes the pipeline's own part of the report."""

    def record(self) -> dict[str, Any]:
        """As `events.jsonl` keeps it."""
        return {
            "unit": str(self.unit),
            "total": None if self.total is None else int(self.total),
            "goal": {name: float(value) for name, value in self.goal.items()},
            "seconds": None if self.seconds is None else float(self.seconds),
            "lowest": list(self.lowest),
            "setup": dict(self.setup),
            "advice": dict(self.advice),
        }


Event = Mapping[str, Any]

_MOST_FIGURES = 48
_MOST_PROBLEMS = 100
_MOST_NAMED = 5
_LONGEST_MESSAGE, _LONGEST_TRACEBACK = 600, 2500
_BOUNDARY = re.compile(rb',"event":"(?:start|end)"[,}]')


@dataclass
class Track:
    """The timeline of one replica of a stage, across all the workers that served as that replica."""

    starting: Coverage = field(default_factory=Coverage)
    up: Coverage = field(default_factory=Coverage)
    busy: Coverage = field(default_factory=Coverage)
    cold: Coverage = field(default_factory=Coverage)
    """On an accelerator stage, the calls that were the first with their key, and so compiled."""
    launched: float | None = None
    ready: float | None = None
    """When the present worker was launched and became ready. Both are None between workers."""
    calls: deque[bool] = field(default_factory=deque)
    """Whether each call in flight is cold. Only a live run knows them."""
    calling_since: float = 0.0
    losses: list[float] = field(default_factory=list)
    earlier_up_seconds: float = 0.0

    def end(self, now: float) -> None:
        if self.launched is not None and self.ready is None:
            self.starting.add(self.launched, now)
        elif self.ready is not None:
            self.up.add(self.ready, now)
            self.earlier_up_seconds += now - self.ready
        self.launched = self.ready = None
        self.calls.clear()


@dataclass
class Problem:
    """A failure or a warning, with all its repeats."""

    kind: str
    stage: str | None
    text: str
    traceback: str
    first_at: float
    count: int = 0
    inputs: list[str] = field(default_factory=list)


class History:
    def __init__(self) -> None:
        self.now = 0.0
        self.start: Event = {}
        self.specs: dict[str, Event] = {}
        """The stages in order, as `start` gives them."""
        self.status: str | None = None
        """None until the run ends."""
        self.description = Description()
        self.section = ""
        """The module of the pipeline's own section."""
        self.time_limit: float | None = None
        self.scope_limit: float | None = None
        self.scope_began = 0.0
        self.booted: float | None = None
        self.stages: Mapping[str, Mapping[str, Any]] = {}
        self.outcomes: Mapping[str, int] = {}
        self.counted_at = 0.0
        """When `stages` and `outcomes`, which are as in `summary.json`, were taken."""
        self.tracks: defaultdict[tuple[str, int], Track] = defaultdict(Track)
        self.first_ready: dict[str, float] = {}
        self.cold_seconds: defaultdict[str, float] = defaultdict(float)
        self.queues: defaultdict[str, Series] = defaultdict(Series)
        self.figures: dict[tuple[str, str], Series] = {}
        self.latest: dict[str, Any] = {}
        self.devices: dict[str, str] = {}
        """By stage, where one has recorded a `device` that the engine does not manage, such as Apple's."""
        self.gpus: dict[str, tuple[Series, Series]] = {}
        """Each GPU's utilisation in percent, and its memory in use in GiB."""
        self.gpu_samples = self.gpu_percent_sum = 0
        self.winners: Counter[str] = Counter()
        self.problems: dict[tuple[str, str | None, str], Problem] = {}
        self.failures = 0
        self._long_calls: dict[tuple[str, int], float] = {}

    @property
    def shape(self) -> Literal["stream", "loop", "race"]:
        if self.start.get("scoped") and all(spec["source"] for spec in self.specs.values()):
            return "race"
        return "loop" if any(link["lag"] is not None for link in self.start.get("feedback", ())) else "stream"

    @property
    def startup_seconds(self) -> float:
        """Until the last stage that came up at all had a replica ready."""
        return max(list(self.first_ready.values()), default=self.now)

    def device(self, stage: str) -> str:
        return self.devices.get(stage) or str(self.specs.get(stage, {}).get("device", "cpu"))

    def members(self, stage: str) -> int:
        """The workers that one track stands for: a gang has one track."""
        return int(self.specs.get(stage, {}).get("members", 1))

    def sent(self, now: float, stage: str, replica: int, cold: bool) -> None:
        track = self.tracks[stage, replica]
        if not track.calls:
            track.calling_since = now
        track.calls.append(cold)

    def count(self, now: float, stages: Mapping[str, Mapping[str, Any]], outcomes: Mapping[str, int]) -> None:
        """Store the counters, and add each stage's `up_seconds`, which includes the gaps between its calls."""
        up = dict.fromkeys(stages, 0.0)
        for (stage, _), track in self.tracks.items():
            seconds = track.earlier_up_seconds + (0 if track.ready is None else now - track.ready)
            up[stage] += seconds * self.members(stage)
        self.stages = {name: {**stage, "up_seconds": up[name]} for name, stage in stages.items()}
        self.outcomes, self.counted_at = outcomes, now

    def add(self, event: Event) -> None:
        now, kind = event["t"], event["event"]
        if now > self.now:
            self.now = now
        if kind in ("call", "cut"):
            self._call(now, event)
        elif kind in ("launch", "ready", "lost", "kill"):
            self._replica(now, kind, event["stage"], event["replica"])
        elif kind == "figures":
            for name, value in event["figures"].items():
                self._figure(now, event["stage"], name, value)
        elif kind == "queues":
            for stage, items in event["items"].items():
                self.queues[stage].add(now, items)
        elif kind in ("failure", "warning"):
            self._problem(now, kind, event)
        else:
            self._milestone(now, kind, event)

    def add_stored(self, event: Event) -> None:
        """One that is damaged is left out."""
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):
            self.add(event)

    def _call(self, now: float, event: Event) -> None:
        place, seconds = (event["stage"], event["replica"]), event["seconds"]
        track = self.tracks[place]
        track.busy.add(max(now - seconds * event.get("weight", 1), min(track.calling_since, now - seconds)), now)
        if event.get("cold") and self.specs[place[0]]["wants_gpu"]:
            track.cold.add(now - seconds, now)
            self.cold_seconds[place[0]] += seconds * self.members(place[0])
        if track.calls:
            track.calls.popleft()
        track.calling_since = now
        if self._long_calls:
            self._long_calls.pop(place, None)

    def _replica(self, now: float, kind: str, stage: str, replica: int) -> None:
        track = self.tracks[stage, replica]
        if kind == "lost":
            track.losses += [now][: _MOST_PROBLEMS - len(track.losses)]
            return
        track.end(now)
        if kind == "launch":
            track.launched = now
        elif kind == "ready":
            track.launched = track.ready = now
            self.first_ready.setdefault(stage, now)

    def _figure(self, now: float, stage: str, name: str, value: Any) -> None:
        is_number = isinstance(value, int | float)
        if is_number and name in self.description.lowest and isinstance(self.latest.get(name), int | float):
            value = min(value, self.latest[name])
        if name in self.latest or len(self.latest) < _MOST_FIGURES:
            self.latest[name] = value
        if name == "device" and isinstance(value, str):
            self.devices[stage] = shortened(value, 12)
        elif is_number and ((stage, name) in self.figures or len(self.figures) < _MOST_FIGURES):
            if (stage, name) not in self.figures:
                self.figures[stage, name] = Series()
            self.figures[stage, name].add(now, value)

    def _problem(self, now: float, kind: str, event: Event) -> None:
        self.failures += kind == "failure"
        text = shortened(str(event.get("error") or event.get("text")), _LONGEST_MESSAGE)
        key = kind, event.get("stage"), text
        # The error that ends a run has no input. It gets extra room, so that failed inputs cannot crowd it out.
        room = _MOST_PROBLEMS * (1 if event.get("input") else 2)
        if key not in self.problems and len(self.problems) < room:
            self.problems[key] = Problem(*key, str(event.get("traceback") or "")[-_LONGEST_TRACEBACK:], now)
        if problem := self.problems.get(key):
            problem.count += 1
            if event.get("input") and len(problem.inputs) < _MOST_NAMED:
                problem.inputs.append(shortened(str(event["input"]), 120))

    def _milestone(self, now: float, kind: str, event: Event) -> None:
        if kind == "start":
            self.start, self.specs = event, {spec["name"]: spec for spec in event["stages"]}
        elif kind == "description":
            self.description = Description(**{name: event[name] for name in Description().record()})
            self.section, self.time_limit, self.scope_limit = event["section"], event["limit"], event["scope_limit"]
            self.start = {**self.start, "host": event["host"], "pid": event["pid"]}
        elif kind == "machine":
            self.start = {**self.start, **{name: max(self.start[name], event[name]) for name in ("cpus", "gpus")}}
        elif kind == "joined":
            self.booted = now
        elif kind == "progress":
            self.count(now, event["stages"], event["outcomes"])
            self._long_calls = {(stage, replica): since for stage, replica, since in event["calling"]}
        elif kind == "scope":
            if event["status"] == "done" and event["stage"]:
                self.winners[event["stage"]] += 1
            self.latest, self.scope_began = {}, now
        elif kind == "gpu":
            utilisation, memory = self.gpus.setdefault(event["gpu"], (Series(), Series()))
            for at, percent, gibibytes in event["samples"]:
                utilisation.add(at, percent)
                memory.add(at, gibibytes)
                self.gpu_samples += 1
                self.gpu_percent_sum += percent
        elif kind == "end":
            self.status = event["status"]
            self.close()

    def close(self) -> None:
        """End whatever is still going on at the last event."""
        for place, since in self._long_calls.items():
            self.tracks[place].busy.add(since, self.now)
        self._long_calls = {}
        for track in self.tracks.values():
            track.end(self.now)


@dataclass(frozen=True)
class PastRun:
    """Where one run lies in `events.jsonl`. `end` is empty if it is live or was killed."""

    offset: int
    start: Event
    end: Event


def find_runs(path: Path) -> list[PastRun]:
    """The runs in an event log, oldest first. It searches the bytes, and parses next to none of them."""
    entries: list[PastRun] = []
    with path.open("rb") as file:
        if not file.read(1):
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
            for match in _BOUNDARY.finditer(log):
                offset = log.rfind(b"\n", 0, match.start()) + 1
                event = _parse(log[offset : log.find(b"\n", offset) + 1])
                if event and event["event"] == "start":
                    entries.append(PastRun(offset, event, {}))
                elif event and event["event"] == "end" and entries:
                    entries[-1] = PastRun(entries[-1].offset, entries[-1].start, event)
    return entries


def read_events(path: Path, entry: PastRun) -> Iterator[Event]:
    """The events of one run. A damaged line costs only its own event."""
    with path.open("rb") as file:
        file.seek(entry.offset)
        for count, event in enumerate(filter(None, map(_parse, file))):
            if count and event["event"] == "start":
                return
            yield event
            if event["event"] == "end":
                return


def read_history(path: Path, entry: PastRun, deadline: float = math.inf) -> History:
    """Raises TimeoutError at `deadline`, by `time.monotonic`."""
    history = History()
    for count, event in enumerate(read_events(path, entry)):
        if count % 4096 == 4095 and time.monotonic() > deadline:
            raise TimeoutError
        history.add_stored(event)
    history.close()
    return history


def _parse(line: bytes) -> Event | None:
    try:
        event: Event = json.loads(line.decode())
        return event if 0 <= event["t"] < 1e10 and isinstance(event["event"], str) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
