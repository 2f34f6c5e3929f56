"""Gymnasium's MuJoCo v5 tasks, batched: the same models, observations, rewards and terminations."""

from abc import abstractmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.physics.mjcf import read_model
from hybrid.rl.tasks.task import MujocoTask


class _GymnasiumModel(MujocoTask):
    file: str
    reset_noise: float
    gaussian_velocity_noise = False

    def model(self) -> mujoco.MjSpec:
        package = find_spec("gymnasium")
        assert package is not None and package.origin is not None
        return read_model(Path(package.origin).parent / "envs" / "mujoco" / "assets" / self.file)

    def reset(self, ids: Array) -> None:
        model, noise = self.sim.model, self.reset_noise
        qpos = model.qpos0 + self.rng.uniform(-noise, noise, (len(ids), model.nq))
        if self.gaussian_velocity_noise:
            qvel = noise * self.rng.standard_normal((len(ids), model.nv))
        else:
            qvel = self.rng.uniform(-noise, noise, (len(ids), model.nv))
        self.sim.reset(ids, qpos, qvel)

    @abstractmethod
    def _observations(self) -> dict[str, Array]:
        """The parts of the observation, by name and in order."""

    def observe(self) -> Array:
        return np.concatenate([part.reshape(self.count, -1) for part in self._observations().values()], axis=1)

    def describe(self) -> dict[str, Any]:
        layout = [{"name": name, "size": part[0].size} for name, part in self._observations().items()]
        return {**super().describe(), "observation_layout": layout}


class InvertedPendulum(_GymnasiumModel):
    file, substeps, reset_noise = "inverted_pendulum.xml", 2, 0.01

    def step(self, action: Array) -> tuple[Array, Array]:
        self.sim.step(action, self.substeps)
        fallen = np.abs(self.sim.qpos[:, 1]) > 0.2
        return 1.0 - fallen, fallen

    def _observations(self) -> dict[str, Array]:
        return {"qpos": self.sim.qpos, "qvel": self.sim.qvel}


class _Runner(_GymnasiumModel):
    """Paid for forward speed and for staying healthy, and charged for effort."""

    speed_weight = 1.0
    healthy_reward = 1.0
    control_weight: float

    def step(self, action: Array) -> tuple[Array, Array]:
        before = self._position().copy()
        self.sim.step(action, self.substeps)
        speed = (self._position() - before) / self.dt
        healthy = self._healthy()
        cost = self.control_weight * np.square(action).sum(axis=1) + self._contact_cost()
        return self.speed_weight * speed + self.healthy_reward * healthy - cost, ~healthy

    def _position(self) -> Array:
        return self.sim.qpos[:, 0]

    def _contact_cost(self) -> Array | float:
        return 0.0

    @abstractmethod
    def _healthy(self) -> Array: ...


class HalfCheetah(_Runner):
    file, substeps, reset_noise, gaussian_velocity_noise = "half_cheetah.xml", 5, 0.1, True
    healthy_reward, control_weight = 0.0, 0.1

    def _healthy(self) -> Array:
        return np.ones(self.count, bool)

    def _observations(self) -> dict[str, Array]:
        return {"qpos[1:]": self.sim.qpos[:, 1:], "qvel": self.sim.qvel}


class Walker2d(_Runner):
    file, substeps, reset_noise, control_weight = "walker2d_v5.xml", 4, 0.005, 1e-3

    def _healthy(self) -> Array:
        height, angle = self.sim.qpos[:, 1], self.sim.qpos[:, 2]
        return np.asarray((height > 0.8) & (height < 2.0) & (np.abs(angle) < 1.0))

    def _observations(self) -> dict[str, Array]:
        return {"qpos[1:]": self.sim.qpos[:, 1:], "clip(qvel, ±10)": np.clip(self.sim.qvel, -10, 10)}


class Hopper(Walker2d):
    file = "hopper.xml"

    def _healthy(self) -> Array:
        qpos, qvel = self.sim.qpos, self.sim.qvel
        bounded = (np.abs(qpos[:, 2:]) < 100).all(axis=1) & (np.abs(qvel) < 100).all(axis=1)
        return np.asarray(bounded & (qpos[:, 1] > 0.7) & (np.abs(qpos[:, 2]) < 0.2))


class Ant(_Runner):
    file, substeps, reset_noise, gaussian_velocity_noise = "ant.xml", 5, 0.1, True
    control_weight = 0.5
    fields = ("xpos", "cfrc_ext")

    def _position(self) -> Array:
        # This lags qpos by part of a physics step, as it does in Gymnasium.
        return self.sim.fields["xpos"][:, 1, 0]

    def _forces(self) -> Array:
        return np.clip(self.sim.fields["cfrc_ext"], -1.0, 1.0)

    def _contact_cost(self) -> Array:
        return np.asarray(5e-4 * np.square(self._forces()).sum(axis=(1, 2)))

    def _healthy(self) -> Array:
        height = self.sim.qpos[:, 2]
        return (height >= 0.2) & (height <= 1.0)

    def _observations(self) -> dict[str, Array]:
        return {
            "qpos[2:]": self.sim.qpos[:, 2:],
            "qvel": self.sim.qvel,
            "clip(cfrc_ext[1:], ±1)": self._forces()[:, 1:],
        }


class Humanoid(_Runner):
    file, substeps, reset_noise = "humanoid.xml", 5, 0.01
    speed_weight, healthy_reward, control_weight = 1.25, 5.0, 0.1
    fields = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")

    def _position(self) -> Array:
        mass = self.sim.model.body_mass
        return np.asarray(self.sim.fields["xipos"][:, :, 0] @ mass / mass.sum())

    def _contact_cost(self) -> Array:
        return np.asarray(np.minimum(5e-7 * np.square(self.sim.fields["cfrc_ext"]).sum(axis=(1, 2)), 10.0))

    def _healthy(self) -> Array:
        height = self.sim.qpos[:, 2]
        return (height > 1.0) & (height < 2.0)

    def _observations(self) -> dict[str, Array]:
        fields = self.sim.fields
        return {
            "qpos[2:]": self.sim.qpos[:, 2:],
            "qvel": self.sim.qvel,
            "cinert[1:]": fields["cinert"][:, 1:],
            "cvel[1:]": fields["cvel"][:, 1:],
            "qfrc_actuator[6:]": fields["qfrc_actuator"][:, 6:],
            "cfrc_ext[1:]": fields["cfrc_ext"][:, 1:],
        }
