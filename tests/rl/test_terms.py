import json

import mujoco
import numpy as np
import pytest

from hybrid.errors import UsageError
from hybrid.rl import TaskSetup, terms
from hybrid.rl.tasks.choices import Choices, read_choices
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.push import ArmPush
from hybrid.rl.tasks.robots import QuadrupedWalk
from tests.rl.conftest import make

SENSORS = ("angular_velocity", "gravity", "joint_position", "joint_velocity")
EXACT = {f"observations.{name}.noise": 0 for name in SENSORS} | {"randomisations.encoder_bias": "off"}
STILL = np.zeros((4, 12))


class Mine(QuadrupedWalk):
    weights = QuadrupedWalk.weights | {"constant": 3.0}
    defaults = {"episode.seconds": 0.2, "episode.least_reward": -1e9}  # noqa: RUF012

    @terms.reward
    def constant(self, size=1.0):
        return np.full(self.count, size)

    @terms.observation()
    def altitude(self):
        """of the base, m"""
        return self.height[:, None]

    @terms.termination(2.0)
    def termination_high(self, metres):
        return self.height > metres


def test_the_reward_is_the_sum_of_its_logged_terms_and_a_setting_changes_one():
    def first_step(given):
        task = make(Mine, given=given)
        reward = Environments(task).step(STILL).reward
        logged = {name: values for name, values in task.measures().items() if name.startswith("reward_")}
        np.testing.assert_allclose(reward, sum(logged.values()) * 0.02)
        return logged

    usual, changed = (
        first_step({}),
        first_step({"rewards.tracking": "6", "rewards.constant.size": "2", "rewards.pose": "0"}),
    )
    np.testing.assert_allclose(changed["reward_tracking"], 3 * usual["reward_tracking"])
    assert (usual["reward_constant"][0], changed["reward_constant"][0]) == (3, 6)
    assert usual.keys() - changed.keys() == {"reward_pose"}


def test_a_users_observation_is_described_and_each_cause_of_termination_is_logged():
    envs = Environments(task := make(Mine))
    assert task.describe()["observation_layout"][-1] == {"name": "altitude", "size": 1, "meaning": "of the base, m"}
    task.sim.qpos[0, 2], task.sim.qpos[1, 2:7] = 3, (1, 0, 1, 0, 0)
    for _ in range(10):
        envs.step(STILL)
    episodes = envs.take_episodes()
    assert [episodes[name].tolist() for name in ("env", "ended_by_high", "ended_by_tilt", "survival")] == [
        [0, 1, 2, 3],
        [1, 0, 0, 0],
        [0, 1, 0, 0],
        [0, 0, 1, 1],
    ]


def test_stored_settings_outlast_new_defaults_and_new_terms():
    stored = json.loads(json.dumps(make(given={"robot.kp.*knee": 50, "randomisations.mass": "off"}).describe()))

    class Later(Mine):
        weights = Mine.weights | {"tracking": 9.0, "torque": -1.0}
        defaults = {"robot.kp": 80.0, "randomisations.mass": (2.0, 3.0), "actions.scale": 1.0}  # noqa: RUF012

    later = Later(TaskSetup(4, np.random.default_rng(0), choices=Choices({}, stored["settings"], is_complete=True)))
    described = json.loads(json.dumps(later.describe()))
    assert described["kp"] == [35, 35, 50] * 4
    assert not any(
        described["settings"].pop(name) for name in ("rewards.constant", "observations.altitude", "terminations.high")
    )
    assert {name: value or False for name, value in described["settings"].items()} == {
        name: value or False for name, value in stored["settings"].items()
    }


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("rewards.trackign", "2", 'no setting "rewards.trackign"; did you mean "rewards.tracking"'),
        ("rewards.tracking", "0,5", "'0,5' is not a number"),
        ("rewards.tracking", "nan", "is not a number"),
        ("rewards.torque", "on", "give a number"),
        ("rewards.joint_limits.margin", "0.1", "no effect, since rewards.joint_limits is off"),
        ("randomisations.mass", "1.2,0.8", "is not a range"),
        ("randomisations.mass", "-1,1", "must be at least 0"),
        ("observations.history", "1.5", "is not a whole number"),
        ("observations.history", "1000", "must be at most 100"),
        ("robot.kp.*wrist*", "5", "no setting"),
        ("robot.keyframe", "rest", "one of home, none"),
        ("terrain.kinds", "sand", 'there is no "sand"'),
        ("terrain.step", "0.1", "no setting"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(name, value, message):
    with pytest.raises(UsageError, match=message):
        make(given={name: value})


@pytest.mark.parametrize(
    ("weights", "message"),
    [(Mine.weights | {"trackign": 1}, 'has the unknown "trackign"'), ({"pose": 1}, 'lacks "constant"')],
)
def test_a_weight_with_no_term_or_a_users_term_with_no_weight_is_refused(weights, message):
    with pytest.raises(UsageError, match=message):
        make(type("Wrong", (Mine,), {"weights": weights}))


def test_yaml_may_nest_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "terms.yaml").write_text(
        "rewards:\n  tracking: 1e-1\n  turning: 4\nrandomisations.mass: [0.9, 1.1]\nrandomisations:\n  push: off\n"
    )
    settings = make(given=read_choices(path, ["rewards.turning = 5"])).settings.resolved
    names = ("rewards.tracking", "rewards.turning", "randomisations.mass", "randomisations.push")
    assert [settings[name] for name in names] == [0.1, 5, (0.9, 1.1), False]
    path.write_text("rewards:\n  pose: 1\nrewards.pose: 2\n")
    with pytest.raises(UsageError, match=r'line 3: "rewards\.pose" is set twice'):
        read_choices(path, [])


def observations(given, steps=6):
    """Of two robots that never fall, and of a third that falls at its third step."""
    task = make(count=3, given=EXACT | given | {"randomisations.push": "off", "commands.velocity.every": 1e9})
    envs = Environments(task)
    seen, frames = [envs.obs[:, : envs.obs_size]], []
    for step in range(steps):
        if step == 2:
            task.sim.qpos[2, 2:7] = 1, 0, 1, 0, 0
        frames.append(np.hstack([term.call(task) for term in task.terms["observation"]]))
        envs.step(np.full((3, 12), np.sin(step)))
        seen.append(envs.obs[:, : envs.obs_size])
    return np.array(seen), np.array([*frames, np.hstack([term.call(task) for term in task.terms["observation"]])])


def test_history_holds_an_episodes_last_frames_oldest_first():
    seen, frames = observations({"observations.history": 3})
    np.testing.assert_allclose(seen[4, 0], frames[2:5, 0].ravel(), atol=1e-5)
    np.testing.assert_allclose(seen[1, 0], frames[[0, 0, 1], 0].ravel(), atol=1e-5)
    np.testing.assert_allclose(seen[4, 2], frames[[3, 3, 4], 2].ravel(), atol=1e-5)


def test_sensors_are_delayed_and_commands_are_not():
    seen, frames = observations({"observations.delay": 2})
    np.testing.assert_allclose(seen[:, 0, :30], frames[[0, 0, 0, 1, 2, 3, 4], 0, :30], atol=1e-5)
    np.testing.assert_allclose(seen[:, 0, 30:], frames[:, 0, 30:], atol=1e-5)


@pytest.mark.parametrize(("seconds", "late"), [(0, 0), (0.01, 1), (0.02, 2), (0.05, 5)])
def test_an_action_reaches_the_servos_after_its_delay(seconds, late):
    task, targets = make(given=EXACT | {"actions.delay": seconds, "randomisations.start_pose": "off"}), []
    task.reset(np.arange(4))
    task.sim.step = lambda ctrl, substeps: targets.extend([ctrl[0, 0]] * substeps)
    for action in (1, 2, 3, 4):
        task.step(STILL + action)
    assert targets == ([0] * late + [0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 1, 1])[:8]


def test_randomised_physics_equals_a_model_that_was_built_that_way():
    task = make(
        count=2, given={"randomisations.centre_of_mass": 0.1, "randomisations.armature": "2,9", "actions.delay": 0}
    )
    task.reset(np.arange(2))
    drawn, spec = {name: values[1] for name, values in task.variation.items()}, task.model()
    for body in spec.bodies[1:]:
        built = task.sim.model.body(body.name)
        body.explicitinertial, body.iquat = True, built.iquat
        body.mass, body.inertia = built.mass[0] * drawn["mass"], built.inertia * drawn["mass"]
        body.ipos = built.ipos + drawn["centre_of_mass"] * (body.name == "trunk")
    for joint in spec.joints:
        joint.armature *= drawn["armature"]
    model = spec.compile()
    model.geom_friction[:, 0] = drawn["friction"]
    model.actuator_gainprm[:] *= drawn["gains"]
    model.actuator_biasprm[:] *= drawn["gains"]
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = (
        task.sim.qpos[1],
        task.sim.qvel[1],
        task.default_pose + 0.25 - task.encoder_bias[1],
    )
    mujoco.mj_step(model, data, 20)
    for _ in range(10):
        task.action = np.ones((2, 12))
        task.act()
    np.testing.assert_allclose(task.sim.qpos[1], data.qpos, atol=1e-5)


def test_a_cube_that_is_pushed_onto_its_target_counts_as_a_success():
    task = make(ArmPush, count=2, given={"randomisations.cube": "off", "episode.seconds": 3})
    envs, goal = Environments(task), np.array([0.52, 0])
    task.target[:] = goal
    for _ in range(75):
        # The finger of the first arm goes straight out, until the cube is there. The second arm stays still.
        reach = np.linalg.norm(task.finger[0]) + 0.02 * (task.cube[0, 0] < goal[0] - 0.01)
        elbow = 2 * np.arccos(reach / 0.7)
        envs.step(np.array([((-elbow / 2, elbow) - task.joint_position[0]) / 0.08, (0, 0)]))
    assert envs.take_episodes()["success"].tolist() == [1, 0]
