"""The engine: stages on Ray actors, joined by bounded queues. `docs/pipelines.md` is its manual."""

from hybrid.cluster.machine import Machine
from hybrid.pipelines.graph import INPUT, Queue
from hybrid.pipelines.outcome import Input, Interrupted, Outcome, Run
from hybrid.pipelines.pipeline import Pipeline
from hybrid.pipelines.stage import Artifacts, Context, Done, Failed, Joined, Many, Split, Stop
from hybrid.pipelines.usercode import load
from hybrid.runs.config import Positional, RunConfig

__all__ = [
    "INPUT",
    "Artifacts",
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
    "Split",
    "Stop",
    "load",
]
