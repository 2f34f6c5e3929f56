import mujoco
import numpy as np
import pytest

from hybrid.errors import UsageError
from hybrid.rl.tasks import robots
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.task import TaskSetup


def make(kind=robots.QuadrupedWalk, count=4, **options):
    return kind(TaskSetup(count, np.random.default_rng(0), **options))


@pytest.fixture(params=["quadruped", "unitree_go2/scene.xml", "unitree_go2/go2.xml", "unitree_go1/scene.xml", "g1"])
def task(request):
    if request.param == "quadruped":
        return make()
    folder = request.getfixturevalue("data") / "robots"
    if request.param == "g1":
        return make(robots.G1Walk, robot=folder / "unitree_g1/scene.xml")
    return make(robots.Go2Walk, robot=folder / request.param)


def test_robot_lands_on_its_feet_and_holds_its_pose(task):
    envs = Environments(task)
    assert not any(envs.step(np.zeros((4, 12))).terminated.any() for _ in range(15))
    assert (task.sim.qpos[:, 2] > 0.65 * task.height).all()
    assert np.abs(task.privileged()[:, 4 : 4 + len(task.feet)]).max() < 0.02


def test_policy_json_is_enough_to_rebuild_observations_in_plain_mujoco(task):
    envs, info, model = Environments(task), task.describe(), task.sim.model
    action = task.rng.uniform(-1, 1, (4, 12))
    for _ in range(5):
        envs.step(action)
    data = mujoco.MjData(model)
    data.qpos, data.qvel = task.sim.qpos[0], task.sim.qvel[0]
    mujoco.mj_forward(model, data)
    twist = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, 1, twist, True)
    joints = [data.joint(name) for name in info["joint_order"]]
    expected = {
        "angular_velocity": twist[:3],
        "gravity": data.xmat[1].reshape(3, 3).T @ [0, 0, -1],
        "joint_position": np.array([joint.qpos[0] for joint in joints]) - info["default_pose"],
        "joint_velocity": [joint.qvel[0] for joint in joints],
        "last_action": action[0],
        "command": task.command[0],
    }
    readings = np.array([task.observe()[0] for _ in range(2000)])
    ends = np.cumsum([part["size"] for part in info["observation_layout"]])
    assert ends[-1] == envs.obs_size
    for part, columns in zip(info["observation_layout"][:-1], np.split(readings, ends, axis=1), strict=False):
        is_sensor = part["name"] not in ("last_action", "command")
        assert (columns.std(axis=0) > 1e-3).all() == is_sensor
        np.testing.assert_allclose(
            columns.mean(axis=0), expected[part["name"]], atol=1e-9 + columns.std(axis=0).max() / 8
        )
    np.testing.assert_allclose(task.privileged()[0, :3], twist[3:], atol=1e-9)


def test_each_action_drives_the_joint_that_policy_json_names(task):
    info, model = task.describe(), task.sim.model
    for index, name in enumerate(info["joint_order"]):
        data = mujoco.MjData(model)
        data.qpos = model.key(task.keyframe).qpos
        data.ctrl = data.qpos[model.jnt_qposadr[model.actuator_trnid[:, 0]]]
        data.ctrl[index] += 0.1
        mujoco.mj_forward(model, data)
        assert data.joint(name).qfrc_actuator[0] == pytest.approx(0.1 * info["kp"][index])


def test_torque_motors_become_servos_that_keep_their_torque_limits():
    model = make().sim.model
    data = mujoco.MjData(model)
    data.ctrl = 100
    mujoco.mj_forward(model, data)
    assert data.actuator_force.tolist() == [25] * 12


def test_a_fall_ends_the_episode():
    envs = Environments(make(count=3))
    for row, degrees in enumerate([0, 50, 70]):
        half = np.radians(degrees) / 2
        envs.task.sim.qpos[row, 2:7] = 1, np.cos(half), np.sin(half), 0, 0
    assert envs.step(np.zeros((3, 12))).terminated.tolist() == [False, False, True]


def test_moving_as_commanded_pays_more_than_standing():
    task = make(count=2)
    task.reset(np.arange(2))
    task.sim.qpos[:] = task.sim.model.key("home").qpos
    task.sim.qpos[:, 2:7] = 0.32, np.sqrt(0.5), 0, 0, np.sqrt(0.5)  # Facing along the world's y axis.
    task.sim.qvel[:] = 0
    task.sim.qvel[0, 1], task.command[:], task.gait_phase[:] = 0.8, (0.8, 0, 0), 0
    reward, _ = task.step(np.zeros((2, 12)))
    assert task.measures()["velocity_error"] == pytest.approx([0, 0.8], abs=0.02)
    assert reward[0] - reward[1] > task.dt


def test_episodes_differ_in_dynamics_and_robots_are_pushed(monkeypatch):
    task, pushed = make(count=16), []
    monkeypatch.setattr(task.sim, "push", lambda ids, velocity: pushed.extend(ids))
    envs = Environments(task)
    first = task.privileged()[:, -3:]
    for _ in range(100):
        envs.step(np.zeros((16, 12)))
    task.reset(np.arange(16))
    assert pushed and (first != task.privileged()[:, -3:]).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<freejoint/>", "", "freejoint"),
        ('name="home"', 'name="rest"', 'no keyframe is named "home"'),
        ('<geom name="RL"', "<geom", 'no geom is named "RL"'),
        ("</worldbody>", "", "not a model that MuJoCo can read"),
    ],
)
def test_unsuitable_robot_is_refused_with_the_file_and_the_cause(tmp_path, old, new, message):
    path = tmp_path / "my robot.xml"
    path.write_text(make().default_robot().read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"my robot.xml: .*{message}"):
        make(robot=path)


@pytest.mark.parametrize("name", ["scene.xml", "SCENE.XML", "R&D's.mjcf"])
def test_robot_file_of_any_name_finds_its_includes_and_meshes(tmp_path, name):
    (tmp_path / "body.xml").write_text(make().default_robot().read_text())
    (tmp_path / "rock.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    scene = '<mujoco>\r\n<include file="body.xml"/><asset><mesh file="rock.obj"/></asset></mujoco>'
    (tmp_path / name).write_text(scene, encoding="utf-8-sig")
    model = make(robot=tmp_path / name).sim.model
    assert (model.nmesh, model.body_mass.sum()) == (1, pytest.approx(11))


def changed_robot(tmp_path, change):
    spec = mujoco.MjSpec.from_file(str(robots.QuadrupedWalk.default_robot()))
    change(spec)
    (tmp_path / "robot.xml").write_text(spec.to_xml())
    return make(robot=tmp_path / "robot.xml")


def test_geared_motors_have_the_gains_that_policy_json_gives(tmp_path):
    def gear(spec):
        for actuator in spec.actuators:
            actuator.gear[0], actuator.ctrlrange = 20, (-1, 1)

    task = changed_robot(tmp_path, gear)
    model, info = task.sim.model, task.describe()
    data = mujoco.MjData(model)
    data.qpos = model.key("home").qpos
    for error, torque in ((0.1, 0.1 * np.array(info["kp"])), (5, 20)):
        data.ctrl = np.array(info["default_pose"]) + error
        mujoco.mj_forward(model, data)
        np.testing.assert_allclose(data.qfrc_actuator[6:], torque)


@pytest.mark.parametrize("top", [0.0, 0.4, -0.5])
@pytest.mark.parametrize("shape", ["box", "box in a body", "heightfield", "plane"])
def test_a_robot_stands_on_the_ground_that_its_file_has(tmp_path, shape, top):
    def ground(spec):
        for geom in list(spec.worldbody.geoms):
            spec.delete(geom)
        kinds, solid = mujoco.mjtGeom, {"contype": 1, "conaffinity": 1}
        if shape == "heightfield":
            spec.add_hfield(name="h", nrow=3, ncol=3, size=(4, 4, 0.01, 0.1), userdata=[1, 0, 0, 0, 0, 0, 0, 0, 0])
            spec.worldbody.add_geom(type=kinds.mjGEOM_HFIELD, hfieldname="h", pos=(0, 0, top), **solid)
        elif shape == "plane":
            spec.worldbody.add_geom(type=kinds.mjGEOM_PLANE, size=(0, 0, 1), pos=(0, 0, top))
        else:
            body = spec.worldbody if shape == "box" else spec.worldbody.add_body(name="table")
            body.add_geom(type=kinds.mjGEOM_BOX, size=(4, 4, 0.1), pos=(0, 0, top - 0.1), **solid)

    task = changed_robot(tmp_path, ground)
    envs = Environments(task)
    assert not any(envs.step(np.zeros((4, 12))).terminated.any() for _ in range(25))
    feet = [task.sim.model.site(name).id for name in task.feet]
    np.testing.assert_allclose(task.sim.fields["site_xpos"][:, feet, 2] - task.sole, top, atol=0.02)


def test_a_misspelt_reward_weight_is_refused():
    class Mine(robots.QuadrupedWalk):
        weights = robots.QuadrupedWalk.weights | {"trackign": 2.0}

    with pytest.raises(UsageError, match='has the unknown "trackign"; the terms are tracking'):
        Environments(make(Mine)).step(np.zeros((4, 12)))
