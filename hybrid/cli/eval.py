"""`hybrid eval`"""

from hybrid.cli.flags import parse
from hybrid.rl.evaluation import EvalConfig, evaluate
from hybrid.rl.report import UNITS


def main(argv: list[str]) -> int:
    config = parse(EvalConfig, argv, prog="hybrid eval", description="Score a trained policy, and film it.")
    result = evaluate(**vars(config))
    lines = {
        "task": result.task,
        "episodes": result.episodes,
        "return": f"{result.episode_return:.1f} +/- {result.return_std:.1f}",
        "length": f"{result.episode_length:.0f} steps",
        "survival": f"{result.survival:.0%}",
        **{name.replace("_", " "): f"{value:.3f}{UNITS.get(name, '')}" for name, value in result.measures.items()},
        **({"diverged": result.diverged} if result.diverged else {}),
        **({"video": config.video} if config.video else {}),
    }
    for name, value in lines.items():
        print(f"{name + ':':<{max(16, 2 + max(map(len, lines)))}}{value}")
    return 0
