"""The hyperparameters that each task, algorithm and device starts from."""

from typing import Any

from hybrid.rl.settings import Algorithm, PPOSettings, Preset, SACSettings, Settings

_PPO_WALK: dict[str, Any] = {
    "envs": 128,
    "horizon": 32,
    "hidden": (128, 64),
    "gamma": 0.97,
    "lam": 0.9,
    "entropy": 0.003,
}
# With a heavier discount these learn to dive forwards: the speed pays now, and the fall costs only later.
_PPO_BALANCE: dict[str, Any] = {"envs": 32, "horizon": 128, "initial_std": 0.7, "epochs": 8, "entropy": 0.003}

# What each task changes, for a learner on a CPU.
_PPO_TASKS: dict[str, dict[str, Any]] = {
    "InvertedPendulum-v5": {"steps": 100_000, "envs": 32, "horizon": 32, "initial_std": 0.3},
    "HalfCheetah-v5": {"gamma": 0.98, "lam": 0.92, "initial_std": 0.6},
    "Hopper-v5": _PPO_BALANCE | {"steps": 1_000_000, "gamma": 0.997, "lam": 0.97},
    "Walker2d-v5": _PPO_BALANCE | {"gamma": 0.995},
    "Ant-v5": {"gamma": 0.98, "lam": 0.9, "initial_std": 0.3, "epochs": 8, "target_kl": 0.03},
    "Humanoid-v5": {"steps": 10_000_000, "hidden": (128, 128), "gamma": 0.98, "lam": 0.9},
    "quadruped-walk": _PPO_WALK | {"steps": 5_000_000},
    "go2-walk": _PPO_WALK | {"steps": 5_000_000},
    "g1-walk": _PPO_WALK | {"steps": 10_000_000, "gamma": 0.98},
}

# A GPU makes wide networks and large batches cheap. These are UniLab's values.
_PPO_GPU: dict[str, Any] = {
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


# UniLab's values, but for the horizon, the warm-up and the size of replay.
_SAC_GPU: dict[Algorithm, dict[str, Any]] = {
    "fastsac": {
        "envs": 4096,
        "hidden": (512, 256, 128),
        "critic_hidden": (768, 384, 192),
        "batch": 8192,
        "update_ratio": 4.0,
        "actor_every": 4,
        "tau": 0.125,
    },
    "flashsac": {
        "envs": 1024,
        "hidden": (128, 128),
        "critic_hidden": (256, 256),
        "batch": 2048,
        "update_ratio": 2.0,
        "actor_every": 2,
        "tau": 0.01,
    },
}
_SAC_GPU_BOTH: dict[str, Any] = {
    "horizon": 4,
    "gamma": 0.97,
    "learning_rate": 3e-4,
    "atoms": 101,
    "temperature": 0.01,
    "n_step": 1,
    "short_episodes": 0,
    "replay_size": 2_000_000,
    "warmup": 40_000,
}
_SAC_CPU: dict[Algorithm, dict[str, Any]] = {
    "fastsac": {},
    "flashsac": {"hidden": (32,), "critic_hidden": (48,), "temperature": 0.01, "tau": 0.1},
}
# Narrower blocks than these would be narrower than a walking robot's observations.
_FLASHSAC_WALK: dict[str, Any] = {"hidden": (64,), "critic_hidden": (64,), "temperature": 0.005}
# No fall ends these tasks' episodes, so replay would fill with a robot that lies on its back.
_SAC_RUN: dict[str, Any] = {"gamma": 0.98, "short_episodes": 40, "warmup": 30_000}
# A joint's target must reach further from the default pose than one unit, which is 0.25 rad.
_SAC_WALK: dict[str, Any] = {"steps": 2_000_000, "action_range": 1.5, "learning_rate": 2e-3}
_SAC_TASKS: dict[str, dict[str, Any]] = {
    "InvertedPendulum-v5": {
        "steps": 50_000,
        "envs": 32,
        "warmup": 1000,
        "batch": 128,
        "gamma": 0.99,
        "n_step": 5,
        "tau": 0.1,
        "action_range": 0.5,
    },
    "HalfCheetah-v5": _SAC_RUN,
    "Ant-v5": _SAC_RUN,
    "Hopper-v5": {"gamma": 0.99},
    "Walker2d-v5": {"gamma": 0.99},
    "Humanoid-v5": {"steps": 5_000_000, "gamma": 0.99},
    "quadruped-walk": _SAC_WALK,
    "go2-walk": _SAC_WALK,
    "g1-walk": _SAC_WALK | {"steps": 5_000_000},
}


def preset_settings(task: str, algo: Algorithm, preset: Preset) -> Settings:
    return _ppo(task, algo, preset) if algo in ("ppo", "appo") else _sac(task, algo, preset)


def _ppo(task: str, algo: Algorithm, preset: Preset) -> PPOSettings:
    values = dict(_PPO_TASKS.get(task, {}))
    if preset == "gpu":
        values |= _PPO_GPU | {"steps": _GPU_STEPS * values.get("steps", PPOSettings.steps)}
    if algo == "appo":
        values |= _APPO[preset]
    return PPOSettings(**values)


def _sac(task: str, algo: Algorithm, preset: Preset) -> SACSettings:
    values: dict[str, Any] = {"steps": SACSettings.steps} | _SAC_CPU[algo] | _SAC_TASKS.get(task, {})
    if preset == "gpu":
        values |= _SAC_GPU_BOTH | _SAC_GPU[algo] | {"steps": _GPU_STEPS * values["steps"]}
    if algo == "flashsac" and task.endswith("-walk"):
        values |= {"tau": 0.05} if preset == "gpu" else _FLASHSAC_WALK
    if algo == "flashsac":
        values |= {"noise_hold": 16, "anneal_steps": values["steps"]}
    return SACSettings(**values)
