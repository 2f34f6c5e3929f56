"""The terms of any robot with a floating base."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics.rotations import rotation_matrices
from hybrid.rl.robot.preparation import Robot, prepare_robot
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.servos import ServoTask

_CONTROL_SECONDS = 0.02


class BaseSensors:
    """It is a class of its own, to be named after `ServoTask`, because these come first in an observation."""

    angular_velocity: Array
    gravity: Array

    @terms.observation(noise=0.2)
    def observation_angular_velocity(self) -> Array:
        """gyro, in the base's frame, rad/s"""
        return self.angular_velocity

    @terms.observation(noise=0.05)
    def observation_gravity(self) -> Array:
        """unit vector that points down, in the base's frame"""
        return self.gravity


class LeggedTask(ServoTask, BaseSensors):
    """Control runs at 50 Hz. The base's x axis points forward, and its z axis up."""

    fields = ("site_xpos",)
    robot: Robot

    @classmethod
    def default_robot(cls) -> Path:
        raise UsageError("walk needs --robot FILE, in MJCF or URDF; quadruped-walk has a robot of its own")

    def model(self) -> mujoco.MjSpec:
        self.substeps = self.settings.get("physics.substeps", 2, 1, 100)
        path = self.task_setup.robot or self.default_robot()
        spec, self.robot = prepare_robot(path, self.settings, _CONTROL_SECONDS / self.substeps)
        return spec

    def driven(self) -> list[int]:
        model = self.sim.model
        return [n for n, joint in enumerate(model.actuator_trnid[:, 0]) if model.joint(joint).name in self.robot.driven]

    def prepare(self) -> None:
        super().prepare()
        self.foot_sites = [self.sim.model.site(name).id for name in self.robot.feet]

    def sense(self) -> None:
        """Vectors are in the base's frame."""
        super().sense()
        qvel = self.sim.qvel
        self.rotation = rotation_matrices(self.sim.qpos[:, 3:7])
        self.gravity = -self.rotation[:, 2]
        self.velocity = np.einsum("nij,ni->nj", self.rotation, qvel[:, :3])
        self.angular_velocity = qvel[:, 3:6]

    @terms.randomisation(0.02)
    def randomisation_centre_of_mass(self, ids: Array, metres: float) -> None:
        self.vary("centre_of_mass", ids, self.rng.uniform(-metres, metres, (len(ids), 3)))

    @terms.randomisation(0.2)
    def randomisation_start_velocity(self, ids: Array, most: float) -> None:
        self.start_qvel[ids, :6] += self.rng.uniform(-most, most, (len(ids), 6))

    @terms.randomisation(0.5, every=8)
    def randomisation_push(self, ids: Array, speed: float) -> None:
        self.sim.push(ids, self.rng.uniform(-speed, speed, (len(ids), 2)))

    @terms.privileged()
    def privileged_velocity(self) -> Array:
        return np.asarray(self.velocity)

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        return described | {"held_joints": [*described["held_joints"], *self.robot.welded], "base_height": self.home[2]}
