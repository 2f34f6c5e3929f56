"""The hyperparameters. `RLConfig` documents each one, and the defaults here suit a learner on a CPU."""

from dataclasses import dataclass
from typing import Literal

from hybrid.rl.tasks.task import Shapes

Algorithm = Literal["ppo", "appo", "fastsac", "flashsac"]
Preset = Literal["cpu", "gpu"]
Activation = Literal["tanh", "elu", "relu"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What every algorithm has."""

    steps: int
    envs: int
    horizon: int
    hidden: tuple[int, ...]
    gamma: float
    learning_rate: float
    max_lag: int


@dataclass(frozen=True, kw_only=True)
class PPOSettings(Settings):
    """For PPO and APPO."""

    steps: int = 3_000_000
    envs: int = 64
    horizon: int = 64
    hidden: tuple[int, ...] = (64, 64)
    gamma: float = 0.99
    learning_rate: float = 1e-3
    max_lag: int = 0
    activation: Activation = "tanh"
    channels: tuple[int, ...] = ()
    initial_std: float = 0.5
    epochs: int = 5
    minibatches: int = 4
    lam: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    target_kl: float = 0.02
    max_grad_norm: float = 1.0
    replay: int = 1


@dataclass(frozen=True, kw_only=True)
class SACSettings(Settings):
    """For FastSAC and FlashSAC."""

    steps: int = 1_000_000
    envs: int = 64
    horizon: int = 16
    hidden: tuple[int, ...] = (128, 64)
    gamma: float = 0.97
    learning_rate: float = 3e-3
    max_lag: int = 2
    critic_hidden: tuple[int, ...] = (128, 128)
    atoms: int = 51
    batch: int = 256
    update_ratio: float = 1.0
    actor_every: int = 2
    tau: float = 0.05
    temperature: float = 0.05
    replay_size: int = 250_000
    warmup: int = 8000
    action_range: float = 1.0
    n_step: int = 3
    short_episodes: int = 0
    noise_hold: int = 1
    anneal_steps: int = 0

    def replay_bytes(self, shapes: Shapes) -> int:
        """A transition is two observations, an action, a reward and a discount, all in float32."""
        return 4 * self.replay_size * (2 * shapes.critic_obs_size + shapes.actions.size + 2)
