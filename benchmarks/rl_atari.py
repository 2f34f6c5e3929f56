"""Discrete actions and Atari, against Stable-Baselines3 and EnvPool.

    python benchmarks/rl_atari.py emulators training    # speed: needs an idle machine and the bench extra
    python benchmarks/rl_atari.py discrete pong         # scores. Runs in --out are resumed.

Every trainer gets all the cores, the same network, and Pong with sticky actions. Rates leave out start-up.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import torch
from rl_races import gymnasium_return, onnx_actor
from torch import nn

from hybrid.rl import train
from hybrid.rl.presets import preset_settings
from hybrid.rl.tasks.catalogue import find_task
from hybrid.rl.tasks.environments import Environments

PONG, CORES, ROUNDS = "ALE/Pong-v5", os.cpu_count(), 4
OURS = preset_settings(PONG, "ppo", "cpu", kind="pixels")
NETWORKS = {"cpu preset's": (OURS.channels, OURS.hidden[0]), "Nature's": ((32, 64, 64), 512)}
# Environments, steps of each, epochs and minibatches. The usual ones are those of RL Baselines3 Zoo and CleanRL.
USUAL, SAME = (8, 128, 4, 4), (OURS.envs, OURS.horizon, OURS.epochs, OURS.minibatches)


def pool(count, threads):
    import envpool

    return envpool.make_gymnasium("Pong-v5", num_envs=count, num_threads=threads, repeat_action_probability=0.25)


def emulators(_):
    rng, theirs = np.random.default_rng(0), pool(32, threads=1)
    theirs.reset()
    contenders = {"hybrid, on ale-py": Environments(find_task(PONG).open(32, rng)), "EnvPool": theirs}
    rates = {name: [] for name in contenders}
    for name, envs in [*contenders.items()] * 5:
        start = time.perf_counter()
        for _ in range(50):
            envs.step(rng.integers(6, size=32))
        rates[name].append(50 * 32 / (time.perf_counter() - start))
    print("; ".join(f"{name}: {statistics.median(values):,.0f} steps/s" for name, values in rates.items()))


def encoder(channels, width):
    layers = zip((4, *channels), channels, (8, 4, 3), (4, 2, 1), strict=False)
    convolutions = [module for layer in layers for module in (nn.Conv2d(*layer), nn.ReLU())]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(49 * channels[-1], width), nn.ReLU())


def our_rate(channels, width):
    options = {"channels": channels, "hidden": (width,), "steps": (1 + ROUNDS) * OURS.envs * OURS.horizon}
    with tempfile.TemporaryDirectory() as out:
        first, *_, last = train(PONG, out=out, quiet=True, gpus=0, **options).metrics
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def timed(update, steps):
    update()
    start, rounds = time.perf_counter(), 4096 // steps
    for _ in range(rounds):
        update()
    return rounds * steps / (time.perf_counter() - start)


def baselines_rate(channels, width, envs, horizon, epochs, minibatches):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import VecFrameStack

    class Features(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, width)
            self.layers = encoder(channels, width)

        def forward(self, obs):
            return self.layers(obs)

    env = VecFrameStack(make_atari_env(PONG, envs, env_kwargs={"frameskip": 1}), 4)
    sizes = {"n_steps": horizon, "n_epochs": epochs, "batch_size": envs * horizon // minibatches}
    model = PPO("CnnPolicy", env, policy_kwargs={"features_extractor_class": Features, "net_arch": []}, **sizes)
    return timed(lambda: model.learn(envs * horizon, reset_num_timesteps=False), envs * horizon)


def plain_rate(channels, width, envs, horizon, epochs, minibatches):
    """PPO in one process, as it is usually written for EnvPool."""
    env, network = pool(envs, CORES), nn.Sequential(encoder(channels, width), nn.Linear(width, 6 + 1))
    adam, frames = torch.optim.Adam(network.parameters(), 2.5e-4), torch.zeros(horizon + 1, envs, 4, 84, 84).byte()
    frames[-1] = torch.as_tensor(env.reset()[0])

    def heads(obs):
        outputs = network(obs / 255)
        return torch.distributions.Categorical(logits=outputs[:, :6]), outputs[:, 6]

    @torch.no_grad()
    def collect():
        frames[0], steps = frames[-1], []
        for step in range(horizon):
            policy, value = heads(frames[step])
            obs, reward, ended, _, _ = env.step((action := policy.sample()).numpy())
            frames[step + 1] = torch.as_tensor(obs)
            steps.append((action, policy.log_prob(action), value, torch.tensor(reward), 0.99 * torch.tensor(~ended)))
        actions, log_probs, values, rewards, discounts = map(torch.stack, zip(*steps, strict=True))
        advantages = rewards + discounts * torch.cat([values[1:], heads(frames[-1])[1][None]]) - values
        for step in reversed(range(horizon - 1)):
            advantages[step] += 0.95 * discounts[step] * advantages[step + 1]
        return [column.flatten(0, 1) for column in (frames[:-1], actions, log_probs, advantages, advantages + values)]

    def update():
        columns = collect()
        for rows in [rows for _ in range(epochs) for rows in torch.randperm(envs * horizon).chunk(minibatches)]:
            obs, action, log_prob, advantage, target = (column[rows] for column in columns)
            policy, value = heads(obs)
            ratio, advantage = (
                (policy.log_prob(action) - log_prob).exp(),
                nn.functional.layer_norm(advantage, rows.shape),
            )
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage) + 0.01 * policy.entropy()
            adam.zero_grad()
            (0.5 * (value - target).square() - gain).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            adam.step()

    return timed(update, envs * horizon)


def training(_):
    for name, network in NETWORKS.items():
        print(f"{name} network: hybrid {(ours := our_rate(*network)):,.0f} steps/s")
        torch.set_num_threads(CORES)
        for peer, rate in (("Stable-Baselines3", baselines_rate), ("a plain loop on EnvPool", plain_rate)):
            for label, sizes in (("the usual", USUAL), ("our", SAME)):
                print(f"  {peer}, {label} settings: {(theirs := rate(*network, *sizes)):,.0f} ({ours / theirs:.2f}x)")


def trained(arguments, task, seed):
    out = arguments.out / f"{task.removeprefix('ALE/')}-{seed}"
    result = train(task, out=out, seed=seed, steps=arguments.steps, executor="inline", cpus=1, gpus=0, quiet=True)
    print(f"{out.name}: {result.steps:,} steps in {result.metrics[-1]['seconds']:.0f} s", end=", ")
    return onnx_actor(result.policy.path)


def discrete(arguments):
    for task in ("CartPole-v1", "LunarLander-v3"):
        for seed in arguments.seeds:
            print(f"return {gymnasium_return(trained(arguments, task, seed), task, episodes=100):.0f}")


def pong(arguments):
    def make():
        game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(PONG, frameskip=1))
        return gymnasium.wrappers.FrameStackObservation(game, 4)

    gymnasium.register("WrappedPong-v0", make, disable_env_checker=True)
    print(f"score {gymnasium_return(trained(arguments, PONG, arguments.seeds[0]), 'WrappedPong-v0', episodes=20):.1f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (emulators, training, discrete, pong)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--steps", type=int, help="by default the preset's")
    parser.add_argument("--out", type=Path, default=Path("runs/atari-benchmark"))
    parsed = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    gymnasium.register_envs(ale_py)
    for chosen in parsed.parts:
        parts[chosen](parsed)
