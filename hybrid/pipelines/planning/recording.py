"""Reading from a run folder what a replay needs."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hybrid.buckets.access import viewed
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
    calls: Counter[str]
    """By stage. An item that gives a stream takes several."""
    save_seconds: dict[str, float]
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
    with viewed(folder) as local:
        return _best_recording(local)


def _best_recording(folder: Path) -> Recording:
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
    samples: defaultdict[str, list[Sample]] = defaultdict(list)
    startups, saves, calls = defaultdict(list), defaultdict(list), Counter[str]()
    unfinished: dict[str, Counter[str]] = {}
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
        elif kind == "call" and event.get("checkpoint"):
            saves[who[0]].append(event["seconds"])
        elif kind == "call" and (event["items"] or event.get("streams")):
            # The calls that one item's stream took count as one, and an event in a long log stands for several.
            weight = event.get("weight", 1)
            calls[who[0]] += weight
            sums = unfinished.pop(who[0], Counter())
            sums.update({name: event[name] * weight for name in ("seconds", "outputs", "bytes")})
            if not event["items"]:
                unfinished[who[0]] = sums
                continue
            measured = sums["seconds"] / weight, event["overhead"], sums["outputs"] // weight, sums["bytes"] // weight
            sample = Sample(event["items"], *measured, event.get("key"), event.get("cold", who in fresh))
            samples[who[0]] += [sample] * weight
            fresh.discard(who)
        elif kind == "figures":
            progress += [event["figures"][name] for name in _goal(latest) if name in event["figures"]]
    readers = {stage["name"] for stage in latest["start"]["stages"] if stage.get("reads_cache_of")}
    has_goal = len(progress) > 1 and progress[-1] > progress[0]
    return Recording(
        start=dict(latest["start"])
        | {"stages": [stage for stage in latest["start"]["stages"] if stage["name"] not in readers]},
        services={stage: Service(found) for stage, found in samples.items() if stage not in readers},
        calls=calls,
        save_seconds={stage: statistics.fmean(seconds) for stage, seconds in saves.items()},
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
