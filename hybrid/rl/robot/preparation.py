"""Everything that a task needs to know of a robot. Each is worked out from its file, unless a setting gives it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics.mjcf import compile_model
from hybrid.rl.physics.servos import describe_servos, torque_limits
from hybrid.rl.robot import mechanics
from hybrid.rl.robot.anatomy import Anatomy, Foot, within_limits
from hybrid.rl.robot.standing import check_standing
from hybrid.rl.robot.urdf import read_robot
from hybrid.rl.tasks.choices import TaskSettings

# In radians: how far a servo gives under its share of the weight at a lever of the base's height, and how far before it
# reaches its torque limit.
_SAG, _SATURATION = 0.42, 0.5
_DAMPING_RATIO, _HELD_HERTZ = 0.35, 5.0
# A rotor's inertia in kg m² for each N m/rad of kp, as Go2's is.
_ARMATURE = 0.01 / 35


@dataclass(frozen=True)
class Robot:
    feet: tuple[str, ...]
    """Each is a site."""
    sole: float
    """How far a foot's site is above the ground when the foot stands on it."""
    height: float
    """Of the base, when walking."""
    gait_offsets: Array
    driven: tuple[str, ...]
    sideways: list[str]
    """The joints that roll or yaw a leg."""
    welded: list[dict[str, Any]]
    """The held joints that the model no longer has, for `policy.json`."""


def prepare_robot(path: Path, settings: TaskSettings, timestep: float) -> tuple[mujoco.MjSpec, Robot]:
    """The model gets position servos, a site at each foot, and a keyframe `home` with the robot on a floor at 0."""
    spec, is_urdf = read_robot(path)
    mechanics.make_servos(spec, path, settings.get("robot.clip_targets", False))
    mechanics.put_on_the_ground(spec, timestep, settings.get("robot.rigid_contacts", True))
    model = compile_model(spec)
    joints = model.actuator_trnid[:, 0]
    names = [model.joint(joint).name for joint in joints]
    anatomy, feet = _stand(path, model, settings, names)
    floor = min(map(anatomy.underside, feet))
    qpos, clearance = anatomy.data.qpos.copy(), float(anatomy.data.qpos[2] - floor)
    # A keyframe's own height allows for the legs' sag.
    qpos[2] = qpos[2] if abs(floor) < 0.03 else clearance
    legs = {joint for foot in feet for joint in anatomy.leg(foot.body)}
    driven = _driven(path, settings, names, [joint in legs for joint in joints])
    height = settings.get("robot.height", round(clearance, 3), 1e-3)
    weight = model.body_subtreemass[anatomy.base] * np.linalg.norm(model.opt.gravity)
    load = np.where(np.isin(joints, list(legs)), weight * height / min(len(feet) // 2, 2), np.nan)
    _tune(spec, anatomy, settings, load, timestep, is_urdf)
    held = [servo for servo in describe_servos(compile_model(spec), qpos) if servo["name"] not in driven]
    welded = held if settings.get("robot.weld_held", True) else []
    sole = float(np.mean([anatomy.place(foot)[2] - anatomy.underside(foot) for foot in feet]))
    robot = Robot(
        tuple(foot.name for foot in feet),
        settings.get("robot.sole", round(sole, 6)),
        height,
        anatomy.gait_offsets(feet),
        driven,
        [model.joint(joint).name for joint in legs if not anatomy.pitches(joint)],
        welded,
    )
    _finish(spec, model, qpos, feet, {servo["name"] for servo in welded})
    if settings.get("robot.check", True) and settings.is_new:
        check_standing(path, spec, robot.feet, clearance)
    return spec, robot


def _stand(path: Path, model: mujoco.MjModel, settings: TaskSettings, names: list[str]) -> tuple[Anatomy, list[Foot]]:
    keys = [model.key(index).name for index in range(model.nkey)]
    usual = next((key for key in keys if key.lower().startswith(("home", "stand"))), "none")
    if (key := settings.get("robot.keyframe", usual)) not in (*keys, "none"):
        raise UsageError(
            f'{path}: no keyframe is named "{key}"; --set robot.keyframe= one of {", ".join([*keys, "none"])}'
        )
    anatomy = Anatomy(model, model.key(key).qpos if key in keys else within_limits(model, model.qpos0))
    feet = []
    for name in settings.get("robot.feet", tuple(anatomy.find_feet())):
        if not (foot := anatomy.foot(name)):
            raise UsageError(f'{path}: no site, geom or body on a solid limb is named "{name}"; --set robot.feet=A,B,…')
        feet.append(foot)
    if len(feet) < 2:
        raise UsageError(f"{path}: fewer than two limbs reach the ground; name their ends with --set robot.feet=A,B,…")
    if key not in keys:
        anatomy.crouch(feet)
    qpos, places = anatomy.data.qpos.copy(), model.jnt_qposadr[model.actuator_trnid[:, 0]]
    qpos[places] = settings.by_joint("robot.pose", names, qpos[places] if key in keys else qpos[places].round(3))
    anatomy.pose(qpos)
    return anatomy, feet


def _driven(path: Path, settings: TaskSettings, names: list[str], is_leg: list[bool]) -> tuple[str, ...]:
    patterns = settings.get("robot.driven", tuple(name for name, wanted in zip(names, is_leg, strict=True) if wanted))
    matches = {text: {name for name in names if name == text or fnmatchcase(name, text)} for text in patterns or [""]}
    for text in (text for text, found in matches.items() if not found):
        raise UsageError(f'{path}: robot.driven has "{text}", which matches none of {", ".join(names)}')
    return tuple(name for name in names if any(name in found for found in matches.values()))


def _tune(
    spec: mujoco.MjSpec, anatomy: Anatomy, settings: TaskSettings, load: Array, timestep: float, is_urdf: bool
) -> None:
    """Set each servo's gains. `load` is in N m, and NaN for a joint that is in no leg."""
    model = anatomy.model
    joints = model.actuator_trnid[:, 0]
    names, dofs = [model.joint(joint).name for joint in joints], model.jnt_dofadr[joints]
    inertia, limits = anatomy.inertias(joints) - model.dof_armature[dofs], torque_limits(model)
    stiffness = np.where(
        np.isnan(load), (inertia + model.dof_armature[dofs]) * (2 * np.pi * _HELD_HERTZ) ** 2, load / _SAG
    )
    stiffness = np.minimum(stiffness, np.abs(limits).min(axis=1) / _SATURATION)
    # A joint with next to no inertia would shake at this time step. Real ones have a rotor, which URDF leaves out.
    armature = np.where(
        model.dof_armature[dofs] > 0, model.dof_armature[dofs], _rounded(_ARMATURE * stiffness * is_urdf)
    )
    inertia += (armature := settings.by_joint("robot.armature", names, armature, 0))
    kp = settings.by_joint("robot.kp", names, _rounded(np.minimum(stiffness, inertia / timestep**2)), 1e-6)
    damping = settings.by_joint("robot.damping", names, model.dof_damping[dofs], 0)
    wanted = 2 * _DAMPING_RATIO * np.sqrt(kp * inertia)
    kd = settings.by_joint("robot.kd", names, _rounded(np.maximum(wanted - damping, wanted / 10)), 0)
    for index, (actuator, name) in enumerate(zip(spec.actuators, names, strict=True)):
        actuator.gainprm[0], actuator.biasprm[1:3] = kp[index], (-kp[index], -kd[index])
        spec.joint(name).armature, spec.joint(name).damping[0] = armature[index], damping[index]


def _rounded(values: Array) -> Array:
    return np.array([float(f"{value:.3g}") for value in values])


def _finish(spec: mujoco.MjSpec, model: mujoco.MjModel, qpos: Array, feet: list[Foot], welded: set[str]) -> None:
    for foot in feet:
        if spec.site(foot.name) is None:
            spec.body(model.body(foot.body).name).add_site(name=foot.name, pos=foot.point, group=5)
    for key in list(spec.keys):
        spec.delete(key)
    if welded:
        mechanics.weld(spec, model, qpos, welded)
    spec.add_key(name="home", qpos=np.delete(qpos, [model.joint(name).qposadr[0] for name in welded]))
