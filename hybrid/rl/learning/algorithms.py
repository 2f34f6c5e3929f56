"""The learner for each `--algo`."""

from collections.abc import Callable

from hybrid.rl.learning.appo import APPO
from hybrid.rl.learning.fastsac import FastSAC
from hybrid.rl.learning.flashsac import FlashSAC
from hybrid.rl.learning.learner import Learner
from hybrid.rl.learning.ppo import PPO
from hybrid.rl.settings import Algorithm

ALGORITHMS: dict[Algorithm, Callable[..., Learner]] = {
    "ppo": PPO,
    "appo": APPO,
    "fastsac": FastSAC,
    "flashsac": FlashSAC,
}
