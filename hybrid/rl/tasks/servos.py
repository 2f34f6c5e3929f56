"""The terms of any robot whose joints are position servos."""

import math
from typing import Any

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.physics.servos import describe_servos
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.composed import TermTask
from hybrid.rl.tasks.spaces import ActionSpace

Range = tuple[float, float]

_ACTION_LIMIT = 6.0


class ServoTask(TermTask):
    """Each driven joint's target is `neutral` plus `actions.scale` times its action.

    The model has a keyframe `home`, which is the default pose, and a servo for each driven or held joint.
    """

    def driven(self) -> list[int]:
        """The actuators that the policy drives. The others hold the default pose."""
        return list(range(self.sim.model.nu))

    def prepare(self) -> None:
        model, self._driven = self.sim.model, self.driven()
        self.joints = model.actuator_trnid[self._driven, 0]
        self.qpos_index, self.qvel_index = model.jnt_qposadr[self.joints], model.jnt_dofadr[self.joints]
        self.home = model.key("home").qpos.copy()
        self.default_pose = self.home[self.qpos_index]
        self.joint_limits = np.where(
            model.jnt_limited[self.joints, None], model.jnt_range[self.joints], (-np.inf, np.inf)
        )
        self.action_scale = self.settings.get("actions.scale", 0.25, 1e-6)
        limit, ones = np.full(len(self.joints), _ACTION_LIMIT, np.float32), np.ones(len(self.joints), np.float32)
        self.actions = ActionSpace(-limit, limit, centre=0 * ones, scale=ones)
        # The physics can change a target only between its own steps.
        seconds = self.settings.get("actions.delay", (0.0, 0.0), 0, 1)
        self._delays = tuple(math.ceil(end / model.opt.timestep - 1e-9) for end in seconds)
        self._delay = np.zeros(self.count, int)
        self._servo_index = model.jnt_qposadr[model.actuator_trnid[:, 0]]
        held = self.home[self._servo_index]
        self._targets = np.tile(held, (self.count, 1 + math.ceil(self._delays[1] / self.substeps), 1))
        """The newest first."""
        self.encoder_bias = np.zeros((self.count, len(self.joints)))
        self.variation: dict[str, Array] = {}
        """What the randomisations drew for each environment, as arguments of `sim.vary`."""

    def neutral(self) -> Array:
        """The targets that an action of 0 gives."""
        return np.asarray(self.default_pose)

    def start(self, ids: Array) -> None:
        self.start_qpos[ids], self.start_qvel[ids] = self.home, 0.0

    def begin(self, ids: Array) -> None:
        if self.variation:
            self.sim.vary(ids, **{name: values[ids] for name, values in self.variation.items()})
        if self._delays[1]:
            self._delay[ids] = self.rng.integers(self._delays[0], self._delays[1], len(ids), endpoint=True)
            self._targets[ids] = self.start_qpos[ids][:, None, self._servo_index]
        super().begin(ids)

    def act(self) -> None:
        self._targets[:, 1:] = self._targets[:, :-1]
        # A servo sees its joint through the same encoder as the policy does.
        self._targets[:, 0, self._driven] = self.neutral() + self.action_scale * self.action - self.encoder_bias
        if not self._delays[1]:
            self.sim.step(self._targets[:, 0], self.substeps)
            return
        rows = np.arange(self.count)
        for substep in range(self.substeps):
            self.sim.step(self._targets[rows, (self._delay - substep + self.substeps - 1) // self.substeps], 1)

    def sense(self) -> None:
        self.joint_position = self.sim.qpos[:, self.qpos_index]
        self.joint_velocity = self.sim.qvel[:, self.qvel_index]

    def vary(self, name: str, ids: Array, values: Array) -> None:
        self.variation.setdefault(name, np.ones((self.count, *values.shape[1:])))[ids] = values

    @terms.randomisation((0.4, 1.2))
    def randomisation_friction(self, ids: Array, span: Range) -> None:
        self.vary("friction", ids, self.rng.uniform(*span, len(ids)))

    @terms.randomisation((0.85, 1.15))
    def randomisation_mass(self, ids: Array, factors: Range) -> None:
        self.vary("mass", ids, self.rng.uniform(*factors, len(ids)))

    @terms.randomisation((0.85, 1.15))
    def randomisation_gains(self, ids: Array, factors: Range) -> None:
        self.vary("gains", ids, self.rng.uniform(*factors, len(ids)))

    @terms.randomisation((0.8, 1.2))
    def randomisation_armature(self, ids: Array, factors: Range) -> None:
        self.vary("armature", ids, self.rng.uniform(*factors, len(ids)))

    @terms.randomisation(0.015)
    def randomisation_encoder_bias(self, ids: Array, radians: float) -> None:
        self.encoder_bias[ids] = self.rng.uniform(-radians, radians, (len(ids), len(self.joints)))

    @terms.randomisation(0.05)
    def randomisation_start_pose(self, ids: Array, radians: float) -> None:
        self.start_qpos[ids[:, None], self.qpos_index] += self.rng.uniform(
            -radians, radians, (len(ids), len(self.joints))
        )

    @terms.observation(noise=0.01)
    def observation_joint_position(self) -> Array:
        """angle minus default_pose, in joint_order, rad"""
        return np.asarray(self.joint_position - self.default_pose + self.encoder_bias)

    @terms.observation(noise=1.0)
    def observation_joint_velocity(self) -> Array:
        """in joint_order, rad/s"""
        return self.joint_velocity

    @terms.observation()
    def observation_last_action(self) -> Array:
        """the policy's previous output; zeros at the start"""
        return self.action

    @terms.reward
    def reward_alive(self) -> Array:
        return np.ones(self.count)

    @terms.reward
    def reward_action_rate(self) -> Array:
        return squared(self.action - self.previous_action)

    @terms.reward
    def reward_joint_limits(self, margin: float = 0.05) -> Array:
        low, high = self.joint_limits.T
        return np.asarray(
            np.maximum(low + margin - self.joint_position, self.joint_position + margin - high).clip(0).sum(1)
        )

    @terms.reward
    def reward_torque(self) -> Array:
        """Squared, at the servos' nominal gains."""
        model, driven = self.sim.model, self._driven
        errors = self._targets[:, 0, driven] - self.joint_position
        return squared(
            model.actuator_gainprm[driven, 0] * errors + model.actuator_biasprm[driven, 2] * self.joint_velocity
        )

    def describe(self) -> dict[str, Any]:
        servos = describe_servos(self.sim.model, self.home)
        driven = [servos[index] for index in self._driven]
        columns = {"joint_order": "name", "default_pose": "default_position", "kp": "kp", "kd": "kd"}
        columns |= {"torque_limits": "torque_limits", "joint_limits": "joint_limits"}
        return super().describe() | {
            **{name: [servo[key] for servo in driven] for name, key in columns.items()},
            "action_scale": self.action_scale,
            "held_joints": [servo for servo in servos if servo not in driven],
            "physics_timestep": self.sim.model.opt.timestep,
        }


def squared(vectors: Array) -> Array:
    """Each row's squared length."""
    return np.asarray(np.einsum("ni,ni->n", vectors, vectors))
