"""What a folder's policy may go on as, and whose code `eval` runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hybrid.rl
from hybrid.errors import HybridError, UsageError
from hybrid.rl import evaluate, train
from hybrid.rl.checkpoint import read_checkpoint
from hybrid.rl.presets import preset_settings
from hybrid.rl.tasks.robots import QuadrupedWalk

TASK = """
import numpy as np
from hybrid.rl import ActionSpace, Task

class Home(Task):
    episode_steps = 5
    actions = ActionSpace.between([-1.0], [1.0])

    def __init__(self, setup):
        super().__init__(setup)
        self.x, self.age = np.zeros((self.count, 1)), 0

    def reset(self, ids):
        self.x[ids] = self.rng.uniform(1, 2, (len(ids), 1))

    def step(self, action):
        self.x += 0.1 * action
        self.age += 1
        return -np.abs(self.x[:, 0]), np.zeros(self.count, bool)

    def observe(self):
        return self.x
"""
SMALL = {"envs": 8, "horizon": 8, "executor": "inline", "quiet": True, "gpus": 0, "out": "run"}
QUADRUPED = Path(hybrid.rl.__file__).with_name("tasks") / "quadruped.xml"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def home(code=TASK):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names["Home"]


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def assert_refused(message, task, **options):
    before = contents()
    with pytest.raises(UsageError, match=message):
        train(task, **SMALL | {"steps": 128} | options)
    assert contents() == before


@pytest.mark.parametrize("algo", ["ppo", "fastsac"])
def test_a_new_learning_rate_is_applied(algo):
    options = SMALL | {"algo": algo} | ({} if algo == "ppo" else {"warmup": 64, "batch": 16})
    first = train(home(), steps=256, **options)
    second = train(home(), steps=320, learning_rate=1e-9, **options)
    assert second.metrics[-1]["learning_rate"] < 1e-4 < first.metrics[-1]["learning_rate"]


@pytest.mark.parametrize(("option", "earlier"), [({"initial_std": 0.123}, "--initial-std"), ({"seed": 7}, "--seed 0")])
def test_what_a_run_started_from_cannot_change(option, earlier):
    train(home(), steps=64, **SMALL)
    assert_refused(f"trained with {earlier}.*--init run", home(), **option)


def test_another_reward_is_refused_and_can_be_a_init_but_a_comment_changes_nothing():
    train(home(), steps=640, **SMALL)
    edited = home(TASK.replace("-np.abs", "-2 * np.abs"))
    assert_refused("other code in the task", edited)
    old = train(home(TASK.replace("    def step", "    # A note.\n    def step")), steps=704, **SMALL)
    assert len(old.metrics) == 11
    obs, slow = np.linspace(0, 2, 5, dtype=np.float32)[:, None], {"steps": 64, "learning_rate": 1e-9}
    warm = train(edited, **SMALL | slow | {"out": "warm", "init": "run"})
    cold = train(edited, **SMALL | slow | {"out": "cold"})
    assert len(warm.metrics) == 1
    assert np.abs(warm.policy(obs) - old.policy(obs)).max() < 0.2 * np.abs(cold.policy(obs) - old.policy(obs)).max()


def test_a_robot_is_known_by_its_content():
    shutil.copy(QUADRUPED, "a.xml")
    train("quadruped-walk", robot="a.xml", steps=64, **SMALL)
    Path("a.xml").rename("moved.xml")
    assert train("quadruped-walk", robot="moved.xml", steps=128, **SMALL).steps == 128
    Path("moved.xml").write_text(QUADRUPED.read_text().replace("<worldbody>", '<worldbody><site name="new"/>'))
    assert_refused("another robot", "quadruped-walk", robot="moved.xml")


def test_a_policy_whose_checkpoint_is_gone_is_not_replaced():
    train(home(), steps=64, **SMALL)
    shutil.rmtree("run/state")
    assert_refused("a policy but no checkpoint", home())


@pytest.mark.parametrize("age", [0, 2])
def test_a_reward_that_is_never_a_number_meets_no_target(age):
    broken = home(TASK.replace("-np.abs(self.x[:, 0])", f"np.full(self.count, np.nan if self.age > {age} else -1.0)"))
    with pytest.raises(HybridError, match=r"the reward is (nan|not finite)"):
        train(broken, target_return=-10, **SMALL)


def test_a_subclass_keeps_the_preset_of_its_base():
    class Mine(QuadrupedWalk):
        pass

    train(Mine, steps=64, **SMALL)
    train("quadruped-walk", steps=64, **SMALL | {"out": "base"})
    derived, base = (read_checkpoint(Path(out)).learner for out in ("run", "base"))
    assert preset_settings("quadruped-walk", "ppo", "cpu") != preset_settings("other", "ppo", "cpu")
    np.testing.assert_equal(derived, base)


def test_eval_runs_no_code_that_the_user_has_not_named():
    Path("mine.py").write_text(TASK)
    train("mine.py:Home", steps=64, **SMALL)
    Path("theirs.py").write_text(f"open('ran', 'w')\n{TASK}")
    info = json.loads(Path("run/policy.json").read_text())
    for name in (f"{Path('theirs.py').absolute()}:Home", "theirs:Home-v0"):
        Path("run/policy.json").write_text(json.dumps(info | {"task": name}))
        with pytest.raises(UsageError, match="only if you name it"):
            evaluate("run")
    assert not Path("ran").exists()
    assert evaluate("run", task="mine.py:Home").episode_length == 5
