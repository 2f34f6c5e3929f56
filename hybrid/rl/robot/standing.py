"""Whether a robot can hold its default pose. One that cannot would train for hours and learn nothing."""

from pathlib import Path

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.physics.mjcf import compile_model
from hybrid.rl.physics.servos import torque_limits
from hybrid.rl.tasks.ground import remove_ground

_SECONDS, _LEAST_HEIGHT, _MOST_TILT = 2.0, 0.6, np.radians(30)


def check_standing(path: Path, spec: mujoco.MjSpec, feet: tuple[str, ...], height: float) -> None:
    """On a plane. A biped needs a policy to balance, so its base is kept upright and can only sink."""
    spec = spec.copy()
    remove_ground(spec)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), contype=0, conaffinity=1)
    model = compile_model(spec)
    data, home, joints = mujoco.MjData(model), model.key("home").qpos, model.actuator_trnid[:, 0]
    data.qpos, data.ctrl = home, home[model.jnt_qposadr[joints]]
    limits, is_saturated = torque_limits(model), np.zeros(model.nu, bool)
    mujoco.set_mju_user_warning(lambda text: None)
    for _ in range(round(_SECONDS / model.opt.timestep)):
        mujoco.mj_step(model, data)
        torques = data.qfrc_actuator[model.jnt_dofadr[joints]]
        is_saturated |= (torques <= 0.99 * limits[:, 0]) | (torques >= 0.99 * limits[:, 1])
        if len(feet) == 2:
            data.qpos[[0, 1, 3, 4, 5, 6]], data.qvel[[0, 1, 3, 4, 5]] = home[[0, 1, 3, 4, 5, 6]], 0
    weak = [model.joint(joint).name for joint in joints[is_saturated]]
    if data.warning.number.any():
        fault, fix = "its simulation blows up", "raise physics.substeps or robot.armature, or lower robot.kp"
    elif data.qpos[2] < _LEAST_HEIGHT * height and weak:
        fault, fix = f"it collapses, with {', '.join(weak[:4])} at the torque limit", "straighten robot.pose"
    elif data.qpos[2] < _LEAST_HEIGHT * height:
        fault, fix = (
            f"it sinks from {height:.2f} m to {data.qpos[2]:.2f} m",
            "raise robot.kp, which the task walk derives",
        )
    elif data.xmat[model.jnt_bodyid[0], 8] < np.cos(_MOST_TILT):
        fault, fix = "it tips over", f"change robot.pose, or robot.feet, which are {', '.join(feet)}"
    else:
        return
    raise UsageError(
        f"{path}: the robot cannot stand: {fault}; with --set, {fix}; or train anyway with robot.check=off"
    )
