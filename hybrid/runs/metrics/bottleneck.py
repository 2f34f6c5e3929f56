"""Two sentences on where a run's time went, and what would shorten it."""

from dataclasses import dataclass

from hybrid.console import counted, duration, listed
from hybrid.runs.metrics.history import History

# Cores and replicas never reach 100%, because the driver and the gaps between calls take their part.
_FULL = 0.75
_IDLE = 0.5
_MORE_CORES = "more cores (--cpus, or a cluster with --address)"
_SIDE_BY_SIDE = "--executor ray (stages side by side)"
_REASONS = {"starved": "for input", "blocked": "for the next stage", "waiting": "for its turn"}


@dataclass(frozen=True)
class Verdict:
    text: str
    bottleneck: str | None
    """None for a race, and where start-up or the driver set the pace."""
    accelerator_wait_seconds: float | None
    """The mean over the accelerator stages' replicas of their idle time, without start-up. None with no such stage."""


@dataclass(frozen=True)
class _Use:
    """What one stage did between its first replica being ready and the end."""

    name: str
    window: float
    replicas: int
    up: float
    busy: float
    idle: dict[str, float]
    core_seconds: float
    wants_gpu: bool
    on_gpu: bool

    @property
    def share(self) -> float:
        return min(1.0, self.busy / self.up)


def judge(history: History) -> Verdict:
    uses = _uses(history)
    accelerated = [use for use in uses if use.on_gpu] or [use for use in uses if use.wants_gpu]
    replicas = sum(use.replicas for use in accelerated)
    waited = round(sum(sum(use.idle.values()) for use in accelerated) / replicas, 3) if accelerated else None
    if not any(use.busy for use in uses):
        return Verdict(_nothing_ran(history), None, waited)
    if history.shape == "race":
        bottleneck, (finding, remedy) = None, _race(history, uses)
    elif history.startup_seconds > history.counted_at / 2 and not _worked_meanwhile(history, uses):
        finding, remedy = _start_up(history, uses)
        if ready := [history.first_ready[use.name] for use in accelerated if use.on_gpu]:
            finding += f"; the GPU waited {duration(min(ready))} for its stage to start"
        return Verdict(f"{finding}. {remedy}", None, waited)
    else:
        bottleneck, finding, remedy = _steady(history, uses)
    wait = _wait(history, accelerated, waited or 0.0, bottleneck)
    return Verdict(f"{finding}{'; ' if wait else ''}{wait}. {remedy}".strip(), bottleneck, waited)


def _uses(history: History) -> list[_Use]:
    uses = []
    for name, spec in history.specs.items():
        window = history.counted_at - history.first_ready.get(name, history.counted_at)
        if window <= 0 or not (stage := history.stages.get(name)) or stage["up_seconds"] <= 0:
            continue
        busy, on_gpu = stage["busy_seconds"], history.device(name) != "cpu"
        idle = {reason: stage[f"{reason}_seconds"] for reason in _REASONS}
        cores = 0.0 if on_gpu else busy * spec["cores"]
        replicas, up = max(stage["replicas"], 1), stage["up_seconds"]
        if history.start["executor"] == "inline" and not spec["local"]:
            # Its replicas take turns in one process, so the device waits only while none of them is in a call.
            replicas, up, idle = 1, window, dict.fromkeys(_REASONS, 0.0) | {"waiting": max(window - busy, 0.0)}
        uses.append(_Use(name, window, replicas, up, busy, idle, cores, bool(spec["wants_gpu"]), on_gpu))
    return uses


def _nothing_ran(history: History) -> str:
    if (resumed := history.outcomes.get("resumed", 0)) and not history.tracks:
        return f"Nothing was left to do: an earlier run had finished {resumed:,} of the {history.description.unit}."
    if history.tracks:
        return f"The run was still starting after {duration(history.now)}, so no stage had done any work."
    return "There was nothing to do."


def _worked_meanwhile(history: History, uses: list[_Use]) -> bool:
    """Whether a stage that came up early was busy for most of the run, so that a late one cost nothing."""
    return any(use.share >= _FULL and use.window > history.counted_at / 2 for use in uses)


def _start_up(history: History, uses: list[_Use]) -> tuple[str, str]:
    startup, booted = history.startup_seconds, history.booted or 0.0
    finding = f"Start-up took {duration(startup)} of the {duration(history.counted_at)}"
    # Inline, one call follows another, and that may cost more than Ray did.
    if booted > startup / 3 and sum(use.busy for use in uses) < history.counted_at - startup + booted:
        return finding, f"For a run this short, --executor inline saves the {duration(booted)} of starting Ray."
    last = max(history.first_ready, key=history.first_ready.__getitem__)
    doing = history.description.setup.get(last, "starting")
    return finding, f"The last to be ready was {last} ({doing}), and only a longer run can show a bottleneck."


def _steady(history: History, uses: list[_Use]) -> tuple[str | None, str, str]:
    cores = history.start["cpus"]
    busiest, hungriest = max(uses, key=lambda use: use.share), max(uses, key=lambda use: use.core_seconds)
    core_seconds = sum(use.core_seconds for use in uses)
    # A stage that was ready before the hungriest one has its core time spread evenly over its own, longer window.
    load = sum(use.core_seconds / max(use.window, hungriest.window) for use in uses) / cores

    if history.start["executor"] == "inline":
        slowest = max(uses, key=lambda use: use.busy)
        part = slowest.busy / sum(use.busy for use in uses)
        if sum(use.busy for use in uses) >= _IDLE * slowest.window:
            finding = f"The bottleneck was {slowest.name}, with {part:.0%} of the work{_compiling(history, slowest)}"
            overlap = _SIDE_BY_SIDE if cores > 1 else _MORE_CORES
            return slowest.name, finding, _remedy(history, slowest.name, overlap)
    elif load >= _FULL and not (busiest.on_gpu and busiest.share >= load):
        part, what = hungriest.core_seconds / core_seconds, "the one core" if cores == 1 else f"the {cores:,} cores"
        finding = f"The bottleneck was {hungriest.name}, with {part:.0%} of the work on {what}"
        means = "a GPU" if hungriest.wants_gpu and not history.start["gpus"] else _MORE_CORES
        return hungriest.name, finding + _compiling(history, hungriest), _remedy(history, hungriest.name, means)
    elif busiest.share >= _IDLE or (history.shape == "loop" and sum(use.share for use in uses) >= _IDLE):
        finding = f"The bottleneck was {busiest.name}, busy {busiest.share:.0%} of the time"
        remedy = _remedy(history, busiest.name, _widen(history, busiest))
        return busiest.name, finding + _compiling(history, busiest), remedy
    finding = f"No stage was the bottleneck: the busiest, {busiest.name}, worked {busiest.share:.0%} of the time"
    return None, finding, "The time went between calls: make items larger, and move slow reading into a stage."


def _remedy(history: History, stage: str, means: str) -> str:
    """Combine `means`, the remedy that the measurements suggest, with the pipeline's own advice for the stage."""
    flag = history.description.advice.get(stage)
    return f"Try {means}, or {flag}." if flag and means else f"Try {flag or means}."


def _compiling(history: History, use: _Use) -> str:
    share = min(1.0, history.cold_seconds.get(use.name, 0.0) / use.busy) if use.busy else 0.0
    return f" ({share:.0%} of it in first calls, which may compile)" if use.wants_gpu and share >= _IDLE else ""


def _widen(history: History, use: _Use) -> str:
    """What would help a stage that is busy while cores are free."""
    if history.shape == "loop" and use.share < _FULL:
        return "" if history.description.advice.get(use.name) else "a larger lag, so that the stages overlap"
    if use.on_gpu:
        return (
            "more GPUs (--gpus)" if history.specs[use.name].get("replicas") in ("auto", "machine") else "a faster GPU"
        )
    if use.wants_gpu:
        return "a GPU"
    if use.replicas * history.specs[use.name]["cores"] >= history.start["cpus"]:
        return _MORE_CORES
    return f"more replicas of {use.name}, as cores were free"


def _race(history: History, uses: list[_Use]) -> tuple[str, str]:
    """Every lane of a race is always busy. What matters is which wins, and whether the others held it up."""
    winners, timeouts = history.winners.most_common(), history.outcomes.get("timeout", 0)
    if not winners:
        finding = f"No lane answered in {duration(history.counted_at)}"
    elif history.winners.total() + timeouts == 1:
        finding = f"The {winners[0][0]} lane answered first, after {duration(history.counted_at)}"
    else:
        parts = [f"{name} answered {count:,}" for name, count in winners]
        parts += [f"{timeouts:,} ran out of time"] if timeouts else []
        finding = f"Of the {history.description.unit}, {listed(parts)}"
    best = next((use for use in uses if winners and use.name == winners[0][0]), None)
    contenders = [best] if best else uses
    queued, busy = sum(use.idle["waiting"] for use in contenders), sum(use.busy for use in contenders)
    if queued > busy / 4:
        who, share = f"The {best.name} lane" if best else "The lanes", queued / (queued + busy)
        means = _SIDE_BY_SIDE if history.start["executor"] == "inline" else "more cores (--cpus)"
        remedy = _remedy(history, best.name if best else "", means)
        return finding, f"{who} spent {share:.0%} of the time waiting for a core: t{remedy[1:]}"
    if best and history.first_ready[best.name] > history.counted_at / 2 and history.counted_at > 1:
        return finding, f"Its start-up took {duration(history.first_ready[best.name])} of that time."
    if not timeouts:
        return finding, ""
    late = [name for name, stage in history.stages.items() if stage["replicas"] and name not in history.first_ready]
    return finding, f"Try a longer time limit{f': {listed(late)} had not finished starting' if late else ''}."


def _wait(history: History, accelerated: list[_Use], waited: float, bottleneck: str | None) -> str:
    if not accelerated:
        return "the GPU was not used" if history.start["gpus"] else ""
    reason = max(_REASONS, key=lambda reason: sum(use.idle[reason] for use in accelerated))
    share = min(1.0, waited / max(use.window for use in accelerated))
    why = "for feedback" if reason == "blocked" and history.shape == "loop" else _REASONS[reason]
    wait = f"waited {duration(waited)} ({share:.0%}) {why}" if share >= 0.005 else "never waited"
    if not accelerated[0].on_gpu:
        names = listed([use.name for use in accelerated])
        return f"{'it' if names == bottleneck else names} had no GPU, and {wait}"
    gpus = min(sum(use.replicas for use in accelerated), history.start["gpus"])
    who = f"each of the {counted(gpus, 'GPU')}" if gpus > 1 else "the GPU"
    if history.gpu_samples:
        return f"{who} {wait}, at {history.gpu_percent_sum / history.gpu_samples:.0f}% utilisation"
    return f"{who} {wait}"
