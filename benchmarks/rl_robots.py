"""The robots' tasks, each trained with its preset on one core and scored over 100 episodes of policy.onnx.

    python benchmarks/rl_robots.py WORK --robots FOLDER [--rows go2 g1 …] [--walk FILE …] [--seeds 11 12]

FOLDER holds unitree_go2/scene.xml and unitree_g1/scene.xml. Each --walk is a robot for the task walk. Runs in WORK are
resumed. Times are CPU seconds, so several rows may run at once.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

from hybrid.pipelines import load
from hybrid.rl import ExportedPolicy, evaluate, train
from hybrid.rl.metrics import is_of_a_term
from hybrid.rl.tasks.catalogue import find_task
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.stored import stored_choices

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(out, task, **options):
    start, spent = time.process_time(), out.with_suffix(".json")
    result = train(task, out=out, executor="inline", cpus=1, gpus=0, quiet=True, **options)
    seconds = time.process_time() - start + (json.loads(spent.read_text()) if spent.exists() else 0)
    spent.write_text(json.dumps(seconds))
    score = evaluate(out, episodes=100)
    figures = ", ".join(f"{name} {value:.3f}" for name, value in score.measures.items() if not is_of_a_term(name))
    print(f"{out.name}: {result.steps:,} steps in {seconds:.0f} CPU s; survival {score.survival:.0%}, {figures}")
    return out


def drift(out):
    """Over 20 s at a zero command, with noise and randomisation but no push."""
    policy, given = ExportedPolicy(out), {"commands.velocity.standing": 1, "randomisations.push": "off"}
    source = find_task(policy.info["task"], robot=Path(policy.info["robot"]))
    choices = stored_choices(policy.info, source.name, source.factory, given)
    envs = Environments(source.given(choices, None).open(100, np.random.default_rng(0)))
    falls = sum(envs.step(policy(envs.obs[:, : envs.obs_size])).terminated.sum() for _ in range(999))
    distances, rotation = np.linalg.norm(envs.task.sim.qpos[:, :2], axis=1), envs.task.rotation
    turns = np.abs(np.degrees(np.arctan2(rotation[:, 1, 0], rotation[:, 0, 0])))
    moved = f"{distances.mean():.3f} m (at most {distances.max():.3f}) and {turns.mean():.1f}°"
    print(f"  standing: drifts {moved}, with {falls} falls")


def deploy(out, scene):
    controller = load(f"{EXAMPLES}/deploy.py:Controller")(str(out / "policy.onnx"))
    velocities, data = load(f"{EXAMPLES}/deploy.py:simulate")(controller, str(scene), [0.5, 0, 0])
    print(f"  examples/deploy.py at 0.5 m/s: {velocities[50:].mean(axis=0).round(2)}, height {data.qpos[2]:.2f} m")


def main(arguments):
    go2, g1 = (arguments.robots / name / "scene.xml" for name in ("unitree_go2", "unitree_g1"))
    arguments.work.mkdir(parents=True, exist_ok=True)
    for seed in arguments.seeds:
        for row in arguments.rows:
            out, flat = arguments.work / f"{row}-{seed}", arguments.work / f"go2-{seed}"
            if row == "go2":
                drift(run(out, "go2-walk", robot=go2, algo="fastsac", seed=seed))
                deploy(out, go2)
            elif row in ("go2-ppo", "go2-flashsac"):
                drift(run(out, "go2-walk", robot=go2, algo=row[4:], seed=seed))
            elif row == "go2-terrain":
                run(out, "go2-walk", robot=go2, algo="fastsac", seed=seed, terrain="all", init=flat)
                for kind in ("slopes", "stairs", "rough", "obstacles"):
                    print(f"  {kind}: survival {evaluate(out, episodes=100, set={'terrain.kinds': kind}).survival:.0%}")
            elif row == "g1":
                deploy(run(out, "g1-walk", robot=g1, algo="fastsac", seed=seed), g1)
            elif row == "g1-track":
                frames = list(load(f"{EXAMPLES}/squats.py:frames")(g1))
                np.savetxt(clip := arguments.work / "squats.csv", frames, "%.6f", ",")
                run(out, "g1-track", robot=g1, motion=clip, seed=seed)
            else:
                run(out, "arm-push", seed=seed)
        for robot in arguments.walk:
            run(arguments.work / f"walk-{robot.parent.name}-{robot.stem}-{seed}", "walk", robot=robot, seed=seed)


if __name__ == "__main__":
    rows = ["go2", "go2-ppo", "go2-flashsac", "go2-terrain", "g1", "g1-track", "arm-push"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--robots", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", choices=rows, default=rows)
    parser.add_argument("--walk", type=Path, nargs="+", default=[])
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    sys.stdout.reconfigure(line_buffering=True)
    main(parser.parse_args())
