"""UniLab's side of `rl.py unilab`. It runs in UniLab's own environment, in an empty folder that becomes its own.

Trains Go2 with UniLab's command and settings, then scores each checkpoint in UniLab's own task. Writes curve.json.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

TASK, EPISODES = "go2_joystick_flat", 100
PACKAGE = Path("src/unilab").absolute()
# Columns of the critic's observation.
COMMAND, VELOCITY = slice(42, 44), slice(-3, -1)


def copy_without_meshes():
    """They are only drawn, and UniLab would download them."""
    shutil.copytree(Path(importlib.util.find_spec("unilab").origin).parent, PACKAGE)
    robot = PACKAGE / "assets/robots/go2"
    for file in robot.glob("*.xml"):
        file.write_text(re.sub(r'<mesh [^>]*>|<geom [^>]*mesh="[^>]*>', "", file.read_text()))
    (robot / "assets").mkdir(exist_ok=True)
    (robot / "assets/base_0.obj").touch()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def train(seed):
    """The CPU seconds at which each checkpoint appeared."""
    settings = [f"task={TASK}/mujoco", f"algo.seed={seed}", "algo.save_interval=10", "training.log_dir=logs"]
    command = [sys.executable, PACKAGE / "scripts/train_rsl_rl.py", *settings, "training.no_play=true"]
    environment, times = os.environ | {"PYTHONPATH": str(PACKAGE.parent), "WANDB_MODE": "disabled"}, {}
    with Path("train.log").open("w") as log:
        process = subprocess.Popen([*command, "training.device=cpu"], env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            time.sleep(0.5)
            times = {str(path): cpu_seconds(process.pid) for path in Path("logs").glob("model_*.pt")} | times
    if process.returncode:
        sys.exit(f"UniLab failed: see {Path('train.log').absolute()}")
    return times


def score(times):
    """The first episode of each environment, with no exploration noise."""
    sys.path.insert(0, str(PACKAGE.parent))
    import hydra
    import torch
    from unilab.scripts import train_rsl_rl as script

    with hydra.initialize_config_dir(str(PACKAGE / "conf/ppo"), version_base="1.3"):
        config = hydra.compose("config", [f"task={TASK}/mujoco", "training.device=cpu"])
    script.ensure_registries()
    made = script.create_env(config, num_envs=EPISODES, env_cfg_override=script.build_ppo_env_cfg_override(config))
    env = script.RslRlVecEnvAdapter(made, device="cpu")
    runner = script.OnPolicyRunner(env, script.algo_config_dict(config), log_dir=None, device="cpu")
    for path, seconds in sorted(times.items(), key=lambda pair: pair[1]):
        runner.load(path, map_location="cpu")
        policy, errors, lengths = runner.get_inference_policy("cpu"), torch.zeros(EPISODES), torch.zeros(EPISODES)
        env.reset()
        obs, is_first = env.get_observations(), torch.ones(EPISODES, dtype=torch.bool)
        with torch.no_grad():
            for _ in range(env.max_episode_length - 1):
                errors += is_first * (obs["critic"][:, COMMAND] - obs["critic"][:, VELOCITY]).norm(dim=1)
                lengths += is_first
                obs, _, ended, _ = env.step(policy(obs))
                is_first &= ~ended.bool()
        steps = (int(Path(path).stem.removeprefix("model_")) + 1) * config.algo.num_envs * config.algo.num_steps_per_env
        figures = {"survival": is_first.float().mean().item(), "error": (errors / lengths).mean().item()}
        yield {"seconds": seconds, "steps": steps, **figures}


if __name__ == "__main__":
    if not (timed := Path("times.json")).exists():
        copy_without_meshes()
        timed.write_text(json.dumps(train(int(sys.argv[1]))))
    Path("curve.json").write_text(json.dumps(list(score(json.loads(timed.read_text())))))
