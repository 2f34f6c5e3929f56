"""What the progress display shows at one moment."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hybrid.console import duration, number
from hybrid.runs.metrics.history import History

_RECENT_SECONDS = 15.0
_LONG_CALL_SECONDS = 3.0


@dataclass(frozen=True)
class StageStatus:
    name: str
    device: str
    replicas: int
    items: int
    rate: float | None
    """Items per second, lately."""
    busy: float | None
    """The share of their recent time that its replicas spent in calls."""
    queued: int
    doing: str
    """What it is waiting for, if it may seem stuck."""

    @property
    def rate_text(self) -> str:
        if not self.rate:
            return ""
        return f"{number(self.rate)}/s" if self.rate >= 0.1 else f"{number(self.rate * 60)}/min"


@dataclass(frozen=True)
class Status:
    pipeline: str
    seconds: float
    stages: list[StageStatus]
    count: str
    """As in "12 of 26 structures"."""
    fraction: float | None
    left: str
    """As in "about 30 s left"."""
    figures: str


class Gauge:
    """Reads a history that another thread is writing, so it copies a collection before it loops over it."""

    def __init__(self, pipeline: str, history: History) -> None:
        self._pipeline, self._history = pipeline, history
        self._counts: deque[tuple[float, Mapping[str, Mapping[str, Any]]]] = deque()
        self._estimate: tuple[object, float] = None, 0.0

    def count(self) -> None:
        """Take the history's present counts, from which the recent rates follow."""
        history = self._history
        if not self._counts or self._counts[-1][0] < history.counted_at:
            self._counts.append((history.counted_at, history.stages))
        while len(self._counts) > 2 and self._counts[1][0] < history.counted_at - _RECENT_SECONDS:
            self._counts.popleft()

    def read(self, now: float) -> Status:
        self.count()
        history = self._history
        goal, latest = history.description.goal, dict(history.latest)
        figures = [f"{name.replace('_', ' ')} {number(value)}" for name, value in latest.items() if name not in goal]
        stages = [self._stage(now, name) for name in history.specs]
        return Status(self._pipeline, now, stages, *self._course(now), ", ".join(figures))

    def _stage(self, now: float, name: str) -> StageStatus:
        history = self._history
        (then, before), (at, after) = self._counts[0], self._counts[-1]
        old, new = before.get(name, {}), after.get(name, {})
        ready = history.first_ready.get(name, at)

        def gain(key: str) -> float:
            return float(new.get(key, 0) - old.get(key, 0))

        active = gain("up_seconds")
        rate = gain("items") / (at - max(then, ready)) if at > max(then, ready) else None
        # If no call ended within the recent window, use the mean rate since the stage was ready.
        if not rate and gain("busy_seconds") > 0 and at > ready:
            rate = new.get("items", 0) / (at - ready)
        tracks = [track for (stage, _), track in list(history.tracks.items()) if stage == name]
        calling = [track for track in tracks if track.calls]
        waited = now - min((track.calling_since for track in calling), default=now)
        up = sum(track.ready is not None for track in tracks) * history.members(name)
        doing = ""
        if not up and any(track.launched is not None for track in tracks):
            awaits_ray = history.start["executor"] == "ray" and not history.specs[name]["local"]
            doing = history.description.setup.get(name, "setting up")
            doing = "starting Ray" if awaits_ray and history.booted is None else doing
        elif waited >= 1 and history.specs[name]["wants_gpu"] and self._is_first_call(name, new):
            doing = f"first call, compiling: {duration(waited)}"
        elif waited >= _LONG_CALL_SECONDS:
            doing = f"in one call for {duration(waited)}"
        busy = max(0.0, min(1.0, gain("busy_seconds") / active)) if active > 0 else None
        items, queued = new.get("items", 0), new.get("queued", 0)
        return StageStatus(name, history.device(name), up, items, rate, busy, queued, doing)

    def _is_first_call(self, name: str, counts: Mapping[str, Any]) -> bool:
        tracks = list(self._history.tracks.items())
        return not counts.get("calls") or any(
            list(track.calls)[:1] == [True] for key, track in tracks if key[0] == name
        )

    def _course(self, now: float) -> tuple[str, float | None, str]:
        """The count, the fraction and the time left, by whichever end the run will reach first."""
        history = self._history
        description, outcomes = history.description, history.outcomes
        ends: list[tuple[float, bool]] = []
        count, fraction = "", None
        # A run that ends early counts what it has not got to as dropped, or as timed out.
        unfinished = () if not history.status else ("dropped",) if history.scope_limit else ("dropped", "timeout")
        settled = sum(outcomes.get(each, 0) for each in {"done", "failed", "dropped", "timeout"}.difference(unfinished))
        if (total := description.total) is not None and total > 1:
            count, fraction = f"{settled:,} of {total:,} {description.unit}", settled / total
            # Inputs that an earlier run finished, and those that are refused at once, say nothing of the pace.
            fresh, working = settled - outcomes.get("resumed", 0), history.counted_at - history.startup_seconds
            if fresh > outcomes.get("failed", 0) and working > 0:
                ends.append((self._steadied(settled, history.counted_at + (total - settled) * working / fresh), False))
        elif settled and total is None and not description.goal and history.shape != "loop":
            count = f"{settled:,} finished"
        if outcomes.get("failed"):
            count += f"{', ' if count else ''}{outcomes['failed']:,} failed"
        for (_, name), series in list(history.figures.items()):
            if (target := description.goal.get(name)) and (first := series.first) and (last := series.last):
                count, fraction = f"{number(last[1])} of {number(target)} {name.replace('_', ' ')}", last[1] / target
                if last[1] > first[1]:
                    ends.append((last[0] + (target - last[1]) * (last[0] - first[0]) / (last[1] - first[1]), False))
        limits = [history.time_limit]
        if description.seconds and len(history.first_ready) == len(history.specs):
            limits.append(history.startup_seconds + description.seconds)
        if history.scope_limit and total:
            limits.append(history.scope_began + (total - settled) * history.scope_limit)
        ends += [(limit, True) for limit in limits if limit]
        if not ends:
            return count, fraction and min(fraction, 1.0), ""
        end, is_limit = min(ends)
        if fraction is None or (is_limit and not history.scope_limit):
            fraction = max(fraction or 0.0, now / end if end > 0 else 1.0)
        left = f"{'at most' if is_limit else 'about'} {duration(max(end - now, 1))} left" if end > now else ""
        return count, min(fraction, 1.0), left

    def _steadied(self, settled: int, end: float) -> float:
        """Keep the estimated end fixed until another input finishes, so that the time left counts down smoothly."""
        if self._estimate[0] != settled:
            self._estimate = settled, end
        return self._estimate[1]


def progress_line(status: "Status") -> str:
    stages = []
    for stage in status.stages:
        facts = []
        if stage.replicas:
            facts = [f"{stage.replicas} {stage.device}", f"{stage.items:,} done", stage.rate_text]
            facts += [f"{stage.busy:.0%} busy" if stage.busy is not None else ""]
        facts += [f"{stage.queued:,} queued" if stage.queued else "", stage.doing]
        if any(facts):
            stages.append(f"{stage.name}: {', '.join(filter(None, facts))}")
    course = ", ".join(filter(None, [status.count, status.left, status.figures]))
    return f"[{status.seconds:4.0f} s] " + (" | ".join(filter(None, [course, *stages])) or "reading the input")
