"""Everything that `hybrid run rl` and `hybrid.rl.train` can be told."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hybrid.accelerators.selfcheck import Kernels
from hybrid.buckets.urls import Unfetched
from hybrid.errors import UsageError
from hybrid.pipelines import Positional, RunConfig
from hybrid.rl.physics import Backend
from hybrid.rl.presets import Kind, preset_settings
from hybrid.rl.settings import Activation, Algorithm, PPOSettings, Preset, SACSettings, Settings

Device = Literal["auto", "cpu", "cuda", "rocm", "mps", "xpu"]

# Both ends are allowed.
_RANGES: dict[str, tuple[float, float]] = {
    "steps": (1, 2**53),
    "time_limit": (1e-3, math.inf),
    "checkpoint_every": (0.1, math.inf),
    "keep_checkpoints": (0, 1000),
    "collectors": (1, 4096),
    "envs": (1, 65_536),
    "horizon": (1, 65_536),
    "hidden": (1, 8192),
    "channels": (1, 1024),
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
    "learners": (1, 256),
    "critic_hidden": (1, 8192),
    "atoms": (3, 1001),
    "batch": (2, 2**20),
    "update_ratio": (1e-3, 1000),
    "actor_every": (1, 1000),
    "tau": (1e-6, 1),
    "temperature": (1e-9, 100),
    "replay_size": (1, 2**40),
    "warmup": (1, 2**40),
    "action_range": (1e-3, 1e6),
    "n_step": (1, 100),
    "short_episodes": (0, 2**31),
    "noise_hold": (1, 1000),
    "anneal_steps": (0, 2**53),
}
_MOST_LAYERS = 16


@dataclass(frozen=True, kw_only=True)
class RLConfig(RunConfig):
    """A hyperparameter that is left as None comes from the task's preset."""

    task: Positional[str]
    """A Gymnasium id such as Ant-v5 or ALE/Pong-v5; walk, go2-walk, g1-walk, g1-track, arm-push; or FILE.py:Class."""
    algo: Literal["auto", Algorithm] = "auto"
    """ppo is lock-step and repeatable; in the rest, collectors run on. auto is ppo, or for walk fastsac."""
    steps: int | None = None
    """Environment steps, counting those before a resume. By default the preset's, or no end with a time limit."""
    time_limit: float | None = None
    """Stop after this many seconds of training, not counting start-up."""
    target_return: float | None = None
    """Stop once the mean return of the last 50 episodes reaches this."""
    backend: Backend = "mujoco"
    """The physics engine."""
    robot: Path | None = None
    """An MJCF or URDF file: the robot for walk, or one to use in place of another task's own."""
    motion: Path | None = None
    """g1-track: the clip to follow, in CSV or NPZ."""
    terrain: tuple[Literal["slopes", "stairs", "rough", "obstacles", "all"], ...] = ()
    """Walk on generated ground of these kinds, with a height scan and a curriculum."""
    terms: Path | None = None
    """A YAML file of the task's settings. --dry-run lists them."""
    set: tuple[str, ...] = ()
    """One of the task's settings, as in rewards.tracking=2. Repeat it for several."""
    init: Unfetched[Path | None] = None
    """Begin from the networks in this run or checkpoint, as after a change of reward, terrain or rate."""
    keep_checkpoints: int = 3
    """How many of the latest policies to keep in checkpoints/, beside the best."""
    device: Device = "auto"
    """Where the learner runs."""
    preset: Literal["auto", "cpu", "gpu"] = "auto"
    """Which hyperparameters to start from. auto follows the learner's device; a resumed run keeps its own."""
    kernels: Kernels = "auto"
    """tuned: a CUDA graph and TF32, or on a CPU torch.compile. auto picks tuned on a GPU if it agrees with plain."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the hidden layers in training. auto takes bfloat16 where it is faster."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Whether to use torch.compile. auto times it on an accelerator, and leaves it off on a CPU."""
    collectors: int | None = None
    """Processes that share the environments. By default one per core, with at least 16 environments each."""
    inference: Literal["auto", "onnx", "torch"] = "auto"
    """With images: onnx encodes them on the collectors' cores, and torch on the learner's device. auto chooses."""
    learners: int = 1
    """Learners that share each batch and average their gradients. Each takes a GPU if there are any."""
    checkpoint_every: float | None = None
    """Seconds between checkpoints. By default 30, or one for every 4 MB of a larger replay buffer."""

    envs: int | None = None
    """Environments in all."""
    horizon: int | None = None
    """Steps per environment in each rollout."""
    hidden: tuple[int, ...] | None = None
    """Widths of the actor's hidden layers (flashsac: blocks), such as 256,128. In ppo and appo, the critic's too."""
    gamma: float | None = None
    """The discount."""
    learning_rate: float | None = None
    """Adam's rate at the start."""
    max_lag: int | None = None
    """All but ppo: how many rollouts a collector may run ahead of the learner."""

    activation: Activation | None = None
    """ppo, appo: of the hidden layers."""
    channels: tuple[int, ...] | None = None
    """ppo, appo, with images: of the three convolutions, such as 32,64,64."""
    initial_std: float | None = None
    """ppo, appo, with continuous actions: exploration noise at the start."""
    epochs: int | None = None
    """ppo, appo: passes over the samples in each update."""
    minibatches: int | None = None
    """ppo, appo: gradient steps in each pass."""
    lam: float | None = None
    """ppo, appo: the trace decay of GAE and V-trace."""
    clip: float | None = None
    """ppo, appo: how far the probability ratio may move from 1."""
    entropy: float | None = None
    """ppo, appo: the weight of the entropy bonus."""
    target_kl: float | None = None
    """ppo, appo: the KL divergence per update that the learning rate is adapted to. 0 keeps the rate fixed."""
    max_grad_norm: float | None = None
    """ppo, appo: gradients are clipped to this norm."""
    replay: int | None = None
    """appo: how many of the latest rounds of rollouts each update trains on."""

    critic_hidden: tuple[int, ...] | None = None
    """fastsac, flashsac: as --hidden, for each of the two critics."""
    atoms: int | None = None
    """fastsac, flashsac: bins in a critic's histogram of returns."""
    batch: int | None = None
    """fastsac, flashsac: transitions in each gradient step."""
    update_ratio: float | None = None
    """fastsac, flashsac: gradient steps for each step of all the environments."""
    actor_every: int | None = None
    """fastsac, flashsac: the critics' gradient steps for each of the actor's."""
    tau: float | None = None
    """fastsac, flashsac: how far the target critics move towards the critics after each step."""
    temperature: float | None = None
    """fastsac, flashsac: the weight of entropy at the start. It is then learnt."""
    replay_size: int | None = None
    """fastsac, flashsac: transitions in the replay buffer, which is on the learner's device and in checkpoints."""
    warmup: int | None = None
    """fastsac, flashsac: steps with random actions before training starts."""
    action_range: float | None = None
    """fastsac, flashsac: how far actions reach, in halves of their bounds' range, or in units if there is none."""
    n_step: int | None = None
    """fastsac, flashsac: rewards that are summed before bootstrapping from the critics."""
    short_episodes: int | None = None
    """fastsac, flashsac: a time limit in steps for three environments in four, which are not scored. 0 sets none."""
    noise_hold: int | None = None
    """fastsac, flashsac: the most steps for which exploration noise is held."""
    anneal_steps: int | None = None
    """fastsac, flashsac: steps over which the learning rate falls to half, along a cosine. 0 keeps it fixed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "algo", self.algorithm)
        for name, (least, most) in _RANGES.items():
            given = getattr(self, name)
            for value in given if isinstance(given, tuple) else [given]:
                if value is not None and not least <= value <= most:
                    bound = f"at least {least:,}" if value < least else f"at most {most:,}"
                    raise UsageError(f"{_flag(name)} {value}: must be {bound}")
        for name, widths in (("hidden", self.hidden), ("critic_hidden", self.critic_hidden)):
            if widths is not None and not 1 <= len(widths) <= _MOST_LAYERS:
                raise UsageError(f"{_flag(name)}: give from 1 to {_MOST_LAYERS} widths, such as 256,128")
            if widths and self.algo == "flashsac" and len(set(widths)) > 1:
                raise UsageError(f"{_flag(name)}: flashsac's residual blocks all have one width, such as 128,128")
        if self.channels is not None and len(self.channels) != 3:
            raise UsageError("--channels: give three widths, such as 32,64,64")
        self._check_algorithm()
        if self.gpus == 0 and self.device not in ("auto", "cpu"):
            raise UsageError(f"--device {self.device} contradicts --gpus 0: leave out one of them")
        if self.kernels == "plain" and self.compile == "on":
            raise UsageError("--compile on contradicts --kernels plain: leave out one of them")
        if self.learners > 1 and self.executor == "inline":
            raise UsageError(f"--learners {self.learners} needs Ray: leave out --executor inline")
        if self.collectors and self.collectors % self.learners:
            raise UsageError(f"--collectors {self.collectors}: must be a multiple of --learners {self.learners}")

    @property
    def algorithm(self) -> Algorithm:
        return ("fastsac" if self.task == "walk" else "ppo") if self.algo == "auto" else self.algo

    def _check_algorithm(self) -> None:
        """A flag that would have no effect is refused."""
        own, other, owners = PPOSettings, SACSettings, "fastsac and flashsac"
        if self.algo in ("fastsac", "flashsac"):
            own, other, owners = SACSettings, PPOSettings, "ppo and appo"  # type: ignore[assignment]
        for name in sorted(self._given(other).keys() - self._given(own).keys()):
            hint = "; the buffer's size is --replay-size" if name == "replay" else ""
            raise UsageError(f"{_flag(name)} belongs to {owners}, not to --algo {self.algo}{hint}")
        if self.algo == "ppo" and (self.replay not in (None, 1) or self.max_lag):
            raise UsageError("--replay and --max-lag belong to --algo appo: PPO trains on its own latest rollout only")

    def _given(self, kind: type[Settings]) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}
        return {name: value for name, value in values.items() if value is not None}

    def settings(
        self, preset: Preset, cores: int = 1, tuned_as: str | None = None, kind: Kind = "continuous"
    ) -> Settings:
        """The preset, sized for `cores` collecting cores, with this config's overrides applied."""
        defaults = preset_settings(tuned_as or self.task, self.algorithm, preset, cores, self.steps, self.envs, kind)
        endless: dict[str, Any] = {"steps": _RANGES["steps"][1]} if self.time_limit is not None else {}
        settings = dataclasses.replace(defaults, **endless | self._given(type(defaults)))
        for name, count in (("collectors", self.collectors or 1), ("learners", self.learners)):
            if count > settings.envs:
                raise UsageError(f"--{name} {count}: more than the {settings.envs} environments; raise --envs")
        if isinstance(settings, SACSettings) and (settings.batch % self.learners or settings.batch < 2 * self.learners):
            raise UsageError(
                f"--batch {settings.batch}: must give each of {self.learners} learners the same, 2 or more"
            )
        return settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
