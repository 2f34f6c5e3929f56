"""Walking at a commanded velocity. The robots that have tasks of their own are in `robots.py`."""

from typing import Any, ClassVar

import mujoco
import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.tasks import terms
from hybrid.rl.tasks.ground import Ground
from hybrid.rl.tasks.legged import LeggedTask
from hybrid.rl.tasks.servos import Range, squared
from hybrid.rl.tasks.task import Marker
from hybrid.rl.tasks.terrain import LEVELS, Terrain

# The weights were tuned on a robot whose base stands this high. Lengths and times are scaled from it.
_USUAL_HEIGHT = 0.3
_SCAN = np.stack(np.meshgrid(np.linspace(-1, 2, 7), np.linspace(-2 / 3, 2 / 3, 3), indexing="ij"), axis=-1).reshape(
    -1, 2
)


class Walk(LeggedTask):
    """Follow a command of forward, sideways and turning speed, and stand still when it is zero."""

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
        "standing": 1.0,
    }
    defaults: ClassVar[dict[str, Any]] = {"actions.delay": (0.0, 0.01), "episode.failure_cost": 5.0}

    def model(self) -> mujoco.MjSpec:
        spec = super().model()
        self.terrain = Terrain.chosen(self.settings)
        if self.terrain:
            self.terrain.add_to(spec)
        return spec

    def prepare(self) -> None:
        super().prepare()
        get, robot, model = self.settings.get, self.robot, self.sim.model
        self.episode_steps = max(1, round(get("episode.seconds", 20.0, 0, 3600) / self.dt))
        self.size = get("robot.size", round(robot.height / _USUAL_HEIGHT, 3), 1e-3)
        is_biped = len(robot.feet) == 2
        self.gait_hertz = get("gait.hertz", round((2.4 if is_biped else 2.0) / self.size**0.5, 2), 0.01, 25)
        self.swing_height = get("gait.swing_height", round((0.04 if is_biped else 0.08) * self.size, 3), 1e-4)
        self._offsets = self.settings.by_joint("gait.offset", robot.feet, robot.gait_offsets)
        self._stops = get("gait.stops", True)
        self._ground = self.terrain.ground if self.terrain else Ground.of(model)
        if not self.terrain:
            self._stand_on_the_ground()
        self._is_sideways = np.isin([model.joint(joint).name for joint in self.joints], robot.sideways)
        self.command = np.zeros((self.count, 3))
        self.gait_phase = np.zeros(self.count)
        """Where each robot is in its gait cycle, from 0 to 1."""
        self.level = np.full(self.count, LEVELS - 1)
        """Of the terrain. With no curriculum it is the hardest."""
        self._walked, self._asked = np.zeros(self.count), np.zeros(self.count)
        self._is_first = np.ones(self.count, bool)
        self._tile = np.zeros((self.count, 2))

    def _stand_on_the_ground(self) -> None:
        """The default pose is made for a floor at 0. On any other ground, the lowest foot is put down on it."""
        data = mujoco.MjData(self.sim.model)
        data.qpos = self.home
        mujoco.mj_kinematics(self.sim.model, data)
        feet = data.site_xpos[self.foot_sites]
        if (ground := self._ground(feet)).any():
            self.home[2] -= (feet[:, 2] - self.robot.sole - ground).min()

    def start(self, ids: Array) -> None:
        super().start(ids)
        self.start_qpos[ids, 2] += 0.02
        if self.terrain:
            self._tile[ids] = self.terrain.places(self.level[ids], self.rng)
            turn = self.rng.uniform(0, np.pi, len(ids))
            self.start_qpos[ids, :2] = self._tile[ids]
            self.start_qpos[ids, 3:7] = np.stack([np.cos(turn), 0 * turn, 0 * turn, np.sin(turn)], axis=1)

    def reset(self, ids: Array) -> None:
        super().reset(ids)
        self.gait_phase[ids] = self.rng.random(len(ids))
        self._walked[ids] = self._asked[ids] = 0.0

    def act(self) -> None:
        super().act()
        self.gait_phase = (self.gait_phase + self.gait_hertz * self.dt) % 1.0
        if self.terrain:
            self.terrain.wrap(self.sim, self._tile)
            speed = np.linalg.norm(self.command[:, :2], axis=1)
            self._asked += speed * self.dt
            self._walked += (self.velocity[:, :2] * self.command[:, :2]).sum(1) / np.maximum(speed, 1e-6) * self.dt

    def sense(self) -> None:
        super().sense()
        feet = self.sim.fields["site_xpos"][:, self.foot_sites]
        ground = self._ground(feet)
        self.foot_height = feet[..., 2] - self.robot.sole - ground
        self.height = self.sim.qpos[:, 2] - ground.mean(axis=1)
        """Of the base, above the ground under the feet."""
        self.velocity_error = np.sqrt(squared(self.command[:, :2] - self.velocity[:, :2]))
        self.turn_error = np.abs(self.command[:, 2] - self.angular_velocity[:, 2])
        self.is_walking = self._wants_to_walk()
        self._cycle = (self.gait_phase[:, None] - self._offsets) % 1.0
        self.is_swinging = (self._cycle < 0.5) & self.is_walking[:, None]

    def _wants_to_walk(self) -> Array:
        return np.asarray(self.command.any(axis=1) | (not self._stops))

    @terms.command(every=8)
    def command_velocity(
        self,
        ids: Array,
        forward: Range = (-0.6, 1.0),
        sideways: Range = (-0.4, 0.4),
        turn: Range = (-0.8, 0.8),
        standing: float = 0.15,
    ) -> None:
        """`standing` is the share of commands that are zero."""
        low, high = np.transpose([forward, sideways, turn])
        self.command[ids] = self.rng.uniform(low, high, (len(ids), 3))
        if standing:
            self.command[ids[self.rng.random(len(ids)) < standing]] = 0.0

    @terms.curriculum()
    def curriculum_terrain(self, ids: Array, promote: float = 0.65, demote: float = 0.4) -> None:
        """By the share of the commanded distance that was walked (Rudin et al. 2022). A fall counts as none."""
        if self.terrain:
            share = np.where(self.failed[ids], 0, (self._walked[ids] + 0.1) / (self._asked[ids] + 0.1))
            level = np.where(self._is_first[ids], 0, self.level[ids] + (share > promote) - (share < demote))
            # Those that master the last level go back to any, so that the easy ones are not forgotten.
            self.level[ids] = np.where(level < LEVELS, level.clip(0), self.rng.integers(0, LEVELS, len(ids)))
            self._is_first[ids] = False

    @terms.observation()
    def observation_command(self) -> Array:
        """forward m/s, leftward m/s, anticlockwise rad/s"""
        return self.command

    @terms.observation()
    def observation_gait_phase(self) -> Array:
        """sin and cos of 2*pi*gait_hertz*seconds; with gait_stops, zeros while the command is all zeros"""
        angle = 2 * np.pi * self.gait_phase
        return np.asarray(np.stack([np.sin(angle), np.cos(angle)], axis=1) * self._wants_to_walk()[:, None])

    @terms.observation(noise=0.05, on=False)
    def observation_height_scan(self) -> Array:
        """(the base's height above the ground at each of scan_points, minus standing_height) / standing_height"""
        forward = self.rotation[:, :2, 0] / np.maximum(np.linalg.norm(self.rotation[:, :2, 0], axis=1)[:, None], 1e-6)
        axes = np.stack([forward, forward[:, ::-1] * (-1, 1)], axis=1)
        ground = self._ground(self.sim.qpos[:, None, :2] + (_SCAN * _USUAL_HEIGHT) @ axes)
        return np.asarray((self.sim.qpos[:, 2:3] - ground) / self.robot.height - 1)

    @terms.privileged()
    def privileged_heights(self) -> Array:
        return np.column_stack([self.height, self.foot_height])

    @terms.privileged()
    def privileged_dynamics(self) -> Array:
        return np.stack([self.variation.get(name, np.ones(self.count)) for name in ("friction", "mass", "gains")], 1)

    @terms.reward
    def reward_tracking(self, width: float = 0.5) -> Array:
        return np.exp(-np.square(self.velocity_error / width))

    @terms.reward
    def reward_turning(self, width: float = 0.5) -> Array:
        return np.exp(-np.square(self.turn_error / width))

    @terms.reward
    def reward_bounce(self) -> Array:
        return np.asarray(np.square(self.velocity[:, 2]) / self.size)

    @terms.reward
    def reward_wobble(self) -> Array:
        return squared(self.angular_velocity[:, :2])

    @terms.reward
    def reward_tilt(self) -> Array:
        return squared(self.gravity[:, :2])

    @terms.reward
    def reward_height(self) -> Array:
        return np.asarray(np.square((self.height - self.robot.height) / self.size))

    @terms.reward
    def reward_pose(self) -> Array:
        return np.asarray(np.abs(self.joint_position - self.default_pose).sum(axis=1))

    @terms.reward
    def reward_splay(self) -> Array:
        """The squared angles of the joints that roll or yaw a leg."""
        return squared((self.joint_position - self.default_pose)[:, self._is_sideways])

    @terms.reward
    def reward_contact(self) -> Array:
        return np.asarray(((self.foot_height < 0.01) != self.is_swinging).mean(axis=1))

    @terms.reward
    def reward_swing(self) -> Array:
        lift = self.swing_height * np.sin(2 * np.pi * self._cycle)
        on_arc = np.exp(-np.square((self.foot_height - lift) / (0.6 * self.swing_height)))
        return np.asarray(2 * (on_arc * self.is_swinging).mean(axis=1))

    @terms.reward
    def reward_standing(self, width: float = 0.15) -> Array:
        """Being still, with every foot down, at a zero command."""
        is_planted = (self.foot_height < 0.01).all(axis=1) & ~self.is_walking
        return np.asarray(is_planted * np.exp(-np.square(self.velocity_error / width)))

    @terms.termination(60.0)
    def termination_tilt(self, degrees: float) -> Array:
        return np.asarray(self.gravity[:, 2] > -np.cos(np.radians(degrees)))

    @terms.termination(0.5)
    def termination_height(self, share: float) -> Array:
        return np.asarray(self.height < share * self.robot.height)

    def measures(self) -> dict[str, Array]:
        errors = {"velocity_error": self.velocity_error, "turn_error": self.turn_error}
        return errors | ({"terrain_level": self.level + 1.0} if self.terrain else {}) | super().measures()

    def markers(self) -> list[Marker]:
        above = self.sim.qpos[0, :3] + (0, 0, 0.8 * self.robot.height)
        ends = (
            above + self.rotation[0, :, :2] @ vector[0, :2] * self.size / 2 for vector in (self.command, self.velocity)
        )
        label = "command {:+.1f} {:+.1f} m/s {:+.1f} rad/s".format(*self.command[0])
        return [Marker(above, next(ends), Marker.WANTED, label), Marker(above, next(ends), Marker.ACTUAL)]

    def describe(self) -> dict[str, Any]:
        resolved = self.settings.resolved
        spans = [resolved.get(f"commands.velocity.{axis}", (0, 0)) for axis in ("forward", "sideways", "turn")]
        has_scan = resolved["observations.height_scan"]
        return super().describe() | {
            "gait_hertz": self.gait_hertz,
            "gait_stops": self._stops,
            "command_low": [low for low, _ in spans],
            "command_high": [high for _, high in spans],
            "standing_height": self.robot.height,
            **({"scan_points": (_SCAN * _USUAL_HEIGHT).round(6).tolist()} if has_scan else {}),
        }
