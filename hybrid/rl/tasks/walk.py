"""Walking at a commanded velocity. The robots are in `robots.py`."""

from abc import abstractmethod
from typing import Any, ClassVar

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics.rotations import rotation_matrices
from hybrid.rl.tasks.ground import Ground
from hybrid.rl.tasks.task import ActionSpace, MujocoTask, TaskSetup

ACTION_SCALE = 0.25
"""Radians of joint target per unit of action."""
_ACTION_LIMIT = 6.0
_MAX_TILT = np.radians(60)

# Domain randomisation, drawn anew for each episode.
_FRICTION = (0.4, 1.2)
_MASS = (0.85, 1.15)
_GAINS = (0.85, 1.15)
# Half-widths of the uniform noise on each sensor.
_NOISE = {"angular_velocity": 0.2, "gravity": 0.05, "joint_position": 0.01, "joint_velocity": 1.0}
# Mean seconds between events.
_PUSH_EVERY, _COMMAND_EVERY = 8.0, 8.0


class Walk(MujocoTask):
    """Follow a command of forward, sideways and turning speed for 20 s at 50 Hz. A fall ends the episode.

    An action is an offset from the default pose for each driven joint's position servo.
    """

    episode_steps = 1000
    fields = ("site_xpos",)

    feet: ClassVar[dict[str, float]]
    """Each foot's site, and where in the gait cycle its swing begins."""
    sole = 0.0
    """How far a foot's site is above the ground when the foot stands on it."""
    gait_hertz = 2.0
    swing_height = 0.08
    height: float
    """Of the base, in metres, when walking."""
    keyframe = "home"
    driven = slice(None)
    """The actuators that the policy drives. The others hold the default pose."""
    commands = ((-0.6, -0.4, -0.8), (1.0, 0.4, 0.8))
    push_speed = 0.5
    weights: ClassVar[dict[str, float]] = {
        "tracking": 2.0,
        "turning": 0.75,
        "bounce": -2.0,
        "wobble": -0.05,
        "tilt": -2.0,
        "height": -50.0,
        "action_rate": -0.01,
        "pose": -0.05,
        "contact": 0.5,
        "swing": 1.0,
    }
    """Reward per second for each term of `_terms`."""

    def __init__(self, setup: TaskSetup) -> None:
        self.robot_file = setup.robot
        super().__init__(setup)
        model = self.sim.model
        self._all_joints = model.actuator_trnid[:, 0]
        joints = self._all_joints[self.driven]
        self._qpos_index, self._qvel_index = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._home = model.key(self.keyframe).qpos.copy()
        self._ctrl = np.tile(self._home[model.jnt_qposadr[self._all_joints]], (self.count, 1))
        self._sites = [model.site(name).id for name in self.feet]
        self._ground = Ground(model)
        self._stand_on_the_ground()
        self._offsets = np.array(list(self.feet.values()))
        limit, ones = np.full(len(joints), _ACTION_LIMIT, np.float32), np.ones(len(joints), np.float32)
        self.actions = ActionSpace(-limit, limit, centre=0 * ones, scale=ones)
        self._noise = np.concatenate(
            [
                np.full(3 if name in ("angular_velocity", "gravity") else len(joints), size)
                for name, size in _NOISE.items()
            ]
        )

        self.command = np.zeros((self.count, 3))
        self.gait_phase = np.zeros(self.count)
        """Where each robot is in its gait cycle, from 0 to 1."""
        self._last_action = np.zeros((self.count, len(joints)))
        self._dynamics = np.ones((self.count, 3))
        self._sense()

    def _stand_on_the_ground(self) -> None:
        """A keyframe is usually made for a floor at 0. On any other ground, the lowest foot is put down on it."""
        data = mujoco.MjData(self.sim.model)
        data.qpos = self._home
        mujoco.mj_kinematics(self.sim.model, data)
        feet = data.site_xpos[self._sites]
        if (ground := self._ground(feet)).any():
            self._home[2] -= (feet[:, 2] - self.sole - ground).min()

    @abstractmethod
    def model(self) -> mujoco.MjSpec:
        """A floating base first, position servos, a site at each sole, and the keyframe."""

    def reset(self, ids: Array) -> None:
        count, rng = len(ids), self.rng
        self._dynamics[ids] = np.stack([rng.uniform(*span, count) for span in (_FRICTION, _MASS, _GAINS)], axis=1)
        self.sim.vary(ids, *self._dynamics[ids].T)
        qpos = np.tile(self._home, (count, 1))
        qpos[:, 2] += 0.02
        qpos[:, self._qpos_index] += rng.uniform(-0.05, 0.05, (count, len(self._qpos_index)))
        qvel = np.zeros((count, self.sim.model.nv))
        qvel[:, :6] = rng.uniform(-0.2, 0.2, (count, 6))
        self.sim.reset(ids, qpos, qvel)
        self.command[ids] = rng.uniform(*self.commands, (count, 3))
        self.gait_phase[ids] = rng.random(count)
        self._last_action[ids] = 0.0
        self._sense()

    def step(self, action: Array) -> tuple[Array, Array]:
        if len(pushed := self._every(_PUSH_EVERY)):
            self.sim.push(pushed, self.rng.uniform(-self.push_speed, self.push_speed, (len(pushed), 2)))
        self._ctrl[:, self.driven] = self._home[self._qpos_index] + ACTION_SCALE * action
        self.sim.step(self._ctrl, self.substeps)
        self.gait_phase = (self.gait_phase + self.gait_hertz * self.dt) % 1.0
        self._sense()
        self._velocity_error = np.linalg.norm(self.command[:, :2] - self._velocity[:, :2], axis=1)
        self._turn_error = np.abs(self.command[:, 2] - self._spin[:, 2])
        terms = self._terms(action)
        # A subclass with a `step` of its own may have weights of its own.
        if self.weights.keys() != terms.keys() and (type(self).step is Walk.step or terms.keys() - self.weights.keys()):
            wrong = sorted(self.weights.keys() - terms.keys() or terms.keys() - self.weights.keys())[0]
            fault = "lacks" if wrong in terms else "has the unknown"
            raise UsageError(f'{type(self).__name__}.weights {fault} "{wrong}"; the terms are {", ".join(terms)}')
        reward = sum(self.weights[name] * term for name, term in terms.items())
        self._last_action[:] = action
        if len(changed := self._every(_COMMAND_EVERY)):
            self.command[changed] = self.rng.uniform(*self.commands, (len(changed), 3))
        fallen = (self._gravity[:, 2] > -np.cos(_MAX_TILT)) | (self._height < 0.5 * self.height)
        # The reward is clipped at 0. If it could be negative, falling over would be the best policy.
        return np.maximum(reward, 0.0) * self.dt, fallen

    def _terms(self, action: Array) -> dict[str, Array]:
        cycle = (self.gait_phase[:, None] - self._offsets) % 1.0
        swinging = cycle < 0.5
        lift = self.swing_height * np.sin(2 * np.pi * cycle)
        on_arc = np.exp(-np.square((self._foot_height - lift) / (0.6 * self.swing_height)))
        return {
            "tracking": np.exp(-np.square(self._velocity_error) / 0.25),
            "turning": np.exp(-np.square(self._turn_error) / 0.25),
            "bounce": np.square(self._velocity[:, 2]),
            "wobble": np.square(self._spin[:, :2]).sum(axis=1),
            "tilt": np.square(self._gravity[:, :2]).sum(axis=1),
            "height": np.square(self._height - self.height),
            "action_rate": np.square(action - self._last_action).sum(axis=1),
            "pose": np.abs(self._pose).sum(axis=1),
            "contact": ((self._foot_height < 0.01) != swinging).mean(axis=1),
            "swing": 2 * (on_arc * swinging).mean(axis=1),
        }

    def _every(self, seconds: float) -> Array:
        return np.flatnonzero(self.rng.random(self.count) < self.dt / seconds)

    def _sense(self) -> None:
        """Noise-free readings. Vectors are in the base's frame."""
        qpos, qvel = self.sim.qpos, self.sim.qvel
        rotation = rotation_matrices(qpos[:, 3:7])
        self._gravity = -rotation[:, 2]
        self._velocity = np.einsum("nij,ni->nj", rotation, qvel[:, :3])
        self._spin = qvel[:, 3:6]
        self._pose = qpos[:, self._qpos_index] - self._home[self._qpos_index]
        feet = self.sim.fields["site_xpos"][:, self._sites]
        self._height, self._foot_height = qpos[:, 2] - self._ground(qpos), feet[..., 2] - self.sole - self._ground(feet)

    def _observations(self) -> dict[str, Array]:
        angle = 2 * np.pi * self.gait_phase
        return {
            "angular_velocity": self._spin,
            "gravity": self._gravity,
            "joint_position": self._pose,
            "joint_velocity": self.sim.qvel[:, self._qvel_index],
            "last_action": self._last_action,
            "command": self.command,
            "gait_phase": np.stack([np.sin(angle), np.cos(angle)], axis=1),
        }

    def observe(self) -> Array:
        obs = np.concatenate(list(self._observations().values()), axis=1)
        obs[:, : len(self._noise)] += self._noise * self.rng.uniform(-1, 1, (self.count, len(self._noise)))
        return obs

    def privileged(self) -> Array:
        return np.concatenate([self._velocity, self._height[:, None], self._foot_height, self._dynamics], axis=1)

    def measures(self) -> dict[str, Array]:
        return {"velocity_error": self._velocity_error, "turn_error": self._turn_error}

    def describe(self) -> dict[str, Any]:
        model = self.sim.model
        servos = [
            {
                "name": model.joint(joint).name,
                "default_position": float(self._home[model.jnt_qposadr[joint]]),
                "kp": float(model.actuator_gainprm[index, 0]),
                "kd": float(-model.actuator_biasprm[index, 2]),
            }
            for index, joint in enumerate(self._all_joints)
        ]
        driven = servos[self.driven]
        return {
            "observation_layout": [
                {"name": name, "size": part.shape[1], "meaning": _MEANINGS[name]}
                for name, part in self._observations().items()
            ],
            "joint_order": [servo["name"] for servo in driven],
            "default_pose": [servo["default_position"] for servo in driven],
            "action_scale": ACTION_SCALE,
            "kp": [servo["kp"] for servo in driven],
            "kd": [servo["kd"] for servo in driven],
            "held_joints": [servo for servo in servos if servo not in driven],
            "gait_hertz": self.gait_hertz,
            "command_low": self.commands[0],
            "command_high": self.commands[1],
        }


_MEANINGS = {
    "angular_velocity": "gyro, in the base's frame, rad/s",
    "gravity": "unit vector that points down, in the base's frame",
    "joint_position": "angle minus default_pose, in joint_order, rad",
    "joint_velocity": "in joint_order, rad/s",
    "last_action": "the policy's previous output; zeros at the start",
    "command": "forward m/s, leftward m/s, anticlockwise rad/s",
    "gait_phase": "sin and cos of 2*pi*gait_hertz*seconds",
}
