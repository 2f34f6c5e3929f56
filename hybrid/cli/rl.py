"""`hybrid run rl`"""

import math

from hybrid.cli.flags import parse
from hybrid.rl import RLConfig, train


def main(argv: list[str]) -> int:
    config = parse(RLConfig, argv, prog="hybrid run rl", description="Train a policy, and export it as ONNX.")
    training = train(config)
    score = training.episode_return
    outcome = f"mean return {score:,.1f}" if math.isfinite(score) else "no episode has ended yet"
    print(f"{config.task}: {training.steps:,} steps in {training.metrics[-1]['seconds']:,.1f} s, {outcome}")
    print(training.policy.path)
    return 0
