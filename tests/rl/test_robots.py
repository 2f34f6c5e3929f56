import itertools

import mujoco
import numpy as np
import pytest

from hybrid.errors import UsageError
from hybrid.rl.physics.linked import linked_files
from hybrid.rl.tasks.environments import Environments
from hybrid.rl.tasks.walk import Walk
from tests.rl.conftest import make


def link(name, mass, shape="", inertia=None):
    moments = " ".join(
        f'i{axes}="{inertia or mass / 200 * (axes[0] == axes[1])}"' for axes in ("xx", "yy", "zz", "xy", "xz", "yz")
    )
    solid = shape and f"<collision><geometry>{shape}</geometry></collision>"
    return f'<link name="{name}"><inertial><mass value="{mass}"/><inertia {moments}/></inertial>{solid}</link>'


def joint(parent, child, place, axis=None, span=(-1.5, 1.5), effort=0):
    motion = (
        axis and f'<axis xyz="{axis}"/><limit lower="{span[0]}" upper="{span[1]}" effort="{effort}" velocity="20"/>'
    )
    ends = f'<parent link="{parent}"/><child link="{child}"/><origin xyz="{place}"/>'
    return f'<joint name="{child}_joint" type="{"revolute" if axis else "fixed"}">{ends}{motion or ""}</joint>'


def urdf(mass=10, pairs=2, effort=3, trunk='<box size="0.4 0.15 0.1"/>'):
    """As they come: a root with an impossible inertia, straight legs, feet on fixed joints, and no actuators."""
    parts = [link("root", 1e-6, inertia=1e-6), link("trunk", mass, trunk), joint("root", "trunk", "0 0 0")]
    for (row, x), (side, y) in itertools.product(enumerate(np.linspace(0.2, -0.2, pairs)), (("L", 0.12), ("R", -0.12))):
        leg, limit = f"{side}{row}", effort * mass
        parts += [link(f"{leg}_{part}", mass / 25) for part in ("hip", "thigh", "shin")]
        parts += [
            link(f"{leg}_foot", mass / 200, '<sphere radius="0.02"/>'),
            joint("trunk", f"{leg}_hip", f"{x} {y} 0", "1 0 0", effort=limit),
            joint(f"{leg}_hip", f"{leg}_thigh", "0 0 0", "0 1 0", effort=limit),
            joint(f"{leg}_thigh", f"{leg}_shin", "0 0 -0.2", "0 1 0", (-2.6, 0), limit),
            joint(f"{leg}_shin", f"{leg}_foot", "0 0 -0.2"),
        ]
    return f'<?xml version="1.0"?>\n<robot name="test">{"".join(parts)}</robot>'


def walker(tmp_path, text, name="robot.urdf", **given):
    (tmp_path / name).write_text(text)
    return make(Walk, robot=tmp_path / name, given=given)


@pytest.mark.parametrize(
    ("mass", "pairs", "gait"), [(2, 2, [0, 1, 1, 0]), (60, 2, [0, 1, 1, 0]), (10, 3, [0, 1, 1, 0, 0, 1])]
)
def test_a_urdf_of_any_mass_gets_feet_a_crouch_and_gains_that_hold_it_up(tmp_path, mass, pairs, gait):
    task = walker(tmp_path, urdf(mass, pairs))
    info = task.describe()
    assert task.robot.feet == tuple(f"{side}{row}_shin" for row in range(pairs) for side in "LR")
    assert (2 * task.robot.gait_offsets).tolist() == gait
    # Two links of 0.2 m that span 0.68 of their length, with the foot under the hip.
    bend = np.arccos(0.68)
    assert info["default_pose"] == pytest.approx([0, bend, -2 * bend] * 2 * pairs, abs=0.002)
    assert (info["standing_height"], info["torque_limits"][0]) == (0.292, [-3 * mass, 3 * mass])
    envs = Environments(task)
    assert not any(envs.step(np.zeros((4, 6 * pairs))).terminated.any() for _ in range(50))
    assert (task.height > 0.2).all()


def test_each_derived_value_can_be_overridden(tmp_path):
    given = {"robot.kp": 60, "robot.kp.*shin*": 90, "robot.kd.L0_hip_joint": 2, "robot.height": 0.33}
    given |= {
        "robot.pose.*thigh*": 0.6,
        "robot.pose.*shin*": -1.2,
        "robot.driven": "*thigh*,*shin*",
        "robot.weld_held": "off",
    }
    info = walker(tmp_path, urdf(), "ROBOT.XML", **given).describe()
    assert (info["kp"], info["default_pose"], info["standing_height"]) == ([60, 90] * 4, [0.6, -1.2] * 4, 0.33)
    assert (info["held_joints"][0]["name"], info["held_joints"][0]["kd"]) == ("L0_hip_joint", 2)


def test_a_packages_mesh_is_found_and_travels_with_the_robot(tmp_path):
    (tmp_path / "renamed/urdf").mkdir(parents=True)
    (mesh := tmp_path / "renamed/meshes/trunk.obj").parent.mkdir()
    mesh.write_text("".join(f"v {x} {y} {z}\n" for x, y, z in itertools.product((-0.1, 0.1), repeat=3)) + "f 1 2 3\n")
    text = urdf(trunk='<mesh filename="package://dog_description/meshes/trunk.obj"/>')
    model = walker(tmp_path / "renamed/urdf", text).sim.model
    assert (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH).sum() == 1
    assert linked_files(tmp_path / "renamed/urdf/robot.urdf") == [mesh]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (urdf(effort=0.1), "a.urdf", "cannot stand"),
        (urdf(trunk='<mesh filename="package://a/trunk.stl"/>'), "a.urdf", "trunk.stl is in no folder"),
        (urdf(trunk='<mesh filename="trunk.dae"/>'), "a.urdf", "convert it to STL or OBJ"),
        (
            urdf().replace('<sphere radius="0.02"/>', '<sphere radius="x"/>'),
            "a.urdf",
            "not a model that MuJoCo can read",
        ),
        (
            urdf().replace('<collision><geometry><sphere radius="0.02"/></geometry></collision>', ""),
            "a.urdf",
            "fewer than two",
        ),
        (urdf(), "a.urdf.xacro", "expand it first"),
    ],
    ids=range(6),
)
def test_a_robot_that_cannot_be_trained_is_refused_with_the_cause(tmp_path, text, name, message):
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        walker(tmp_path, text, name)


def test_a_humanoid_with_no_keyframe_gets_bent_knees_level_feet_and_held_arms(data):
    task = make(Walk, robot=data / "robots/unitree_g1/scene.xml", given={"robot.keyframe": "none"})
    pose = dict(zip(task.describe()["joint_order"], task.default_pose, strict=True))
    assert (task.robot.feet, len(pose)) == (("left_ankle_roll_link", "right_ankle_roll_link"), 12)
    assert 0.3 < pose["left_knee_joint"] < 1
    assert sum(pose[f"left_{name}_joint"] for name in ("hip_pitch", "knee", "ankle_pitch")) == pytest.approx(
        0, abs=0.02
    )
