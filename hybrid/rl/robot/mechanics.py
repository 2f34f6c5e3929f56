"""Changes to a robot's model: its contacts, its servos, and the joints that it will not move."""

from pathlib import Path

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.tasks.ground import is_fixed

_SINGLE_AXIS = (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE)


def put_on_the_ground(spec: mujoco.MjSpec, timestep: float, rigid_contacts: bool) -> None:
    """On its file's ground or on a plane, with cheap contacts: a pyramidal cone, and no rolling friction."""
    spec.option.timestep = timestep
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_PYRAMIDAL, 1.0
    spec.option.tolerance = 1e-5
    for sensor in list(spec.sensors):
        spec.delete(sensor)

    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    ground = [
        geom
        for geom in spec.geoms
        if is_fixed(geom.parent)
        and (geom.contype or geom.conaffinity or geom.name in paired or geom.type == mujoco.mjtGeom.mjGEOM_PLANE)
    ]
    ground = ground or [spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.05))]
    # Explicit pairs carry a friction of their own, which randomisation would miss. Those within the robot stay.
    touching = set()
    for pair in list(spec.pairs):
        if {geom.name for geom in ground} & {pair.geomname1, pair.geomname2}:
            touching |= {pair.geomname1, pair.geomname2}
            spec.delete(pair)
    for geom in spec.geoms:
        if geom.contype or geom.conaffinity or geom.name in touching:
            geom.contype, geom.conaffinity, geom.condim, geom.margin = 1, 0, 3, 0.0
    for geom in ground:
        geom.contype, geom.conaffinity, geom.condim = 0, 1, 3
    # A foot that sinks in by centimetres, as Menagerie's do, would never count as lifted or as level.
    for geom in spec.geoms if rigid_contacts else ():
        geom.solimp = mujoco.MjSpec().default.geom.solimp


def make_servos(spec: mujoco.MjSpec, path: Path, clip_targets: bool) -> None:
    """One on each actuated joint, with its torque limits. A model with no actuators gets one on every joint."""
    if not spec.joints or spec.joints[0].type != mujoco.mjtJoint.mjJNT_FREE:
        raise UsageError(f"{path}: the first joint must be the robot's <freejoint>")
    for kind, parts in (("joint", spec.joints), ("body", spec.bodies)):
        for number, part in enumerate(parts):
            part.name = part.name or f"{kind}_{number}"
    for joint in () if spec.actuators else spec.joints:
        if joint.type in _SINGLE_AXIS:
            spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    movable = {joint.name for joint in spec.joints if joint.type in _SINGLE_AXIS}
    if not movable:
        raise UsageError(f"{path}: the robot has no joint to drive")
    for actuator in spec.actuators:
        if actuator.trntype != mujoco.mjtTrn.mjTRN_JOINT or actuator.target not in movable:
            raise UsageError(f'{path}: the actuator "{actuator.name}" must be the only one on a hinge or slide joint')
        movable.remove(actuator.target)
        is_motor = actuator.biastype == mujoco.mjtBias.mjBIAS_NONE
        if is_motor and actuator.ctrlrange.any():
            # A torque motor's control limits are torque limits too.
            low, high = sorted(actuator.gainprm[0] * actuator.ctrlrange)
            least, most = actuator.forcerange if actuator.forcerange.any() else (low, high)
            actuator.forcerange = max(low, least), min(high, most)
        # Gains and limits go into the joint's own units, which are those of actions and of `policy.json`.
        actuator.forcerange, actuator.gear[0] = sorted(actuator.forcerange * actuator.gear[0]), 1
        actuator.ctrlrange, actuator.ctrllimited = (0.0, 0.0), mujoco.mjtLimited.mjLIMITED_AUTO
        actuator.set_to_position(kp=1.0, kv=0.0, inheritrange=clip_targets)


def weld(spec: mujoco.MjSpec, model: mujoco.MjModel, qpos: Array, joints: set[str]) -> None:
    """Fix these joints at their angles in `qpos`."""
    for actuator in [actuator for actuator in spec.actuators if actuator.target in joints]:
        spec.delete(actuator)
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    for body in [body for body in spec.bodies if any(joint.name in joints for joint in body.joints)]:
        own, parent = data.body(body.name), data.body(model.body(body.name).parentid[0])
        inverse, quat = parent.xquat * (1, -1, -1, -1), np.zeros(4)
        mujoco.mju_mulQuat(quat, inverse, own.xquat)
        body.set_frame(body.parent.add_frame())
        body.pos, body.quat = (own.xpos - parent.xpos) @ parent.xmat.reshape(3, 3), quat
        body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
        for joint in list(body.joints):
            spec.delete(joint)
    for pair in list(spec.pairs):
        if _moves_with(spec.geom(pair.geomname1).parent) == _moves_with(spec.geom(pair.geomname2).parent):
            spec.delete(pair)


def _moves_with(body: mujoco.MjsBody) -> str:
    return str(body.name) if body.joints or body.name == "world" else _moves_with(body.parent)
