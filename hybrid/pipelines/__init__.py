"""The engine: stages on Ray actors, joined by bounded queues. `docs/pipelines.md` is its manual."""

from hybrid.cluster.machine import Machine
from hybrid.errors import HybridError, UsageError
from hybrid.pipelines.carried import Carried
from hybrid.pipelines.command import Command
from hybrid.pipelines.graph import INPUT, Queue
from hybrid.pipelines.outcome import Input, Interrupted, Outcome, Run
from hybrid.pipelines.pipeline import Pipeline
from hybrid.pipelines.planning.api import plan
from hybrid.pipelines.session import RunSession, open_run
from hybrid.pipelines.stage import Artifacts, Context, Done, Failed, Joined, Many, Row, Split, Stop
from hybrid.pipelines.stream import Stream
from hybrid.pipelines.worker.usercode import load
from hybrid.runs.config import Positional, RunConfig, Secret, build_config
from hybrid.runs.dependencies import content_id
from hybrid.runs.fingerprint import stored_as
from hybrid.runs.folder import RunFolder

__all__ = [
    "INPUT",
    "Artifacts",
    "Carried",
    "Command",
    "Context",
    "Done",
    "Failed",
    "HybridError",
    "Input",
    "Interrupted",
    "Joined",
    "Machine",
    "Many",
    "Outcome",
    "Pipeline",
    "Positional",
    "Queue",
    "Row",
    "Run",
    "RunConfig",
    "RunFolder",
    "RunSession",
    "Secret",
    "Split",
    "Stop",
    "Stream",
    "UsageError",
    "build_config",
    "content_id",
    "load",
    "open_run",
    "plan",
    "stored_as",
]
