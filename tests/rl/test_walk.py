import mujoco
import numpy as np
import pytest

from hybrid.errors import UsageError
from hybrid.rl.tasks import robots
from hybrid.rl.tasks.environments import Environments
from tests.rl.conftest import make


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
    assert (task.sim.qpos[:, 2] > 0.65 * task.robot.height).all()
    assert np.abs(task.privileged()[:, 4 : 4 + len(task.foot_sites)]).max() < 0.02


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
        "joint_position": np.array([joint.qpos[0] for joint in joints]) - info["default_pose"] + task.encoder_bias[0],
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
        data.qpos = model.key("home").qpos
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
        ('ctrlrange="-25 25"', 'ctrlrange="-1 1"', "cannot stand: it collapses, with .*knee.* at the torque limit"),
        ('mass="5.4"', 'mass="30"', "cannot stand: it (sinks|collapses)"),
        ('<geom name="RL"', "<geom", 'no site, geom or body on a solid limb is named "RL"'),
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
    np.testing.assert_allclose(task.sim.fields["site_xpos"][:, task.foot_sites, 2] - 0.022, top, atol=0.02)


def test_menageries_damping_and_soft_feet_make_no_difference_to_go2(data, tmp_path):
    text = (data / "robots/unitree_go2/go2.xml").read_text()
    softer = text.replace('damping="0.1"', 'damping="2"').replace('priority="1"', 'priority="1" solimp="0.015 1 0.031"')
    assert softer.count('damping="2"') == softer.count("0.031") - text.count("0.031") == 1
    states = []
    for name, content in (("own.xml", text), ("menagerie.xml", softer)):
        (tmp_path / name).write_text(content)
        envs = Environments(make(robots.Go2Walk, robot=tmp_path / name))
        for _ in range(20):
            envs.step(np.ones((4, 12)))
        states.append(envs.task.sim.qpos)
    np.testing.assert_array_equal(*states)


def test_welding_g1s_upper_body_leaves_every_link_where_it_was(data):
    places = []
    for weld in ("on", "off"):
        task = make(robots.G1Walk, robot=data / "robots/unitree_g1/scene.xml", given={"robot.weld_held": weld})
        state = mujoco.MjData(task.sim.model)
        state.qpos = task.home
        mujoco.mj_kinematics(task.sim.model, state)
        places.append((task.sim.model.nu, state.xipos.copy(), task.describe()["held_joints"]))
    assert (places[0][0], places[1][0]) == (12, 29)
    np.testing.assert_allclose(places[0][1], places[1][1], atol=1e-9)
    assert places[0][2] == places[1][2]


def test_a_zero_command_stops_the_gait_clock():
    task = make(count=200, given={"commands.velocity.standing": 0.5})
    obs = Environments(task).obs
    is_still = ~task.command.any(axis=1)
    assert 70 < is_still.sum() < 130
    np.testing.assert_allclose(np.hypot(obs[:, 45], obs[:, 46]), ~is_still, atol=1e-6)


@pytest.fixture(scope="module")
def hills():
    given = {"terrain.kinds": "all", "observations.height_scan": "on", "observations.height_scan.noise": 0}
    return make(count=40, given=given | {"randomisations.push": "off"}, is_training=True)


def test_the_height_scan_agrees_with_rays_cast_at_the_terrain(hills):
    hills.reset(np.arange(40))
    hills.sim.qpos[:, :2] += hills.rng.uniform((4 * 8.6 - 3, -3), (4 * 8.6 + 3, 3), (40, 2))
    hills.sense()
    model, info = hills.sim.model, hills.describe()
    data, expected = mujoco.MjData(model), []
    mujoco.mj_kinematics(model, data)
    for qpos in hills.sim.qpos:
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, qpos[3:7])
        for point in info["scan_points"]:
            start = np.append(qpos[:2] + rotation.reshape(3, 3)[:2, :2] @ point, qpos[2])
            expected.append(mujoco.mj_rayHfield(model, data, model.geom_type.argmin(), start, np.array([0, 0, -1.0])))
    scanned = (hills.observe()[:, -len(info["scan_points"]) :].ravel() + 1) * info["standing_height"]
    # The scan reads the nearest cell, so at the very edge of a step it may see the other side.
    errors = np.abs(scanned - expected)
    assert (np.ptp(expected) > 0.3, np.median(errors) < 0.005, errors.max() <= 0.081) == (True, True, True)


def test_a_robot_that_leaves_its_tile_comes_back_on_the_same_ground(hills):
    hills.reset(np.arange(40))
    middles = hills.sim.qpos[:, :2].copy()
    hills.sim.qpos[:, :2] += (3.2, -1.01)
    hills.sense()
    before = hills.observation_height_scan()
    hills.terrain.wrap(hills.sim, middles)
    np.testing.assert_allclose(hills.sim.qpos[:, :2] - middles, [(-2.8, -1.01)] * 40)
    np.testing.assert_allclose(hills.observation_height_scan(), before, atol=1e-9)


def test_the_curriculum_follows_the_distance_walked_and_is_off_in_evaluation():
    given = {"terrain.kinds": "stairs", "commands.velocity.every": 1e9}
    task = make(count=3, given=given, is_training=True)
    task.reset(np.arange(3))
    assert task.level.tolist() == [0, 0, 0]
    task.level[:], task.command[:] = 2, (1, 0, 0)
    for _ in range(30):
        task.sim.qpos[:, 2:7], task.sim.qvel[:, :3] = (1, 1, 0, 0, 0), np.outer((1, 0.5, 0), (1, 0, 0))
        task.step(np.zeros((3, 12)))
    task.reset(np.arange(3))
    assert task.level.tolist() == [3, 2, 1]
    judged = Environments(make(given=given)).task
    steps = np.unique(
        np.abs(np.diff(judged.terrain.ground(judged.sim.qpos[0, :2] + np.outer(range(60), (0.05, 0))))).round(6)
    )
    assert steps.tolist() == [0, 0.08]
