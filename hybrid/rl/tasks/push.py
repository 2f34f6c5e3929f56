"""An arm pushes a cube to a target."""

from pathlib import Path
from typing import Any, ClassVar

import mujoco
import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.physics.mjcf import read_model
from hybrid.rl.physics.rotations import rotation_matrices
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.servos import ServoTask, squared
from hybrid.rl.tasks.task import Marker

_CUBE, _CUBE_VELOCITY, _CUBE_ATTITUDE = slice(2, 4), slice(2, 4), slice(5, 9)
# From the cube's middle to the finger's, when they touch.
_CONTACT_DISTANCE = 0.05


class ArmPush(ServoTask):
    """Control runs at 25 Hz, and each action moves the servos' targets from where the joints are."""

    substeps, fields = 4, ("site_xpos",)
    weights: ClassVar[dict[str, float]] = {"approach": 0.5, "closeness": 2.0, "success": 1.0, "action_rate": -0.01}
    defaults: ClassVar[dict[str, Any]] = {
        "actions.scale": 0.08,
        "randomisations.friction": (0.3, 0.8),
        "observations.joint_position.noise": 0.002,
        "observations.joint_velocity.noise": 0.05,
    }

    def model(self) -> mujoco.MjSpec:
        return read_model(Path(__file__).with_name("push.xml"))

    def prepare(self) -> None:
        super().prepare()
        self.episode_steps = max(1, round(self.settings.get("episode.seconds", 6.0, 0, 3600) / self.dt))
        self.tolerance = self.settings.get("episode.tolerance", 0.03, 0)
        self.target = np.tile(self.home[_CUBE], (self.count, 1))

    def neutral(self) -> Array:
        return np.asarray(self.joint_position + self.encoder_bias)

    def sense(self) -> None:
        super().sense()
        self.cube, self.finger = self.sim.qpos[:, _CUBE], self.sim.fields["site_xpos"][:, 0, :2]
        self.distance = np.sqrt(squared(self.target - self.cube))

    @terms.randomisation(0.06)
    def randomisation_cube(self, ids: Array, metres: float) -> None:
        turn = self.rng.uniform(0, np.pi, len(ids))
        self.start_qpos[ids, _CUBE] += self.rng.uniform(-metres, metres, (len(ids), 2))
        self.start_qpos[ids, _CUBE_ATTITUDE] = np.stack([np.cos(turn), 0 * turn, 0 * turn, np.sin(turn)], axis=1)

    @terms.command((0.08, 0.15))
    def command_target(self, ids: Array, distances: tuple[float, float]) -> None:
        """In any direction from the cube."""
        angle, distance = self.rng.uniform(0, 2 * np.pi, len(ids)), self.rng.uniform(*distances, (len(ids), 1))
        self.target[ids] = self.start_qpos[ids, _CUBE] + distance * np.stack([np.cos(angle), np.sin(angle)], axis=1)

    @terms.observation(noise=0.002)
    def observation_cube(self) -> Array:
        """from the finger to the cube, as x and y on the table, m"""
        return np.asarray(self.cube - self.finger)

    @terms.observation(noise=0.002)
    def observation_target(self) -> Array:
        """from the cube to the target, as x and y on the table, m"""
        return np.asarray(self.target - self.cube)

    @terms.observation(noise=0.02)
    def observation_cube_angle(self) -> Array:
        """sin and cos of four times the cube's angle about the vertical, since its sides are alike"""
        axis = rotation_matrices(self.sim.qpos[:, _CUBE_ATTITUDE])[:, :2, 0]
        angle = 4 * np.arctan2(axis[:, 1], axis[:, 0])
        return np.stack([np.sin(angle), np.cos(angle)], axis=1)

    @terms.privileged()
    def privileged_cube_velocity(self) -> Array:
        return self.sim.qvel[:, _CUBE_VELOCITY]

    @terms.reward
    def reward_approach(self, width: float = 0.1) -> Array:
        """The finger's nearness to the side of the cube that faces away from the target."""
        behind = self.cube + (self.cube - self.target) * _CONTACT_DISTANCE / np.maximum(self.distance, 1e-6)[:, None]
        return np.where(self.distance < self.tolerance, 1, np.exp(-np.sqrt(squared(behind - self.finger)) / width))

    @terms.reward
    def reward_closeness(self, width: float = 0.1) -> Array:
        return np.asarray(np.exp(-self.distance / width))

    @terms.reward
    def reward_success(self) -> Array:
        return np.asarray(self.distance < self.tolerance, float)

    @terms.termination(0.4)
    def termination_lost(self, metres: float) -> Array:
        return np.asarray(self.distance > metres)

    def endings(self) -> dict[str, Array]:
        return {"success": self.distance < self.tolerance, "final_distance": self.distance} | super().endings()

    def markers(self) -> list[Marker]:
        place = np.append(self.target[0], 0.025)
        return [Marker(place, None, Marker.WANTED, "target", self.tolerance)]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"action_origin": "measured joint angles"}
