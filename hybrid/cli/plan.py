"""`hybrid plan`"""

from hybrid.cli.flags import parse
from hybrid.console import visible
from hybrid.pipelines.planning.replay import PlanConfig, replay


def main(argv: list[str]) -> int:
    description = "Predict a run on other hardware, by replaying its times through the scheduler."
    config = parse(PlanConfig, argv, prog="hybrid plan", description=description)
    print(visible(repr(replay(config))))
    return 0
