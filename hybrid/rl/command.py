"""`hybrid run rl`"""

import math

from hybrid.buckets.urls import named
from hybrid.pipelines import Command
from hybrid.rl.comparison import comparison
from hybrid.rl.config import RLConfig
from hybrid.rl.report import section
from hybrid.rl.training import train


def run(config: RLConfig) -> int:
    training = train(config)
    if config.dry_run:
        return 0
    score = training.episode_return
    outcome = f"mean return {score:,.1f}" if math.isfinite(score) else "no episode has ended yet"
    print(f"{config.task}: {training.steps:,} steps in {training.metrics[-1]['seconds']:,.1f} s, {outcome}")
    print(named(training.policy.path))
    return 0


COMMAND = Command(
    config=RLConfig,
    run=run,
    description="Train a policy, and export it as ONNX.",
    section=section,
    compare=comparison,
    models=["robot"],
    code=["task"],
)
