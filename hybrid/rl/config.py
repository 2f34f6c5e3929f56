"""Everything that `hybrid run rl` and `hybrid.rl.train` can be told."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hybrid.errors import UsageError
from hybrid.rl.physics import Backend
from hybrid.rl.settings import Algorithm, Preset, Settings, preset_settings
from hybrid.runs.config import Positional, RunConfig

Device = Literal["auto", "cpu", "cuda", "rocm", "mps", "xpu"]

# Both ends are allowed.
_RANGES: dict[str, tuple[float, float]] = {
    "steps": (1, 2**53),
    "time_limit": (1e-3, math.inf),
    "checkpoint_every": (0.1, math.inf),
    "collectors": (1, 4096),
    "envs": (1, 65_536),
    "horizon": (1, 65_536),
    "hidden": (1, 8192),
    "initial_std": (1e-3, 100),
    "epochs": (1, 1000),
    "minibatches": (1, 65_536),
    "gamma": (0, 1),
    "lam": (0, 1),
    "clip": (1e-3, 100),
    "entropy": (0, 100),
    "learning_rate": (1e-9, 1),
    "target_kl": (0, 100),
    "max_grad_norm": (1e-6, math.inf),
    "replay": (1, 100),
    "max_lag": (0, 100),
}
_MOST_LAYERS = 16


@dataclass(frozen=True, kw_only=True)
class RLConfig(RunConfig):
    """A hyperparameter that is left as None comes from the task's preset."""

    task: Positional[str]
    """A Gymnasium id such as HalfCheetah-v5; go2-walk, g1-walk or quadruped-walk; or your own FILE.py:Class."""
    algo: Algorithm = "ppo"
    """ppo is lock-step and repeatable. In appo, collectors run on while the learner trains."""
    steps: int | None = None
    """Environment steps, counting those before a resume. By default the preset's, or no end with a time limit."""
    time_limit: float | None = None
    """Stop after this many seconds of training, not counting start-up."""
    target_return: float | None = None
    """Stop once the mean return of the last 50 episodes reaches this."""
    backend: Backend = "mujoco"
    """The physics engine."""
    robot: Path | None = None
    """An MJCF file to use in place of a walking task's own robot."""
    device: Device = "auto"
    """Where the learner runs."""
    preset: Literal["auto", "cpu", "gpu"] = "auto"
    """Which hyperparameters to start from. auto follows the learner's device; a resumed run keeps its own."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the hidden layers in training. auto takes bfloat16 where it is faster."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Whether to use torch.compile. auto times it on an accelerator, and leaves it off on a CPU."""
    collectors: int | None = None
    """Processes that share the environments. By default one per core, with at least 16 environments each."""
    checkpoint_every: float = 30.0
    """Seconds between checkpoints."""

    envs: int | None = None
    """Environments in all."""
    horizon: int | None = None
    """Steps per environment in each rollout."""
    hidden: tuple[int, ...] | None = None
    """Widths of the actor's and the critic's hidden layers, such as 256,128."""
    activation: Literal["tanh", "elu"] | None = None
    """Of the hidden layers."""
    initial_std: float | None = None
    """Exploration noise at the start."""
    epochs: int | None = None
    """Passes over the samples in each update."""
    minibatches: int | None = None
    """Gradient steps in each pass."""
    gamma: float | None = None
    """The discount."""
    lam: float | None = None
    """The trace decay of GAE and V-trace."""
    clip: float | None = None
    """How far the probability ratio may move from 1."""
    entropy: float | None = None
    """The weight of the entropy bonus."""
    learning_rate: float | None = None
    """Adam's rate at the start."""
    target_kl: float | None = None
    """The KL divergence per update that the learning rate is adapted to. 0 keeps the rate fixed."""
    max_grad_norm: float | None = None
    """Gradients are clipped to this norm."""
    replay: int | None = None
    """appo: how many of the latest rounds of rollouts each update trains on."""
    max_lag: int | None = None
    """appo: how many rollouts a collector may run ahead of the learner."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (least, most) in _RANGES.items():
            given = getattr(self, name)
            for value in given if isinstance(given, tuple) else [given]:
                if value is not None and not least <= value <= most:
                    bound = f"at least {least:,}" if value < least else f"at most {most:,}"
                    raise UsageError(f"--{name.replace('_', '-')} {value}: must be {bound}")
        if self.hidden is not None and not 1 <= len(self.hidden) <= _MOST_LAYERS:
            raise UsageError(f"--hidden: give from 1 to {_MOST_LAYERS} widths, such as 256,128")
        if self.algo == "ppo" and (self.replay not in (None, 1) or self.max_lag):
            raise UsageError("--replay and --max-lag belong to --algo appo: PPO trains on its own latest rollout only")
        if self.gpus == 0 and self.device not in ("auto", "cpu"):
            raise UsageError(f"--device {self.device} contradicts --gpus 0: leave out one of them")

    def settings(self, preset: Preset) -> Settings:
        """The preset, with whatever this config overrides."""
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Settings)}
        overrides = {name: value for name, value in given.items() if value is not None}
        if self.time_limit is not None:
            overrides.setdefault("steps", _RANGES["steps"][1])
        settings = dataclasses.replace(preset_settings(self.task, self.algo, preset), **overrides)
        if settings.minibatches > settings.envs * settings.horizon:
            raise UsageError(
                f"--minibatches {settings.minibatches}: more than the {settings.envs} × {settings.horizon} samples "
                "that --envs and --horizon give"
            )
        if self.collectors and self.collectors > settings.envs:
            raise UsageError(
                f"--collectors {self.collectors}: more than the {settings.envs} environments; raise --envs"
            )
        return settings
