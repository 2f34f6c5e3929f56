"""The hyperparameters of PPO and APPO, and their presets. `RLConfig` documents each one."""

from dataclasses import dataclass
from typing import Any, Literal

Algorithm = Literal["ppo", "appo"]
Preset = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Settings:
    """The defaults suit PPO with its learner on a CPU."""

    steps: int = 3_000_000
    envs: int = 64
    horizon: int = 64
    hidden: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "elu"] = "tanh"
    initial_std: float = 0.5
    epochs: int = 5
    minibatches: int = 4
    gamma: float = 0.99
    lam: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    learning_rate: float = 1e-3
    target_kl: float = 0.02
    max_grad_norm: float = 1.0
    replay: int = 1
    max_lag: int = 0


_WALK: dict[str, Any] = {"envs": 128, "horizon": 32, "hidden": (128, 64), "gamma": 0.97, "lam": 0.9, "entropy": 0.003}
# With a heavier discount these learn to dive forwards: the speed pays now, and the fall costs only later.
_BALANCE: dict[str, Any] = {"envs": 32, "horizon": 128, "initial_std": 0.7, "epochs": 8, "entropy": 0.003}

# What each task changes, for a learner on a CPU.
_TASKS: dict[str, dict[str, Any]] = {
    "InvertedPendulum-v5": {"steps": 100_000, "envs": 32, "horizon": 32, "initial_std": 0.3},
    "HalfCheetah-v5": {"gamma": 0.98, "lam": 0.92, "initial_std": 0.6},
    "Hopper-v5": _BALANCE | {"steps": 1_000_000, "gamma": 0.997, "lam": 0.97},
    "Walker2d-v5": _BALANCE | {"gamma": 0.995},
    "Ant-v5": {"gamma": 0.98, "lam": 0.9, "initial_std": 0.3, "epochs": 8, "target_kl": 0.03},
    "Humanoid-v5": {"steps": 10_000_000, "hidden": (128, 128), "gamma": 0.98, "lam": 0.9},
    "quadruped-walk": _WALK | {"steps": 5_000_000},
    "go2-walk": _WALK | {"steps": 5_000_000},
    "g1-walk": _WALK | {"steps": 10_000_000, "gamma": 0.98},
}

# A GPU makes wide networks and large batches cheap. These are UniLab's values.
_GPU: dict[str, Any] = {
    "envs": 4096,
    "horizon": 24,
    "hidden": (512, 256, 128),
    "activation": "elu",
    "initial_std": 1.0,
    "gamma": 0.99,
    "lam": 0.95,
    "entropy": 0.01,
    "target_kl": 0.01,
}
_GPU_STEPS = 10
"""Batches that are so much larger learn less from each step, so the default budget is this many times as long."""

_APPO: dict[Preset, dict[str, Any]] = {
    "cpu": {"replay": 3, "max_lag": 1, "epochs": 2, "minibatches": 8},
    "gpu": {"replay": 3, "max_lag": 1, "envs": 2048, "lam": 1.0},
}


def preset_settings(task: str, algo: Algorithm, preset: Preset) -> Settings:
    values = dict(_TASKS.get(task, {}))
    if preset == "gpu":
        values |= _GPU | {"steps": _GPU_STEPS * values.get("steps", Settings.steps)}
    if algo == "appo":
        values |= _APPO[preset]
    return Settings(**values)
