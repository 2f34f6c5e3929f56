"""The part of rl.py that races UniLab to a walking Go2, each with its own defaults and on one core.

Each deterministic policy is scored over 100 episodes of its own trainer's task, with the same ranges of commands. Ours
keeps its sensor noise, delays and randomisation, which UniLab's lacks, and loses its pushes and its commands to stand.
Times are CPU seconds from the start of the process, so that the machine need not be idle.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from hybrid.rl import evaluate

LIKE_UNILAB = {"randomisations.push": "off", "commands.velocity.standing": 0, "commands.velocity.every": 1e9}
LEAST_SURVIVAL = 0.95


def their_curve(python, folder, seed):
    if not (curve := folder / "curve.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("rl_unilab_peer.py").absolute()
        subprocess.run(["taskset", "-c", "0", python.absolute(), script, str(seed)], cwd=folder, check=True)
    return json.loads(curve.read_text())


def our_curve(robot, folder, seed, algo, steps):
    if not (curve := folder / "curve.json").exists():
        flags = f"--algo {algo} --seed {seed} --steps {steps} --executor inline --cpus 1 --gpus 0 --quiet"
        flags += " --checkpoint-every 30 --keep-checkpoints 1000"
        paths = ["--out", folder, *(["--robot", robot] if robot else [])]
        process, times = (
            psutil.Popen([sys.executable, "-m", "hybrid", "run", "rl", "go2-walk", *flags.split(), *paths]),
            {},
        )
        # Until it is reaped, a process that has ended still tells its times.
        while process.returncode is None:
            time.sleep(0.5)
            has_ended = process.status() == psutil.STATUS_ZOMBIE
            times = dict.fromkeys(folder.glob("checkpoints/[0-9]*"), sum(process.cpu_times()[:4])) | times
            if has_ended and process.wait():
                sys.exit("hybrid failed")
        points = [(path, evaluate(path, episodes=100, set=LIKE_UNILAB)) for path in sorted(times, key=times.get)]
        rows = [
            {"seconds": times[path], "steps": int(path.name), "survival": score.survival}
            | {"error": score.measures["velocity_error"]}
            for path, score in points
        ]
        curve.write_text(json.dumps(rows))
    return json.loads(curve.read_text())


def first_to(curve, error):
    return next((point for point in curve if point["error"] <= error and point["survival"] >= LEAST_SURVIVAL), None)


def unilab(arguments):
    if not arguments.unilab:
        sys.exit("unilab needs --unilab ENV/bin/python")
    seed, robot = arguments.seeds[0], arguments.robots and arguments.robots / "unitree_go2" / "scene.xml"
    ours = our_curve(robot, arguments.out / f"go2-race-{seed}", seed, "ppo", 5_000_000)
    theirs = their_curve(arguments.unilab, arguments.out / f"unilab-{seed}", seed)
    best = min(point["error"] for point in theirs if point["survival"] >= LEAST_SURVIVAL)
    for error in (0.25, 0.2, 0.15, best):
        firsts = {"hybrid": first_to(ours, error), "UniLab": first_to(theirs, error)}
        times = (
            f"{name} {point['seconds']:.0f} s and {point['steps']:,} steps" if point else f"{name} never"
            for name, point in firsts.items()
        )
        print(f"Go2 to an error of {error:.3f} m/s: {'; '.join(times)}")
