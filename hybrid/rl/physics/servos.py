"""What a model's position servos are like."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.rl.arrays import Array

if TYPE_CHECKING:
    import mujoco


def torque_limits(model: mujoco.MjModel) -> Array:
    """[actuator, (least, most)], from the actuator's own range and its joint's."""
    joints, unbounded = model.actuator_trnid[:, 0], (-np.inf, np.inf)
    own = np.where(model.actuator_forcelimited[:, None], model.actuator_forcerange, unbounded)
    shared = np.where(model.jnt_actfrclimited[joints, None], model.jnt_actfrcrange[joints], unbounded)
    return np.stack([np.maximum(own[:, 0], shared[:, 0]), np.minimum(own[:, 1], shared[:, 1])], axis=1)


def describe_servos(model: mujoco.MjModel, pose: Array) -> list[dict[str, Any]]:
    """For `policy.json`."""
    joints = map(model.joint, model.actuator_trnid[:, 0])
    return [
        {
            "name": joint.name,
            "default_position": float(pose[joint.qposadr[0]]),
            "kp": float(model.actuator_gainprm[index, 0]),
            "kd": float(-model.actuator_biasprm[index, 2]),
            "torque_limits": torques.tolist() if np.isfinite(torques).all() else None,
            "joint_limits": joint.range.tolist() if joint.limited[0] else None,
        }
        for index, (joint, torques) in enumerate(zip(joints, torque_limits(model), strict=True))
    ]
