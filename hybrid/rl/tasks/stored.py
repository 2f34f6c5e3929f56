"""The settings that a run's task had, from its `policy.json`."""

from collections.abc import Mapping
from typing import Any

from hybrid.errors import UsageError
from hybrid.rl.tasks.choices import Choices

# What a policy cannot be run without, on any task.
_INTERFACE = ("observations.", "actions.scale", "gait.hertz", "gait.stops")

# Format 1 stored no settings. These are the ones that its walking tasks had.
_FIRST_WEIGHTS = {"tracking": 2.0, "turning": 0.75, "bounce": -2.0, "wobble": -0.05, "tilt": -2.0, "height": -50.0}
_FIRST_WEIGHTS |= {"action_rate": -0.01, "pose": -0.05, "contact": 0.5, "swing": 1.0}
_FIRST_NOISE = {"angular_velocity": 0.2, "gravity": 0.05, "joint_position": 0.01, "joint_velocity": 1.0}
_FIRST_WALK: dict[str, Any] = {
    **{f"observations.{name}": True for name in (*_FIRST_NOISE, "last_action", "command", "gait_phase")},
    **{f"observations.{name}.noise": noise for name, noise in _FIRST_NOISE.items()},
    **{f"privileged.{name}": True for name in ("velocity", "heights", "dynamics")},
    **{f"rewards.{name}.width": 0.5 for name in ("tracking", "turning")},
    "observations.history": 1,
    "observations.delay": (0, 0),
    "actions.delay": (0.0, 0.0),
    "randomisations.friction": (0.4, 1.2),
    "randomisations.mass": (0.85, 1.15),
    "randomisations.gains": (0.85, 1.15),
    "randomisations.start_pose": 0.05,
    "randomisations.start_velocity": 0.2,
    "randomisations.push": 0.5,
    "randomisations.push.every": 8.0,
    "commands.velocity": True,
    "commands.velocity.every": 8.0,
    "commands.velocity.standing": 0.0,
    "terminations.tilt": 60.0,
    "terminations.height": 0.5,
    "episode.seconds": 20.0,
    "episode.least_reward": 0.0,
    "episode.failure_cost": 0.0,
    "physics.substeps": 2,
    "gait.stops": False,
    "gait.swing_height": 0.08,
    "robot.keyframe": "home",
    "robot.height": 0.3,
    "robot.size": 1.0,
    "robot.rigid_contacts": False,
    "robot.weld_held": False,
}
_FIRST_G1: dict[str, Any] = {
    "randomisations.push": 0.3,
    "physics.substeps": 4,
    "gait.swing_height": 0.1,
    "robot.keyframe": "knees_bent",
    "robot.height": 0.75,
    "robot.sole": 0.0,
    "robot.clip_targets": True,
}
_FIRST_G1_WEIGHTS = {"bounce": -1.0, "height": -10.0, "contact": 1.0}


def stored_choices(info: Mapping[str, Any], name: str, task_type: object, given: Mapping[str, Any]) -> Choices:
    """For the task `name`. If the run's was another, it passes on only what the policy's inputs and outputs mean."""
    settings = info.get("settings", {})
    if not isinstance(settings, dict):
        raise UsageError('policy.json: "settings" is altered; resume the run to write the file again')
    if info["format_version"] == 1 and "gait_hertz" in info:
        settings = _first_walk(info, getattr(task_type, "weights", {}))
    if info["task"].rpartition(":")[2] == name.rpartition(":")[2]:
        return Choices(given, settings, is_complete=True)
    return Choices(given, {key: value for key, value in settings.items() if key.startswith(_INTERFACE)})


def _first_walk(info: Mapping[str, Any], own_weights: Mapping[str, float]) -> dict[str, Any]:
    is_g1 = bool(info["held_joints"])
    weights = _FIRST_WEIGHTS | (_FIRST_G1_WEIGHTS if is_g1 else {})
    if info["task"] not in ("quadruped-walk", "go2-walk", "g1-walk"):
        weights = {name: own_weights.get(name, 0.0) for name in weights}
    servos = zip(info["joint_order"], info["kp"], info["kd"], strict=True)
    gains = [*servos, *((servo["name"], servo["kp"], servo["kd"]) for servo in info["held_joints"])]
    spans = zip(("forward", "sideways", "turn"), info["command_low"], info["command_high"], strict=True)
    return {
        **_FIRST_WALK,
        **(_FIRST_G1 if is_g1 else {}),
        **{f"rewards.{name}": weight for name, weight in weights.items()},
        **{f"robot.kp.{joint}": kp for joint, kp, _ in gains},
        **{f"robot.kd.{joint}": kd for joint, _, kd in gains},
        **{f"commands.velocity.{axis}": (low, high) for axis, low, high in spans},
        "robot.damping": "file",
        "robot.driven": info["joint_order"] if is_g1 else "*",
        "actions.scale": info["action_scale"],
        "gait.hertz": info["gait_hertz"],
    }
