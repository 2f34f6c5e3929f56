"""The four learners, with the walking task's presets, on made-up rollouts."""

import gc
import resource
import sys
from functools import partial

import numpy as np
import torch

from hybrid.accelerators.selfcheck import relative_error
from hybrid.bench.measures import Busy, Kernel, Setup, Timing, busy
from hybrid.cluster.machine import local_machine
from hybrid.rl import ActionSpace, RLConfig, train
from hybrid.rl.learning import graphs
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.learning.devices import choose_device
from hybrid.rl.learning.learner import Mode
from hybrid.rl.learning.tuning import TOLERANCE, Rehearsal, Tuner
from hybrid.rl.resources import collecting_cores
from hybrid.rl.settings import Algorithm
from hybrid.rl.tasks.task import Shapes

_TASK = "quadruped-walk"
# About a quadruped's, so that the learners need no physics.
_SHAPES = Shapes(48, 60, ActionSpace.between(-np.ones(12), np.ones(12)))


def _learner(algo: Algorithm, setup: Setup) -> Kernel:
    config = RLConfig(task=_TASK, algo=algo, gpus=int(setup.on_gpu))
    device = choose_device(config, granted_gpu=setup.on_gpu)
    settings = config.settings("gpu" if setup.on_gpu else "cpu", collecting_cores(config, local_machine(gpus=0)))
    tuner, mode = Tuner(config, _SHAPES, settings, device), Mode(compiled=True)
    if setup.on_gpu:
        mode = Mode(
            graphs.can_capture(torch.device(device)), True, device == "cuda", torch.cuda.is_bf16_supported(False)
        )
    else:
        torch.set_num_threads(1)

    def measured(mode: Mode) -> tuple[Rehearsal, Timing]:
        if setup.on_gpu:
            gc.collect()
            torch.accelerator.reset_peak_memory_stats()
        rehearsal = tuner.rehearse(mode, repeats=10)
        # A CPU has only the whole process's peak.
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.accelerator.max_memory_allocated() if setup.on_gpu else resident
        start_up = max(rehearsal.first_seconds - 2 * rehearsal.seconds, 0)
        return rehearsal, Timing(1 / rehearsal.seconds, start_up, peak)

    (theirs, plain), (ours, tuned) = measured(Mode()), measured(mode)
    error, case = relative_error([ours.gradients], [theirs.gradients]), f"{settings.envs:,} × {settings.horizon} steps"
    return Kernel(case, "updates", plain, tuned, error, TOLERANCE, f"tuned: {mode}")


def _pipeline(setup: Setup) -> Busy:
    options = setup.run_options("rl")
    train(_TASK, algo="fastsac", compile="off", warmup=1, time_limit=10, **options)
    return busy(f"fastsac on {_TASK}", options["out"], "learn")


SECTIONS = {**{str(algo): partial(_learner, algo) for algo in ALGORITHMS}, "pipeline": _pipeline}
