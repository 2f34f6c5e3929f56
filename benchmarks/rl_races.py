"""The parts of rl.py that time the way to a good policy.

Every contender is judged alike: its deterministic policy is scored now and then, with the clock stopped, and its time
is that of the first policy to pass. Ours includes start-up and checkpoints.
"""

import json
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import torch

from hybrid.rl import train

CHEETAH, CHEETAH_BAR = "HalfCheetah-v5", 3000


def gymnasium_return(act, env_id, episodes=10):
    env, returns = gymnasium.make(env_id), []
    for seed in range(episodes):
        obs, total, done = env.reset(seed=seed)[0], 0.0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + reward, terminated or truncated
        returns.append(total)
    return statistics.mean(returns)


def onnx_actor(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda obs: session.run(None, {"obs": obs[None].astype(obs.dtype if obs.ndim > 1 else np.float32)})[0][0]


def train_and_keep_policies(task, folder, **options):
    """Returns the run, and for each checkpoint its wall time, its steps and a folder with its policy."""
    out, kept, finished, start = folder / "run", [], threading.Event(), time.perf_counter()

    def keep():
        # policy.json is written after policy.onnx.
        described = (out / "policy.json").read_bytes() if (out / "policy.json").exists() else None
        if described and (not kept or json.loads(described)["steps"] != kept[-1][1]):
            (copy := folder / str(len(kept))).mkdir()
            shutil.copy(out / "policy.onnx", copy)
            (copy / "policy.json").write_bytes(described)
            kept.append((time.perf_counter() - start, json.loads(described)["steps"], copy))

    def watch():
        while not finished.wait(0.2):
            keep()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = train(task, out=out, quiet=True, gpus=0, **options)
    finally:
        finished.set()
        watcher.join()
    keep()
    return result, kept


def learner_busy_share(folder):
    """From the end of its first call to the end of its last."""
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    calls = [event for event in events if event["event"] == "call" and event["stage"] == "learn"]
    return sum(call["seconds"] for call in calls[1:]) / (calls[-1]["t"] - calls[0]["t"])


def race(task, judge, **options):
    """The wall time of the first policy that passes, or None. `judge` gives whether one does, and its figures."""
    with tempfile.TemporaryDirectory() as folder:
        result, kept = train_and_keep_policies(task, Path(folder), **options)
        for seconds, steps, copy in kept:  # noqa: B007 - The one that the loop stops at is reported.
            passed, figures = judge(copy)
            if passed:
                break
        print(
            f"{task} {options['algo']}: {'passed' if passed else 'FAILED'} at {seconds:.0f} s and {steps:,} steps "
            f"with {figures}; at the end, {kept[-1][0]:.0f} s and {result.steps:,} steps, {judge(kept[-1][2])[1]}; "
            f"learner busy {learner_busy_share(result.folder):.1%}"
        )
    return seconds if passed else None


def peer(arguments, limit=240):
    """Stable-Baselines3's SAC with its defaults and the faster number of threads, for at most `limit` seconds."""
    from stable_baselines3 import SAC

    def trial(threads):
        torch.set_num_threads(threads)
        model, start = SAC("MlpPolicy", CHEETAH, device="cpu"), time.perf_counter()
        model.learn(300)
        return time.perf_counter() - start

    trial(1)  # Pays for the imports.
    torch.set_num_threads(threads := min((1, 2), key=trial))
    model, seconds, score = SAC("MlpPolicy", CHEETAH, device="cpu", seed=arguments.seeds[0]), 0.0, -np.inf
    while seconds < limit and score < CHEETAH_BAR:
        start = time.perf_counter()
        model.learn(1000, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        if seconds >= limit or model.num_timesteps % 5000 == 0:
            score = gymnasium_return(lambda obs: model.predict(obs, deterministic=True)[0], CHEETAH)
    print(
        f"Stable-Baselines3 SAC, {threads} threads: {'passed' if score >= CHEETAH_BAR else 'stopped'} at "
        f"{seconds:.0f} s and {model.num_timesteps:,} steps with return {score:,.0f}"
    )


def spread(values):
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def sac(arguments):
    """FastSAC and FlashSAC to a return of 3,000 on HalfCheetah, within eight minutes."""

    def judge(folder):
        score = gymnasium_return(onnx_actor(folder / "policy.onnx"), CHEETAH)
        return score >= CHEETAH_BAR, f"return {score:,.0f}"

    options = {"target_return": CHEETAH_BAR, "time_limit": 470, "checkpoint_every": 5}
    for algo in ("fastsac", "flashsac"):
        if arguments.only in algo:
            times = list(filter(None, (race(CHEETAH, judge, algo=algo, seed=n, **options) for n in arguments.seeds)))
            print(f"{algo}: {len(times)} of {len(arguments.seeds)} seeds passed, in {times and spread(times)} s")
