"""Reading from a run folder what a replay needs."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import UsageError
from hybrid.pipelines.planning.service import Sample, Service
from hybrid.runs.folder import pipeline_of
from hybrid.runs.metrics.history import Event, find_runs, read_events


@dataclass(frozen=True, kw_only=True)
class Recording:
    start: Event
    """The run's `start` event, which describes its wiring."""
    services: dict[str, Service]
    """Of the stages that finished any item."""
    startup: dict[str, float]
    """Each stage's seconds from launch to ready, once Ray is up."""
    crowd: int
    """The most workers that were starting at once."""
    boot: float
    """The seconds until Ray was up."""
    driver: Event | None
    """The driver's own seconds. A live or killed run has not written them."""
    launches: int
    is_whole: bool
    unit: str
    goal_reached: float | None
    """If the run counts its progress in a figure, such as steps: how far it came."""


def read_recording(folder: Path) -> Recording:
    """Of the runs in a folder, the one that did most. A resumed run may have had little left to do."""
    pipeline_of(folder)
    log = folder / "events.jsonl"
    try:
        runs = find_runs(log) if log.exists() else []
        recordings = [_read(read_events(log, run)) for run in reversed(runs)]
    except OSError as error:
        raise UsageError(f"{log}: {error.strerror}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{log} is damaged ({type(error).__name__}: {error}); record another run") from None
    best = max(
        recordings, key=lambda recording: sum(service.items for service in recording.services.values()), default=None
    )
    if best and best.start["scoped"]:
        raise UsageError(f"{folder}: its stages race for an answer, and service times do not say when one will come")
    if not best or not best.services:
        raise UsageError(f"{folder}: no stage has finished an item, so there are no times to replay")
    if not best.is_whole and (
        unseen := [stage["name"] for stage in best.start["stages"] if stage["name"] not in best.services]
    ):
        raise UsageError(
            f'{folder}: no item has passed "{unseen[0]}" yet, so its time is unknown; let the run go further'
        )
    return best


def _read(events: Iterable[Event]) -> Recording:
    latest: dict[str, Event] = {}
    samples, startups = defaultdict(list), defaultdict(list)
    launched: dict[tuple[str, int], float] = {}
    fresh: set[tuple[str, int]] = set()
    progress: list[float] = []
    launches = crowd = 0
    for event in events:
        kind = event["event"]
        latest[kind] = event
        who = event.get("stage", ""), event.get("replica", 0)
        if kind == "launch":
            launched[who], launches = event["t"], launches + 1
            crowd = max(crowd, len(launched))
        elif kind == "kill":
            launched.pop(who, None)
        elif kind == "ready":
            # Inline, replicas are set up one after another.
            since = (latest.get("joined") or latest.get("before") or {"t": 0})["t"]
            startups[who[0]].append(event["t"] - max(launched.pop(who), since))
            latest["before"] = event
            fresh.add(who)
        elif kind == "call" and event["items"]:
            measured = (event[name] for name in ("items", "seconds", "overhead", "outputs", "bytes"))
            samples[who[0]].append(Sample(*measured, event.get("key"), event.get("cold", who in fresh)))  # type: ignore[call-arg]
            fresh.discard(who)
        elif kind == "figures":
            progress += [event["figures"][name] for name in _goal(latest) if name in event["figures"]]
    has_goal = len(progress) > 1 and progress[-1] > progress[0]
    return Recording(
        start=latest["start"],
        services={stage: Service(calls) for stage, calls in samples.items()},
        startup={stage: statistics.median(seconds) for stage, seconds in startups.items()},
        crowd=crowd,
        boot=latest.get("joined", latest["start"])["t"],
        driver=latest.get("driver"),
        launches=launches,
        is_whole=latest.get("end", {}).get("status") in ("done", "partial"),
        unit=_goal(latest)[0] if has_goal else latest.get("description", {}).get("unit", "inputs"),
        # A resumed run does not start from 0, so the first stretch is taken to be like the others.
        goal_reached=(progress[-1] - progress[0]) * len(progress) / (len(progress) - 1) if has_goal else None,
    )


def _goal(latest: dict[str, Event]) -> list[str]:
    return list(latest.get("description", {}).get("goal", ()))[:1]
