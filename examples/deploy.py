"""Run a walking policy in plain MuJoCo, from its ONNX file alone. Nothing here imports hybrid.

    python examples/deploy.py runs/go2/policy.onnx scene.xml 0.5 0 0

The numbers are the command: forward and leftward in m/s, and anticlockwise in rad/s. On a robot, `Controller` stays
as it is, and the readings come from its IMU and encoders.
"""

import json
import sys
from collections import deque

import mujoco
import numpy as np
import onnxruntime


class Controller:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.info = {name: json.loads(text) for name, text in self.session.get_modelmeta().custom_metadata_map.items()}
        self.action, self.steps = np.zeros(self.info["action_size"]), 0
        self.frames = deque(maxlen=self.info["observation_history"])

    def targets(self, gyro, gravity, angles, speeds, command):
        """Call it `control_hertz` times a second. Angles, speeds and the result are in `joint_order`."""
        info = self.info
        phase = 2 * np.pi * info["gait_hertz"] * self.steps / info["control_hertz"]
        is_walking = any(command) or not info["gait_stops"]
        parts = {
            "angular_velocity": gyro,
            "gravity": gravity,
            "joint_position": angles - info["default_pose"],
            "joint_velocity": speeds,
            "last_action": self.action,
            "command": command,
            "gait_phase": np.array([np.sin(phase), np.cos(phase)]) * is_walking,
        }
        frame = np.concatenate([parts[part["name"]] for part in info["observation_layout"]])
        self.frames.extend([frame] * (1 if self.steps else self.frames.maxlen))
        self.action = self.session.run(["action"], {"obs": np.concatenate(self.frames, dtype=np.float32)[None]})[0][0]
        self.steps += 1
        return info["default_pose"] + info["action_scale"] * self.action


def simulate(controller, scene, command, seconds=10):
    """The servos are a PD loop of our own, at 1 kHz. Returns the base's velocity in its own frame, at each step."""
    model, info = mujoco.MjModel.from_xml_path(scene), controller.info
    model.opt.timestep = 0.001
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ACTUATION)
    data, held, count = mujoco.MjData(model), info["held_joints"], info["action_size"]
    joints = [model.joint(name) for name in info["joint_order"] + [joint["name"] for joint in held]]
    angle, speed = [joint.qposadr[0] for joint in joints], [joint.dofadr[0] for joint in joints]
    kp, kd, limits = (info[name] + [joint[name] for joint in held] for name in ("kp", "kd", "torque_limits"))
    least, most = np.transpose([limit or (-np.inf, np.inf) for limit in limits])
    targets = np.array(info["default_pose"] + [joint["default_position"] for joint in held])
    data.qpos[2], data.qpos[angle] = info["base_height"] + 0.02, targets
    velocities, rotation = [], np.zeros((3, 3))
    for _ in range(round(seconds * info["control_hertz"])):
        mujoco.mju_quat2Mat(rotation.ravel(), data.qpos[3:7])
        readings = data.qvel[3:6], -rotation[2], data.qpos[angle[:count]], data.qvel[speed[:count]]
        targets[:count] = controller.targets(*readings, command)
        for _ in range(round(1000 / info["control_hertz"])):
            data.qfrc_applied[speed] = np.clip(kp * (targets - data.qpos[angle]) - kd * data.qvel[speed], least, most)
            mujoco.mj_step(model, data)
        velocities.append([*(data.qvel[:3] @ rotation)[:2], data.qvel[5]])
    return np.array(velocities), data


if __name__ == "__main__":
    velocities, data = simulate(Controller(sys.argv[1]), sys.argv[2], [float(number) for number in sys.argv[3:6]])
    print(f"mean velocity {velocities.mean(axis=0).round(2)}, final height {data.qpos[2]:.2f} m")
