"""The engine: stages on Ray actors, joined by bounded queues. `docs/pipelines.md` is its manual."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid.cluster.machine import Machine
from hybrid.pipelines.carried import Carried
from hybrid.pipelines.graph import INPUT, Queue
from hybrid.pipelines.outcome import Input, Interrupted, Outcome, Run
from hybrid.pipelines.pipeline import Pipeline
from hybrid.pipelines.stage import Artifacts, Context, Done, Failed, Joined, Many, Split, Stop
from hybrid.pipelines.usercode import load
from hybrid.runs.config import Positional, RunConfig, Secret, build_config

if TYPE_CHECKING:
    from hybrid.pipelines.planning.prediction import Prediction

__all__ = [
    "INPUT",
    "Artifacts",
    "Carried",
    "Context",
    "Done",
    "Failed",
    "Input",
    "Interrupted",
    "Joined",
    "Machine",
    "Many",
    "Outcome",
    "Pipeline",
    "Positional",
    "Queue",
    "Run",
    "RunConfig",
    "Secret",
    "Split",
    "Stop",
    "load",
    "plan",
]


def plan(run: str | Path, **options: Any) -> "Prediction":
    """Predict a recorded run on other hardware. `options` are the flags of `hybrid plan`; `replicas` may be a dict."""
    # Every worker imports this package, and none of them plans.
    from hybrid.pipelines.planning.replay import PlanConfig, replay

    if isinstance(options.get("replicas"), Mapping):
        options["replicas"] = [f"{name}={count}" for name, count in options["replicas"].items()]
    return replay(build_config(PlanConfig, {"run": run, **options}))
