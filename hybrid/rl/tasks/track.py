"""Tracking a clip of motion with the whole body, after DeepMimic (Peng et al. 2018)."""

from pathlib import Path
from typing import Any, ClassVar

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics.rotations import rotation_matrices
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.legged import LeggedTask
from hybrid.rl.tasks.robots import G1, from_menagerie
from hybrid.rl.tasks.servos import squared
from hybrid.rl.tasks.task import Marker

_G1_PARTS = ("knee_link", "ankle_roll_link", "elbow_link", "wrist_yaw_link")
_STIFFER = {"*_hip_*_joint": 150.0, "*_knee_joint": 200.0, "*_ankle_pitch*": 100.0, "waist_*": 150.0}


class G1Track(LeggedTask):
    """Each joint's target is the clip's next angle plus the action, so an untrained policy already makes the moves."""

    weights: ClassVar[dict[str, float]] = {
        "root_position": 0.5,
        "root_attitude": 1.0,
        "root_velocity": 1.0,
        "bodies": 2.0,
        "joints": 1.0,
        "action_rate": -0.01,
        "joint_limits": -2.0,
    }
    defaults: ClassVar[dict[str, Any]] = {
        **G1,
        # With walking's softer gains, the legs and the waist fold under the clip's own angles.
        **{f"robot.kp.{joints}": kp for joints, kp in _STIFFER.items()},
        "robot.kd.*_ankle_pitch*": 4.0,
        "robot.kd.*_hip_*_joint": 5.0,
        "robot.kd.waist_*": 5.0,
        # At 10 ms such stiff ankles make the feet chatter and creep, and one episode in seven ends in a fall.
        "physics.substeps": 4,
        "episode.failure_cost": 2.0,
        "robot.driven": "*",
        "motion.bodies": ("torso_link", *(f"{side}_{part}" for side in ("left", "right") for part in _G1_PARTS)),
        "actions.scale": 0.2,
        "actions.delay": (0.0, 0.01),
        "randomisations.push": 0.2,
        "randomisations.start_velocity": 0.1,
    }

    @classmethod
    def default_robot(cls) -> Path:
        return from_menagerie("unitree_g1", "scene_mjx")

    def model(self) -> mujoco.MjSpec:
        spec = super().model()
        self._bodies: tuple[str, ...] = self.settings.get("motion.bodies", ())
        for name in self._bodies or [""]:
            if spec.body(name) is None:
                raise UsageError(f'motion.bodies: the robot has no body named "{name}"')
            spec.body(name).add_site(name=f"tracked/{name}", group=5)
        return spec

    def prepare(self) -> None:
        super().prepare()
        if not (clip := self.task_setup.motion):
            raise UsageError("g1-track needs --motion FILE, a clip in CSV or NPZ")
        model = self.sim.model
        fps = self.settings.get("motion.fps", clip.fps, 1, 1000)
        self.clip_qpos, self.clip_qvel = clip.sampled(model, fps, self.dt)
        self._sites = [model.site(f"tracked/{name}").id for name in self._bodies]
        data, places = mujoco.MjData(model), []
        for data.qpos in self.clip_qpos:
            mujoco.mj_kinematics(model, data)
            places.append(data.site_xpos[self._sites])
        self._clip_places, self._clip_rotations = np.array(places), rotation_matrices(self.clip_qpos[:, 3:7])
        self._clip_angles, self._clip_speeds = self.clip_qpos[:, self.qpos_index], self.clip_qvel[:, self.qvel_index]
        self.episode_steps = len(self.clip_qpos) - 1
        self.frame, self._first_frame = np.zeros(self.count, int), np.zeros(self.count, int)

    @terms.curriculum()
    def curriculum_random_start(self, ids: Array) -> None:
        """So that the late parts are practised before the early ones are mastered."""
        self._first_frame[ids] = self.rng.integers(0, self.episode_steps, len(ids))

    def start(self, ids: Array) -> None:
        self.frame[ids] = frames = self._first_frame[ids]
        self.start_qpos[ids], self.start_qvel[ids] = self.clip_qpos[frames], self.clip_qvel[frames]
        self.start_qpos[ids, 2] += 0.01

    def _next(self) -> Array:
        return np.asarray(np.minimum(self.frame + 1, self.episode_steps))

    def neutral(self) -> Array:
        return np.asarray(self._clip_angles[self._next()])

    def act(self) -> None:
        super().act()
        self.frame = self._next()

    def timed_out(self) -> Array:
        return np.asarray(self.frame == self.episode_steps)

    def sense(self) -> None:
        super().sense()
        self.root_error = self.clip_qpos[self.frame, :3] - self.sim.qpos[:, :3]
        self.attitude_error = np.einsum("nij,nik->njk", self.rotation, self._clip_rotations[self.frame])
        # A robot cannot know where it is in the room, so the clip is moved along the floor to it.
        self.wanted_places = self._clip_places[self.frame] - (self.root_error * (1, 1, 0))[:, None]
        self.body_errors = np.linalg.norm(self.wanted_places - self.sim.fields["site_xpos"][:, self._sites], axis=2)
        self.joint_errors = self.joint_position - self._clip_angles[self.frame]

    @terms.observation()
    def observation_clip_position(self) -> Array:
        """the clip's next angles minus default_pose, in joint_order, rad"""
        return np.asarray(self.neutral() - self.default_pose)

    @terms.observation()
    def observation_clip_velocity(self) -> Array:
        """the clip's next joint speeds, in joint_order, rad/s"""
        return np.asarray(self._clip_speeds[self._next()])

    @terms.observation(noise=0.05)
    def observation_clip_attitude(self) -> Array:
        """the x and then the y axis of the clip's base, in the robot's base's frame"""
        return np.asarray(self.attitude_error.transpose(0, 2, 1)[:, :2].reshape(-1, 6))

    @terms.privileged()
    def privileged_errors(self) -> Array:
        return np.hstack([np.einsum("nij,ni->nj", self.rotation, self.root_error), self.body_errors])

    @terms.reward
    def reward_root_position(self, width: float = 0.3) -> Array:
        return np.exp(-squared(self.root_error) / width**2)

    @terms.reward
    def reward_root_attitude(self, width: float = 0.3) -> Array:
        # Near 0, the square of a rotation's angle is 3 less its trace.
        return np.asarray(np.exp((np.einsum("nii->n", self.attitude_error) - 3) / width**2))

    @terms.reward
    def reward_root_velocity(self, width: float = 0.5) -> Array:
        return np.exp(-squared(self.sim.qvel[:, :3] - self.clip_qvel[self.frame, :3]) / width**2)

    @terms.reward
    def reward_bodies(self, width: float = 0.12) -> Array:
        return np.exp(-squared(self.body_errors) / len(self._sites) / width**2)

    @terms.reward
    def reward_joints(self, width: float = 0.25) -> Array:
        return np.exp(-squared(self.joint_errors) / len(self.joints) / width**2)

    @terms.termination(0.15)
    def termination_root_height(self, metres: float) -> Array:
        return np.asarray(np.abs(self.root_error[:, 2]) > metres)

    @terms.termination(0.3)
    def termination_bodies(self, metres: float) -> Array:
        return np.asarray(self.body_errors.max(axis=1) > metres)

    def measures(self) -> dict[str, Array]:
        errors = {"body_error": self.body_errors.mean(axis=1), "joint_error": np.abs(self.joint_errors).mean(axis=1)}
        return errors | super().measures()

    def markers(self) -> list[Marker]:
        return [Marker(place, None, Marker.WANTED) for place in self.wanted_places[0]]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"action_origin": "the clip's next angles"}
