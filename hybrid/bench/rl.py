"""The four learners with the walking task's presets, and the encoder of Atari's, on made-up rollouts."""

import gc
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hybrid.accelerators.selfcheck import relative_error
from hybrid.bench.measures import Busy, Kernel, Setup, Timing, busy, seconds_per_call
from hybrid.cluster.machine import local_machine
from hybrid.rl import ActionSpace, DiscreteActions, RLConfig, train
from hybrid.rl.arrays import Array
from hybrid.rl.encoder import Encoder, OnnxRuntime, Runtime
from hybrid.rl.learning import graphs
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.learning.devices import choose_device, device_name
from hybrid.rl.learning.inference import TorchRuntime
from hybrid.rl.learning.learner import Mode
from hybrid.rl.learning.tuning import TOLERANCE, Rehearsal, Tuner
from hybrid.rl.presets import kind_of
from hybrid.rl.resources import collecting_cores
from hybrid.rl.settings import Algorithm, Settings
from hybrid.rl.tasks.spaces import Image
from hybrid.rl.tasks.task import Shapes

_TASK = "quadruped-walk"
# About a quadruped's, so that the learners need no physics.
_SHAPES = Shapes(48, 60, ActionSpace.between(-np.ones(12), np.ones(12)))
_ATARI = Shapes(0, 0, DiscreteActions(6), images=(Image("obs", (4, 84, 84), "uint8"),))
_ENVS_IN_A_GROUP = 32


def _settings(config: RLConfig, shapes: Shapes, setup: Setup) -> Settings:
    cores = collecting_cores(config, local_machine(gpus=0))
    return config.settings("gpu" if setup.on_gpu else "cpu", cores, kind=kind_of(shapes))


def _peak_bytes(setup: Setup) -> int:
    """A CPU has only the whole process's peak."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return torch.accelerator.max_memory_allocated() if setup.on_gpu else resident


def _learner(algo: Algorithm, shapes: Shapes, setup: Setup) -> Kernel:
    config = RLConfig(task=_TASK, algo=algo, gpus=int(setup.on_gpu))
    device = choose_device(config, granted_gpu=setup.on_gpu)
    settings = _settings(config, shapes, setup)
    if shapes.images and not setup.on_gpu:
        settings = replace(settings, horizon=settings.horizon // 8, minibatches=2)  # type: ignore[call-arg]
    tuner, mode = Tuner(config, shapes, settings, device), Mode(compiled=True)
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
        start_up = max(rehearsal.first_seconds - 2 * rehearsal.seconds, 0)
        return rehearsal, Timing(1 / rehearsal.seconds, start_up, _peak_bytes(setup))

    (theirs, plain), (ours, tuned) = measured(Mode()), measured(mode)
    error, case = relative_error([ours.gradients], [theirs.gradients]), f"{settings.envs:,} × {settings.horizon} steps"
    return Kernel(case, "updates", plain, tuned, error, TOLERANCE, f"tuned: {mode}")


def _inference(setup: Setup) -> Kernel:
    config = RLConfig(task=_TASK, gpus=int(setup.on_gpu))
    device = choose_device(config, granted_gpu=setup.on_gpu)
    torch.set_num_threads(1)
    encoder = ALGORITHMS["ppo"](_ATARI, replace(_settings(config, _ATARI, setup), envs=1), 0).policy().encoder
    assert encoder
    groups = np.random.default_rng(0).integers(256, size=(2, _ENVS_IN_A_GROUP, *_ATARI.images[0].shape), dtype=np.uint8)

    def measured(make: Callable[[Encoder], Runtime]) -> tuple[list[Array], Timing]:
        def both() -> list[Array]:
            waits = [runtime.launch(np.zeros((len(images), 0), np.float32), {"obs": images}) for images in groups]
            return [wait() for wait in waits]

        start = time.perf_counter()
        runtime = make(encoder)
        features, start_up = both(), time.perf_counter() - start
        return features, Timing(2 * _ENVS_IN_A_GROUP / seconds_per_call(both), start_up, _peak_bytes(setup))

    (theirs, plain), (ours, tuned) = measured(OnnxRuntime), measured(partial(TorchRuntime, device=device))
    note = f"plain: ONNX Runtime on one core; tuned: torch on {device_name(device)}"
    return Kernel(f"2 groups of {_ENVS_IN_A_GROUP}", "images", plain, tuned, relative_error(ours, theirs), 1e-2, note)


def _pipeline(setup: Setup) -> Busy:
    options = setup.run_options("rl")
    train(_TASK, algo="fastsac", compile="off", warmup=1, time_limit=10, **options)
    return busy(f"fastsac on {_TASK}", options["out"], "learn")


SECTIONS = {
    **{str(algo): partial(_learner, algo, _SHAPES) for algo in ALGORITHMS},
    "pixels": partial(_learner, "ppo", _ATARI),
    "inference": _inference,
    "pipeline": _pipeline,
}
