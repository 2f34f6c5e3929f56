"""Finding the fastest way to compute an update on a device, and checking it against the plain way."""

import dataclasses
import importlib.util
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from hybrid.accelerators.selfcheck import SelfCheck, cause_of, is_out_of_memory, relative_error, require_agreement
from hybrid.rl.arrays import Array
from hybrid.rl.config import RLConfig
from hybrid.rl.frames import Frames
from hybrid.rl.learning import graphs
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.learning.devices import device_name
from hybrid.rl.learning.learner import Mode
from hybrid.rl.policy import Policy
from hybrid.rl.rollout import Rollout, exploration_noise
from hybrid.rl.settings import SACSettings, Settings
from hybrid.rl.tasks.spaces import DiscreteActions, Image
from hybrid.rl.tasks.task import Shapes

TOLERANCE = 0.25
"""The relative error allowed in Adam's first moments after two updates. A missed input or step gives about 1."""

# A speed-up smaller than this could be noise, and does not pay for lost digits or for compiling.
_WORTHWHILE = 1.1
# Narrower networks gain less from bfloat16, and their presets were tuned in float32.
_WIDE = 256
# A learning rate this low keeps rounding errors from making two rehearsals diverge.
_REHEARSAL_RATE = 1e-5


@dataclass(frozen=True)
class Rehearsal:
    gradients: Array
    first_seconds: float
    """Of the first two updates, which compile and capture."""
    seconds: float
    """Of the fastest update after those."""


@dataclass(frozen=True)
class Tuner:
    """Times trial updates (rehearsals) on throwaway learners of the real sizes, so the compiled code is reused."""

    config: RLConfig
    shapes: Shapes
    settings: Settings
    device: str

    def choose(self, warn: Callable[[str], None], restarts: int = 0) -> Mode:
        """Only an accelerator is timed. On a CPU the choice is fixed, so that a seed repeats on a busy machine."""
        config = self.config
        asked = Mode(compiled=config.compile == "on", bfloat16=config.precision == "bfloat16")
        if config.kernels == "plain":
            return asked
        if self.device == "cpu":
            native = torch.cpu.get_capabilities().get("avx512_bf16", False)
            suits = config.precision == "auto" and bool(native) and self._widest() >= _WIDE
            compiled = asked.compiled or (config.kernels == "tuned" and config.compile == "auto")
            return Mode(compiled=compiled, bfloat16=asked.bfloat16 or suits)
        if config.kernels == "tuned":
            return self.fastest(asked, None, warn)
        tools = [bool(importlib.util.find_spec("triton")), bool(shutil.which(os.environ.get("CC") or "cc"))]
        details = [config.precision, config.compile, config.learners, tools, self._sizes()]
        check = SelfCheck(config.algo, device_name(self.device), ["torch"], Path(__file__).parent, details)

        def trial() -> object:
            complaints: list[str] = []
            return vars(self.fastest(asked, self.rehearse(Mode()), complaints.append)), complaints

        mode, complaints = check.outcome(trial, warn, restarts).get("result", (vars(asked), ()))
        for complaint in complaints:
            warn(complaint)
        return Mode(**mode)

    def fastest(self, asked: Mode, plain: Rehearsal | None, warn: Callable[[str], None]) -> Mode:
        """Try each option that is set to auto, and keep it if it is faster and agrees with `plain`.

        Precision comes last: until launch overhead is removed, it hides what bfloat16 gains.
        """

        def seconds(mode: Mode) -> float:
            rehearsal = self.rehearse(mode)
            if plain:
                require_agreement(relative_error([rehearsal.gradients], [plain.gradients]), TOLERANCE)
            return rehearsal.seconds

        config, device = self.config, torch.device(self.device)
        # A team's exchanges go through the host, which a graph cannot replay.
        graph = graphs.can_capture(device) and config.learners == 1
        best = replace(asked, graph=graph, tf32=device.type == "cuda" and config.precision != "float32")
        least = seconds(best)
        for option, setting in (("compiled", config.compile), ("bfloat16", config.precision)):
            if setting == "auto":
                mode = replace(best, **{option: True})
                try:
                    if (taken := seconds(mode)) * _WORTHWHILE < least:
                        best, least = mode, taken
                except Exception as error:  # Old GPUs lack bfloat16, and many machines lack Triton.
                    if is_out_of_memory(error):
                        raise
                    warn(f"training goes on without {Mode(**{option: True})}: {cause_of(error)}")
        return best

    def rehearse(self, mode: Mode, repeats: int = 3) -> Rehearsal:
        """Updates on made-up rollouts, which are the same for every mode."""
        settings, rng = self._rehearsed(), np.random.default_rng(0)
        learner, times = ALGORITHMS[self.config.algorithm](self.shapes, settings, 0, self.device), []
        learner.use(mode)
        # Lowered after construction, since batch normalisation's momentum follows the real rate and is compiled in.
        learner.settings = replace(settings, learning_rate=_REHEARSAL_RATE)
        learner.highest_rate = _REHEARSAL_RATE
        learner.learning_rate.fill_(_REHEARSAL_RATE)

        def update() -> None:
            rollout = made_up_rollout(self.shapes, settings, learner.policy(), rng)
            start = time.perf_counter()
            learner.update([rollout])
            times.append(time.perf_counter() - start)

        # An off-policy learner only stores its first round.
        for _ in range(3 if isinstance(settings, SACSettings) else 2):
            update()
        first, gathered = sum(times), [moment for adam in learner.optimisers for moment in adam.moments["exp_avg"]]
        gradients = torch.cat([moment.flatten() for moment in gathered]).cpu().numpy()
        for _ in range(repeats):
            update()
        return Rehearsal(gradients, first, min(times[-repeats:]))

    def _rehearsed(self) -> Settings:
        """One member's share of the work."""
        settings, learners = self.settings, self.config.learners
        settings = replace(settings, envs=-(-settings.envs // learners))
        if not isinstance(settings, SACSettings):
            return settings
        rows, ratio = settings.envs * settings.horizon, max(settings.update_ratio, 1 / settings.horizon)
        small = {"warmup": 1, "replay_size": 2 * rows}
        return replace(settings, batch=settings.batch // learners, update_ratio=ratio, **small)  # type: ignore[arg-type]

    def _sizes(self) -> object:
        unrelated = ("steps", "anneal_steps", "replay_size", "warmup", "learning_rate")
        settings = {name: value for name, value in dataclasses.asdict(self.settings).items() if name not in unrelated}
        shapes = self.shapes
        spaces = shapes.actions.describe().get("action_choices"), shapes.is_masked, list(map(vars, shapes.images))
        return [shapes.obs_size, shapes.critic_obs_size, shapes.actions.size, *spaces, settings]

    def _widest(self) -> int:
        widths = [*self.settings.hidden, *getattr(self.settings, "critic_hidden", ())]
        # FlashSAC's blocks are four times as wide inside.
        return max(widths) * (4 if self.config.algo == "flashsac" else 1)


def made_up_rollout(shapes: Shapes, settings: Settings, policy: Policy, rng: np.random.Generator) -> Rollout:
    """Random observations, the policy's own actions, and a reward that depends on both."""
    size, actions, count = (settings.horizon, settings.envs), shapes.actions.size, settings.horizon * settings.envs
    obs = rng.standard_normal((size[0] + 1, size[1], shapes.critic_obs_size), np.float32)
    noise, seen = exploration_noise(shapes.actions, count, 1, rng)(), obs[:-1, :, : shapes.obs_size]
    if policy.encoder:
        # A new policy's head is near 0, so its actions hardly depend on the features, and encoding would take long.
        seen = rng.random((*size, len(policy.encoder.dense.bias)), np.float32)
    mask = rng.random((count, shapes.mask_size)) < 0.7 if shapes.is_masked else None
    if mask is not None and isinstance(shapes.actions, DiscreteActions):
        mask[:, shapes.actions.slots[:, 0]] = True
    action, log_prob = policy.explore(seen.reshape(count, -1), noise, mask)
    reward = 1 - np.square(action.reshape(*size, actions)[..., 0] - seen[..., 0]).astype(np.float32)
    ending = rng.integers(50, size=size)
    return Rollout(
        obs=obs,
        action=action.reshape(*size, actions),
        log_prob=log_prob.reshape(size).astype(np.float32),
        reward=reward,
        running_return=2 * reward,
        terminated=ending == 0,
        truncated=ending == 1,
        final_obs=-obs[1:][ending < 2],
        episodes={},
        diverged=0,
        policy_version=0,
        frames=tuple(_made_up_frames(image, ending == 1, rng) for image in shapes.images),
        mask=None if mask is None else mask.reshape(*size, -1),
    )


def _made_up_frames(image: Image, truncated: Array, rng: np.random.Generator) -> Frames:
    steps, envs = truncated.shape
    planes = rng.integers(256, size=(truncated.size, *image.sides), dtype=np.uint8).astype(image.dtype, copy=False)
    index = rng.integers(len(planes), size=(steps + 1, envs, image.planes))
    return Frames(planes, index, planes[index[:-1][truncated]])
