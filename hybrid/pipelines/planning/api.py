"""`plan`, which imports the simulator only when it is called. Every worker imports it, and none of them plans."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybrid.pipelines.planning.prediction import Prediction
from hybrid.runs.config import build_config


def plan(run: str | Path, **options: Any) -> Prediction:
    """Predict a recorded run on other hardware.

    Args:
        run: A run folder.
        options: The flags of `hybrid plan`: `cpus`, `gpus`, `items`, `gpu_speedup`, and `replicas` as a dict.

    >>> from hybrid.pipelines import Pipeline
    >>> pipeline = Pipeline("sort").stage(lambda batch: [sorted(text) for text in batch], "sort", replicas="auto")
    >>> sample = pipeline.run(map(str, range(100)), out="runs/sample", executor="inline", quiet=True)
    >>> list(plan(sample.folder, cpus=64, items=10_000).stages)
    ['sort']
    """
    from hybrid.pipelines.planning.replay import PlanConfig, replay

    if isinstance(options.get("replicas"), Mapping):
        options["replicas"] = [f"{name}={count}" for name, count in options["replicas"].items()]
    return replay(build_config(PlanConfig, {"run": run, **options}))
