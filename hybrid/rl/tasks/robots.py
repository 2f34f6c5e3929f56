"""The robots that have walking tasks of their own."""

from pathlib import Path
from typing import Any, ClassVar

from hybrid.errors import UsageError
from hybrid.rl.tasks.walk import Walk

# Unitree's own, as (kp, kd). Later patterns win.
_G1_GAINS = {
    "*": (14.3, 0.91),
    "*_hip_*": (40.2, 2.56),
    "waist_yaw*": (40.2, 2.56),
    "*_hip_roll*": (99.1, 6.31),
    "*_knee*": (99.1, 6.31),
    "*_ankle_*": (28.5, 1.81),
    "waist_roll*": (28.5, 1.81),
    "waist_pitch*": (28.5, 1.81),
    "*_wrist_pitch*": (16.8, 1.07),
    "*_wrist_yaw*": (16.8, 1.07),
}
G1 = {
    "robot.keyframe": "knees_bent",
    "robot.feet": ("left_foot", "right_foot"),
    **{f"robot.kp.{joints}": kp for joints, (kp, _) in _G1_GAINS.items()},
    **{f"robot.kd.{joints}": kd for joints, (_, kd) in _G1_GAINS.items()},
}


class QuadrupedWalk(Walk):
    """A trot, on a small robot made of primitives."""

    defaults: ClassVar[dict[str, Any]] = {
        "robot.feet": ("FL", "FR", "RL", "RR"),
        "robot.height": 0.3,
        "robot.kp": 35.0,
        "robot.kd": 0.5,
    }

    @classmethod
    def default_robot(cls) -> Path:
        return Path(__file__).with_name("quadruped.xml")


class Go2Walk(QuadrupedWalk):
    """Unitree's Go2."""

    # Unitree's own model has this much. Menagerie's has 2, in the place of a servo's kd, which we add ourselves.
    defaults: ClassVar[dict[str, Any]] = {"robot.damping": 0.1}

    @classmethod
    def default_robot(cls) -> Path:
        return from_menagerie("unitree_go2", "scene")


class G1Walk(Walk):
    """Unitree's G1 humanoid. The policy drives the legs, while the waist and arms hold their pose."""

    # The gait must pay more than the speed. Otherwise the robot learns to shuffle out of step, and stays there.
    weights: ClassVar[dict[str, float]] = {**Walk.weights, "turning": 1.0, "contact": 1.25, "swing": 2.5, "splay": -2.0}
    defaults: ClassVar[dict[str, Any]] = {
        **G1,
        # Held joints are welded in training, so on the robot they must be stiff.
        "robot.kp.waist_*": 300.0,
        "robot.kd.waist_*": 6.0,
        "robot.height": 0.75,
        # Each step twists the pelvis, and a narrower reward would be flat over all that it does at first.
        "rewards.turning.width": 0.8,
        "gait.hertz": 1.5,
        "gait.swing_height": 0.09,
        "actions.scale": 0.5,
        "randomisations.push": 0.3,
        "commands.velocity.forward": (-0.4, 0.8),
        "commands.velocity.sideways": (-0.3, 0.3),
        "commands.velocity.turn": (-0.6, 0.6),
        "episode.failure_cost": 0.0,
        "terminations.height": 0.7,
        "terminations.tilt": 45.0,
    }

    @classmethod
    def default_robot(cls) -> Path:
        return from_menagerie("unitree_g1", "scene_mjx")


def from_menagerie(robot: str, scene: str) -> Path:
    import mujoco_menagerie

    try:
        return Path(mujoco_menagerie.get(robot).xml(scene))
    except mujoco_menagerie.MenagerieError as error:
        raise UsageError(f"could not download {robot} ({error}); give its MJCF file with --robot FILE") from error
