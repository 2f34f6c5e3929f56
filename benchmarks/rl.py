"""RL against its peers, all in one run on one machine.

    python benchmarks/rl.py envs training overlap             # speed: needs an idle machine and the bench extra
    python benchmarks/rl.py learning presets                  # return within a budget of steps
    python benchmarks/rl.py sac peer                          # wall time to a good policy: needs an idle machine too
    python benchmarks/rl.py unilab --unilab ENV/bin/python --robots FOLDER  # CPU time until Go2 walks, on Linux

FOLDER holds unitree_go2/scene.xml. Without it the robot is downloaded.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import mujoco.batch
import numpy as np
import torch
from rl_races import CHEETAH, gymnasium_return, onnx_actor, peer, sac, spread
from rl_unilab import unilab

from hybrid.rl import train
from hybrid.rl.learning.algorithms import ALGORITHMS
from hybrid.rl.learning.appo import APPO
from hybrid.rl.presets import preset_settings
from hybrid.rl.rollout import Collector
from hybrid.rl.tasks.catalogue import find_task, inspect_task
from hybrid.rl.tasks.environments import Environments


def rate(function, steps_per_call, seconds):
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        function()
        calls += 1
    return calls * steps_per_call / (time.perf_counter() - start)


def median_rates(functions, steps_per_call, seconds, rounds=5):
    """Contenders take turns, so that a slow spell of the machine falls on all of them."""
    table = [
        {name: rate(one, steps_per_call, seconds / rounds) for name, one in functions.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(row[name] for row in table) for name in functions}


def envs(_):
    """Steps per second of 64 environments under random actions, on one thread."""
    for name in (CHEETAH, "Ant-v5"):
        rates = median_rates(contenders(name, 64), 64, seconds=8)
        ratios = ", ".join(
            f"{peer} {rates[peer]:,.0f} ({rates['hybrid'] / rates[peer]:.2f}x)" for peer in list(rates)[1:]
        )
        print(f"{name}: hybrid {rates['hybrid']:,.0f} steps/s; {ratios}")


def contenders(name, count):
    import envpool

    rng = np.random.default_rng(0)
    ours = Environments(find_task(name).open(count, rng))
    model, substeps = ours.task.sim.model, ours.task.substeps
    pool = envpool.make_gymnasium(name, num_envs=count, num_threads=1)
    pool.reset()
    datas = [mujoco.MjData(model) for _ in range(count)]

    def actions():
        return rng.uniform(-1, 1, (count, model.nu))

    def raw():
        for data, action in zip(datas, actions(), strict=True):
            data.ctrl = action
            mujoco.mj_step(model, data, substeps)

    batch = mujoco.batch.Batch(model, count, nthread=1)

    def batched():
        batch.ctrl = actions()
        batch.step(nstep=substeps)

    return {
        "hybrid": lambda: ours.step(actions()),
        "mj_step": raw,
        "mujoco.batch": batched,
        "EnvPool": lambda: pool.step(actions()),
    }


def steady_rate(result):
    """Steps per second after the first tenth of the run."""
    first, last = result.metrics[len(result.metrics) // 10], result.metrics[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def our_rate(seconds=20, **options):
    with tempfile.TemporaryDirectory() as out:
        return steady_rate(train(CHEETAH, time_limit=seconds, out=out, quiet=True, gpus=0, **options))


def peer_rate(same_settings, threads):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(threads)
    if same_settings:
        ours = preset_settings(CHEETAH, "ppo", "cpu")
        model = PPO(
            "MlpPolicy",
            VecNormalize(make_vec_env(CHEETAH, ours.envs)),
            n_steps=ours.horizon,
            batch_size=ours.envs * ours.horizon // ours.minibatches,
            n_epochs=ours.epochs,
            learning_rate=ours.learning_rate,
            gamma=ours.gamma,
            gae_lambda=ours.lam,
            policy_kwargs={"net_arch": list(ours.hidden), "log_std_init": np.log(ours.initial_std)},
            device="cpu",
        )
    else:
        model = PPO("MlpPolicy", CHEETAH, device="cpu")
    steps = model.n_steps * model.n_envs
    model.learn(steps)
    return rate(lambda: model.learn(steps, reset_num_timesteps=False), steps, seconds=10)


def training(_):
    """HalfCheetah training steps per second with every core, leaving out start-up on both sides."""
    ours = {algo: our_rate(algo=algo) for algo in ("ppo", "appo")}
    print(", ".join(f"hybrid {algo} {value:,.0f} steps/s" for algo, value in ours.items()))
    for label, same_settings in (("defaults", False), ("our settings", True)):
        peer = max(peer_rate(same_settings, threads) for threads in {1, os.cpu_count()})
        print(f"Stable-Baselines3 PPO, {label}: {peer:,.0f} steps/s ({max(ours.values()) / peer:.1f}x)")


def stages_alone(updates):
    """Physics costs more or less as the gait changes, so the stages are timed along a real learning curve."""
    torch.set_num_threads(1)
    source, settings, rng = find_task(CHEETAH), preset_settings(CHEETAH, "appo", "cpu"), np.random.default_rng(0)
    collector = Collector(Environments(source.open(settings.envs, rng)), settings, rng)
    learner = APPO(inspect_task(source)[0], settings, 0)
    seconds = {"collect": [], "learn": []}
    for _ in range(updates):
        start = time.perf_counter()
        fresh = collector.collect(learner.policy(), 0)
        middle = time.perf_counter()
        learner.update([fresh])
        seconds["collect"].append(middle - start)
        seconds["learn"].append(time.perf_counter() - middle)
    return {name: fresh.reward.size / statistics.mean(times[updates // 10 :]) for name, times in seconds.items()}


def overlap(_):
    """APPO with one thread per stage, against each stage alone and against no overlap. The machine drifts: 3 rounds."""
    settings, updates = preset_settings(CHEETAH, "appo", "cpu"), 70
    options = {"algo": "appo", "collectors": 1, "steps": updates * settings.envs * settings.horizon, "seconds": None}
    rounds = []
    for _ in range(3):
        alone, piped = stages_alone(updates), our_rate(**options)
        rounds.append((piped / min(alone.values()), piped))
        print(f"alone: collect {alone['collect']:,.0f}, learn {alone['learn']:,.0f} steps/s; together {piped:,.0f}")
    share, piped = statistics.median(rounds)
    inline = our_rate(**options, executor="inline")
    print(f"APPO: {share:.0%} of its slowest stage; {piped / inline:.2f}x inline's {inline:,.0f} steps/s")


# Task, algorithm, the budget of steps, and the training return at which a run may stop early.
GYMNASIUM_RUNS = [
    (CHEETAH, "ppo", 3_000_000, 4800),
    (CHEETAH, "appo", 3_000_000, 4800),
    ("Hopper-v5", "ppo", 5_000_000, 2300),
    ("Walker2d-v5", "ppo", 5_000_000, 3500),
    ("Ant-v5", "ppo", 5_000_000, 2100),
]


def learning(arguments):
    """Gymnasium's tasks are scored in Gymnasium's own env, from policy.onnx. Runs in --out are resumed."""
    common = {"quiet": True, "gpus": 0, "executor": arguments.executor}
    for task, algo, budget, target in GYMNASIUM_RUNS:
        if arguments.only in (name := f"{task}-{algo}"):
            # A run ends with a whole update, which must not take it past the budget.
            settings = preset_settings(task, algo, "cpu")
            steps = budget - budget % (settings.envs * settings.horizon)
            options = {"algo": algo, "steps": steps, "target_return": target, **common}
            results = [train(task, out=arguments.out / f"{name}-{n}", seed=n, **options) for n in arguments.seeds]
            returns = [gymnasium_return(onnx_actor(result.policy.path), task) for result in results]
            print(f"{name}: return {spread(returns)} after {spread([result.steps for result in results])} steps")


def presets(arguments):
    """The `gpu` presets, on CPU cores: the pendulum at its default budgets, and HalfCheetah until it runs."""
    runs = [*(("InvertedPendulum-v5", algo, None) for algo in ALGORITHMS), (CHEETAH, "ppo", 3000)]
    for task, algo, target in runs:
        if arguments.only in (name := f"{task}-{algo}-gpu"):
            options = {"algo": algo, "seed": arguments.seeds[0], "target_return": target, "out": arguments.out / name}
            result = train(task, preset="gpu", gpus=0, quiet=True, executor=arguments.executor, **options)
            print(f"{name}: {gymnasium_return(onnx_actor(result.policy.path), task):,.0f} {spent(result)}")


def spent(result):
    return f"after {result.steps:,} steps and {result.metrics[-1]['seconds']:.0f} s"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (envs, training, overlap, sac, peer, unilab, learning, presets)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--robots", type=Path)
    parser.add_argument("--unilab", type=Path, help="a Python that has UniLab")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(11, 16), help="no preset was tuned on these")
    parser.add_argument("--only", default="", help="learning, sac: only the runs whose name holds this text")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/rl-benchmark"), help="learning, unilab: where the runs go"
    )
    parser.add_argument("--executor", default="ray", help="learning: PPO gives the same policy inline")
    parsed = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for chosen in parsed.parts:
        parts[chosen](parsed)
