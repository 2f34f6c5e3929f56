"""The hyperparameters that each task, algorithm and device starts from."""

from dataclasses import replace
from typing import Any, Literal

from hybrid.rl.settings import Algorithm, PPOSettings, Preset, SACSettings, Settings
from hybrid.rl.tasks.spaces import DiscreteActions
from hybrid.rl.tasks.task import Shapes

Kind = Literal["continuous", "discrete", "pixels"]

_PPO_KINDS: dict[Kind, dict[str, Any]] = {
    "continuous": {},
    "discrete": {
        "steps": 1_000_000,
        "envs": 32,
        "horizon": 128,
        "epochs": 8,
        "minibatches": 8,
        "entropy": 0.01,
        "target_kl": 0.01,
    },
    # A rate that followed the KL divergence would soar while the encoder still sees nothing, and kill its units.
    "pixels": {
        "envs": 32,
        "horizon": 128,
        "channels": (16, 32, 32),
        "hidden": (256,),
        "activation": "relu",
        "epochs": 2,
        "minibatches": 16,
        "learning_rate": 3e-4,
        "target_kl": 0.0,
        "entropy": 0.01,
        "lam": 0.9,
        "max_grad_norm": 0.5,
    },
}

_PPO_WALK: dict[str, Any] = {
    "envs": 128,
    "horizon": 32,
    "hidden": (128, 64),
    "gamma": 0.97,
    "lam": 0.9,
    "entropy": 0.003,
}
# With a lower gamma, Hopper and Walker2d learn to dive forwards: speed pays now, and the fall costs only later.
_PPO_BALANCE: dict[str, Any] = {"envs": 32, "horizon": 128, "initial_std": 0.7, "epochs": 8, "entropy": 0.003}

# What each task changes.
_PPO_TASKS: dict[str, dict[str, Any]] = {
    "InvertedPendulum-v5": {"steps": 100_000, "envs": 32, "horizon": 32, "initial_std": 0.3},
    "CartPole-v1": {"steps": 150_000},
    "LunarLander-v3": {"gamma": 0.997, "lam": 0.97},
    "HalfCheetah-v5": {"gamma": 0.98, "lam": 0.92, "initial_std": 0.6},
    "Hopper-v5": _PPO_BALANCE | {"steps": 1_000_000, "gamma": 0.997, "lam": 0.97},
    "Walker2d-v5": _PPO_BALANCE | {"gamma": 0.995},
    "Ant-v5": {"gamma": 0.98, "lam": 0.9, "initial_std": 0.3, "epochs": 8, "target_kl": 0.03},
    "Humanoid-v5": {"steps": 10_000_000, "hidden": (128, 128), "gamma": 0.98, "lam": 0.9},
    "quadruped-walk": _PPO_WALK | {"steps": 5_000_000},
    "go2-walk": _PPO_WALK | {"steps": 5_000_000},
    "g1-walk": _PPO_WALK | {"steps": 10_000_000, "gamma": 0.98},
    "walk": _PPO_WALK | {"steps": 5_000_000},
    "g1-track": _PPO_WALK
    | {"steps": 3_000_000, "horizon": 24, "hidden": (128, 64), "gamma": 0.98, "initial_std": 0.3, "entropy": 0.0},
    "arm-push": {
        "steps": 2_000_000,
        "envs": 128,
        "horizon": 32,
        "hidden": (128, 64),
        "gamma": 0.97,
        "initial_std": 0.8,
    },
}

_APPO: dict[str, Any] = {"replay": 3, "max_lag": 1, "epochs": 2, "minibatches": 8}
# Each further round in the ring would be encoded again at every update.
_APPO_PIXELS: dict[str, Any] = {"max_lag": 1}

# A GPU makes wide networks cheap. Their sizes are UniLab's, and checkpoints depend on them.
_PPO_GPU: dict[str, Any] = {"hidden": (512, 256, 128), "activation": "elu"}
# The network of Mnih et al. 2015.
_PIXELS_GPU: dict[str, Any] = {"channels": (32, 64, 64), "hidden": (512,)}
_SAC_GPU: dict[Algorithm, dict[str, Any]] = {
    "fastsac": {"hidden": (512, 256, 128), "critic_hidden": (768, 384, 192), "atoms": 101, "learning_rate": 1e-3},
    "flashsac": {"hidden": (128, 128), "critic_hidden": (256, 256), "atoms": 101, "learning_rate": 1e-3},
}
_MOST_ENVS, _MOST_ENVS_WITH_IMAGES, _MOST_BATCH, _MOST_REPLAY = 4096, 256, 8192, 2_000_000
# Larger rounds learn less from each step, so the default budget grows with them, up to this many times.
_LONGEST_BUDGET = 10
# Scaling up must leave at least this many rounds in the budget, or as many as the `cpu` preset has if that is fewer.
_LEAST_ROUNDS = 500

_SAC_CPU: dict[Algorithm, dict[str, Any]] = {
    "fastsac": {},
    "flashsac": {"hidden": (32,), "critic_hidden": (48,), "temperature": 0.01, "tau": 0.1, "noise_hold": 16},
}
# Narrower blocks than these would be narrower than a walking robot's observations.
_FLASHSAC_WALK: dict[str, Any] = {"hidden": (64,), "critic_hidden": (64,), "temperature": 0.005}
# No fall ends these tasks' episodes, so replay would fill with a robot that lies on its back.
# Holding the exploration noise flips it more often, and FlashSAC may then settle for running on its head.
_SAC_RUN: dict[str, Any] = {"gamma": 0.98, "short_episodes": 40, "warmup": 30_000, "noise_hold": 1}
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
        "action_range": 0.5,
        # With a higher tau or fewer gradient steps, a policy that already balances sometimes drifts off the rail again.
        "tau": 0.02,
        "update_ratio": 2.0,
        "anneal_steps": 50_000,
        "noise_hold": 1,
    },
    "HalfCheetah-v5": _SAC_RUN,
    "Ant-v5": _SAC_RUN,
    "Hopper-v5": {"gamma": 0.99},
    "Walker2d-v5": {"gamma": 0.99},
    "Humanoid-v5": {"steps": 5_000_000, "gamma": 0.99},
    "quadruped-walk": _SAC_WALK,
    "go2-walk": _SAC_WALK,
    "g1-walk": _SAC_WALK | {"steps": 4_000_000},
    "walk": _SAC_WALK | {"steps": 1_500_000},
    "g1-track": _SAC_WALK | {"hidden": (256, 128), "critic_hidden": (256, 128)},
}


def kind_of(shapes: Shapes) -> Kind:
    return "pixels" if shapes.images else "discrete" if isinstance(shapes.actions, DiscreteActions) else "continuous"


def preset_settings(
    task: str,
    algo: Algorithm,
    preset: Preset,
    cores: int = 1,
    steps: int | None = None,
    envs: int | None = None,
    kind: Kind = "continuous",
) -> Settings:
    """`cpu` is a task's own tuning. `gpu` widens the networks, and multiplies the environments by up to `cores`.

    `steps` and `envs` are the user's, if given. The rest is sized to go with them.
    """
    tuned = _ppo(task, algo, preset, kind) if algo in ("ppo", "appo") else _sac(task, algo, preset)
    if preset == "gpu":
        tuned = _scaled(tuned, max(1, envs // tuned.envs) if envs else _scale(tuned, cores, steps))
    if isinstance(tuned, SACSettings) and (algo == "flashsac" or tuned.anneal_steps):
        return replace(tuned, anneal_steps=tuned.steps)
    return tuned


def _scale(tuned: Settings, cores: int, steps: int | None) -> int:
    least_steps = min(tuned.steps, _LEAST_ROUNDS * tuned.envs * tuned.horizon)
    affordable = (steps or _LONGEST_BUDGET * tuned.steps) // least_steps
    most = _MOST_ENVS_WITH_IMAGES if isinstance(tuned, PPOSettings) and tuned.channels else _MOST_ENVS
    return max(1, min(cores, affordable, most // tuned.envs))


def _scaled(tuned: Settings, scale: int) -> Settings:
    """Rounds and batches grow together, so that each sample is trained on as often as before."""
    scaled = replace(tuned, envs=scale * tuned.envs, steps=min(scale, _LONGEST_BUDGET) * tuned.steps)
    if not isinstance(scaled, SACSettings):
        return scaled
    batch, replay_size = min(scale * scaled.batch, _MOST_BATCH), min(scale * scaled.replay_size, _MOST_REPLAY)
    return replace(scaled, batch=batch, replay_size=replay_size, warmup=scale * scaled.warmup)


def _ppo(task: str, algo: Algorithm, preset: Preset, kind: Kind) -> Settings:
    if kind == "pixels":
        own, appo, gpu = {}, _APPO_PIXELS, _PIXELS_GPU
    else:
        own, appo, gpu = _PPO_TASKS.get(task, {}), _APPO, _PPO_GPU
    return PPOSettings(**_PPO_KINDS[kind] | own | (appo if algo == "appo" else {}) | (gpu if preset == "gpu" else {}))


def _sac(task: str, algo: Algorithm, preset: Preset) -> Settings:
    values = _SAC_CPU[algo] | _SAC_TASKS.get(task, {})
    if algo == "flashsac" and task.endswith("walk"):
        values |= _FLASHSAC_WALK
    return SACSettings(**values | (_SAC_GPU[algo] if preset == "gpu" else {}))
