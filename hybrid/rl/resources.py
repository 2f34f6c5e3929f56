"""How a machine's cores and GPUs are shared between the collectors and the learners."""

import math
from dataclasses import dataclass
from typing import Literal

from hybrid.pipelines import Machine
from hybrid.rl.config import RLConfig
from hybrid.rl.settings import Settings
from hybrid.rl.tasks.task import Shapes

# With fewer, a collector spends more time in Python than in physics, or than in drawing and encoding.
_LEAST_ENVS, _LEAST_ENVS_WITH_IMAGES = 16, 4
_MOST_THREADS_OF_CONVOLUTIONS = 16
# Each collector on a GPU costs it a context, of some 500 MB, and time to switch to it. So they are few, with threads.
_THREADS_ON_GPU, _MOST_ON_GPU = 4, 8
# All the collectors together fit beside any one learner, and two learners never fit on one GPU.
_COLLECTORS_SHARE, _LEARNER_SHARE = 0.25, 0.75


@dataclass(frozen=True)
class Collectors:
    count: int
    inference: Literal["onnx", "torch"] = "onnx"
    """What runs an encoder."""
    threads: int = 1
    gpus: float = 0
    """This and `threads` are for each collector."""


def learner_gpus(config: RLConfig, collectors: Collectors) -> float:
    """`--gpus N` sets a GPU aside even for a learner that is told not to use it."""
    return _LEARNER_SHARE if collectors.gpus else int(config.device not in ("cpu", "mps") or bool(config.gpus))


def learner_threads(config: RLConfig, has_images: bool, machine: Machine) -> int:
    if not has_images or _trains_on_gpu(config, machine):
        return max(1, min(8, machine.cpus // 4 // config.learners))
    # Convolutions are most of the work, and PPO's collectors rest while it learns.
    cores = machine.cpus if config.algo == "ppo" else 3 * machine.cpus // 4
    largest_node = max(node.cpus or machine.cpus for node in machine.nodes)
    return max(1, min(_MOST_THREADS_OF_CONVOLUTIONS, cores // config.learners, largest_node))


def collecting_cores(config: RLConfig, machine: Machine) -> int:
    if config.collectors:
        return config.collectors
    # An off-policy learner is never idle, so a collector that shared its core would slow it down.
    is_off_policy = config.algo in ("fastsac", "flashsac")
    return max(1, machine.cpus - is_off_policy * config.learners * learner_threads(config, False, machine))


def plan_collectors(
    config: RLConfig, settings: Settings, shapes: Shapes, is_threaded: bool, machine: Machine
) -> Collectors:
    """Their number is a multiple of the number of learners, so that every round can be dealt evenly."""
    least = _LEAST_ENVS_WITH_IMAGES if shapes.images else _LEAST_ENVS
    wanted = min(collecting_cores(config, machine), settings.envs // least)
    has_gpu = _trains_on_gpu(config, machine)
    # An env that steps in Python costs far more than its encoding, and a cluster's other nodes may have no GPU.
    suits_gpu = has_gpu and is_threaded and len(machine.nodes) == 1
    is_torch = config.inference == "torch" or (config.inference == "auto" and suits_gpu)
    if is_torch and has_gpu and is_threaded:
        wanted = min(wanted, math.ceil(machine.cpus / _THREADS_ON_GPU), _MOST_ON_GPU)
    count = config.collectors or max(1, wanted // config.learners) * config.learners
    threads = max(1, min(machine.cpus, settings.envs) // count) if is_threaded and len(machine.nodes) == 1 else 1
    # Ray counts resources in ten-thousandths.
    share = max(1, int(_COLLECTORS_SHARE / count * 1e4)) / 1e4 if is_torch and has_gpu else 0
    return Collectors(count, "torch" if is_torch else "onnx", threads, share)


def _trains_on_gpu(config: RLConfig, machine: Machine) -> bool:
    return bool(machine.gpus) and config.device not in ("cpu", "mps")
