"""Write one small folder of each kind that users store, for later releases to open.

    PYTHONPATH=RELEASE python tests/stored/record.py FOLDER

RELEASE is a checkout of the release. Move FOLDER to `tests/stored/COMMIT`, and never change it. Some files hold the
folder's own path, so choose one that says nothing about the machine.
"""

import io
import itertools
import os
import sys
import zipfile
from pathlib import Path

_FOLD = "fold inputs/proteins.fasta --db inputs/database.fasta --alignment-cache alignments"
_RL = "rl InvertedPendulum-v5 --steps 256 --envs 4 --horizon 16 --hidden 8"
_SAC = "--critic-hidden 8 --atoms 11 --batch 16 --warmup 64 --replay-size 200"
COMMANDS = {
    "draft": f"{_FOLD} --esm 8M",
    "alphafold2": f"{_FOLD} --weights weights --models 3 --recycles 1 --max-msa 4:8 --no-plots",
    "ppo": _RL,
    "fastsac": f"{_RL} --algo fastsac {_SAC}",
    "flashsac": f"{_RL} --algo flashsac {_SAC}",
    "walk": "rl quadruped-walk --steps 64 --envs 4 --horizon 16 --hidden 8",
    "camera": "rl inputs.camera:Camera-v0 --steps 64 --envs 4 --horizon 16 --hidden 2",
    "sat": "sat inputs/formulas --lanes cdcl --exit-zero",
    "total": "inputs/total.py:total",
}

_TOTAL = """\
from dataclasses import dataclass

from hybrid.pipelines import Pipeline


@dataclass
class Config:
    count: int = 4


class Add:
    def setup(self, context):
        self.total = 0

    def __call__(self, numbers):
        self.total += sum(numbers)
        return [self.total] * len(numbers)

    def save(self):
        return str(self.total).encode()

    def restore(self, state):
        self.total = int(state)


def total(config: Config):
    return Pipeline("total").stage(Add(), batch=1), range(1, config.count + 1)
"""
_CAMERA = """\
import gymnasium
import numpy as np


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(16, 16), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action[0]), False, False, {}


gymnasium.register("Camera-v0", Camera, max_episode_steps=5)
"""
_INPUTS = {
    "camera.py": _CAMERA,
    "proteins.fasta": ">cage\nNLYIQWLKDGGPSSGRPPPS\n",
    "database.fasta": ">near\nNLYIQWLKDGGPTSGRPPPS\n",
    "formulas/yes.cnf": "p cnf 3 3\n1 0\n-1 -2 0\n2 3 0\n",
    "formulas/no.cnf": "p cnf 2 4\n1 2 0\n-1 2 0\n1 -2 0\n-1 -2 0\n",
    "total.py": _TOTAL,
}


def arguments(name):
    return ["run", *COMMANDS[name].split(), "--executor", "inline", "--gpus", "0", "--quiet", "--out", name]


def networks():
    """What a checkpoint cannot outlast a change in, for each preset."""
    from hybrid.rl import RLConfig

    tasks = ("InvertedPendulum-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")
    tasks += ("quadruped-walk", "go2-walk", "g1-walk", "Other")
    names, lines = ("hidden", "activation", "critic_hidden", "atoms", "action_range"), []
    for task, algo, preset in itertools.product(tasks, ("ppo", "appo", "fastsac", "flashsac"), ("cpu", "gpu")):
        settings = vars(RLConfig(task=task, algo=algo).settings(preset))
        lines.append(f"{task} {algo} {preset} {[settings[name] for name in names if name in settings]}\n")
    return "".join(lines)


def trajectory(task):
    """Observations, the critic's too, rewards and falls, over two seconds of wild actions."""
    import numpy as np

    task.reset(np.arange(task.count))
    actions = np.random.default_rng(1).normal(0, 1.5, (100, task.count, 12))
    steps = [np.column_stack([*task.step(action), task.observe(), task.privileged()]) for action in actions]
    return np.array(steps[4::5], np.float32)


def record(folder):
    import numpy as np

    from hybrid.cli.main import main
    from hybrid.cli.submit import read_command
    from hybrid.fold.alphafold.random_parameters import layout, write
    from hybrid.rl.tasks.catalogue import find_task
    from hybrid.submit.package import pack

    (folder / "inputs/formulas").mkdir(parents=True)
    os.chdir(folder)
    sys.path.append(str(Path.cwd()))
    for name, text in _INPUTS.items():
        Path("inputs", name).write_text(text)
    # They are too large to keep, and the tests' `weights` are the same.
    (weights := Path("weights/params_model_3_ptm.npz")).parent.mkdir()
    write(weights, layout(3, multimer=False, blocks=1), seed=3)
    for name in COMMANDS:
        assert main(arguments(name)) == 0
    weights.unlink()
    weights.parent.rmdir()
    Path("networks.txt").write_text(networks())
    np.save("walk.npy", trajectory(find_task("quadruped-walk").open(3, np.random.default_rng(0))))

    package = pack("stored", read_command(arguments("sat")), also=(), fetch=True)
    zipfile.ZipFile(io.BytesIO(package.archive)).extractall("job")
    for marker in Path("sat").glob(".*stored"):
        marker.unlink()


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    record(Path(sys.argv[1]))
