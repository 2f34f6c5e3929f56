"""The robots that walk, and how their published models are made ready for it."""

from pathlib import Path
from typing import ClassVar

import mujoco

from hybrid.errors import UsageError
from hybrid.rl.physics.mjcf import read_model
from hybrid.rl.tasks.ground import is_fixed
from hybrid.rl.tasks.walk import Walk


class QuadrupedWalk(Walk):
    """A trot, on a small robot made of primitives. Each foot is a named sphere."""

    substeps, height, sole = 2, 0.3, 0.022
    feet: ClassVar[dict[str, float]] = {"FL": 0.0, "FR": 0.5, "RL": 0.5, "RR": 0.0}

    @classmethod
    def default_robot(cls) -> Path:
        return Path(__file__).with_name("quadruped.xml")

    def model(self) -> mujoco.MjSpec:
        path = self.robot_file or self.default_robot()
        spec = _on_the_ground(path, self.keyframe, timestep=0.01)
        for name in self.feet:
            foot = spec.geom(name)
            if foot is None:
                raise UsageError(f'{path}: no geom is named "{name}"; the feet must be spheres named FL, FR, RL and RR')
            if spec.site(name) is None:
                foot.parent.add_site(name=name, pos=foot.pos, group=5)
            self.sole = float(foot.size[0])
        for actuator in spec.actuators:
            if actuator.biastype == mujoco.mjtBias.mjBIAS_NONE and actuator.ctrlrange.any():
                # A torque motor's control limits are torque limits too.
                low, high = sorted(actuator.gainprm[0] * actuator.ctrlrange)
                least, most = actuator.forcerange if actuator.forcerange.any() else (low, high)
                actuator.forcerange = max(low, least), min(high, most)
            _remove_gear(actuator)
            actuator.set_to_position(kp=35.0, kv=0.5)
            actuator.ctrlrange = (0.0, 0.0)
            actuator.ctrllimited = mujoco.mjtLimited.mjLIMITED_FALSE
        return spec


class Go2Walk(QuadrupedWalk):
    """Unitree's Go2."""

    @classmethod
    def default_robot(cls) -> Path:
        return _from_menagerie("unitree_go2", "scene")


class G1Walk(Walk):
    """Unitree's G1 humanoid. The policy drives the legs, while the waist and arms hold their pose."""

    substeps, height, keyframe, driven = 4, 0.75, "knees_bent", slice(12)
    feet: ClassVar[dict[str, float]] = {"left_foot": 0.0, "right_foot": 0.5}
    gait_hertz, swing_height, push_speed = 1.5, 0.1, 0.3
    commands = ((-0.4, -0.3, -0.6), (0.8, 0.3, 0.6))
    weights: ClassVar[dict[str, float]] = {**Walk.weights, "bounce": -1.0, "height": -10.0, "contact": 1.0}

    @classmethod
    def default_robot(cls) -> Path:
        return _from_menagerie("unitree_g1", "scene_mjx")

    def model(self) -> mujoco.MjSpec:
        path = self.robot_file or self.default_robot()
        spec = _on_the_ground(path, self.keyframe, timestep=0.005)
        for name in self.feet:
            if spec.site(name) is None:
                raise UsageError(f'{path}: no site is named "{name}"; g1-walk needs Menagerie\'s scene_mjx.xml')
        for actuator in spec.actuators:
            if actuator.biastype != mujoco.mjtBias.mjBIAS_AFFINE or actuator.gainprm[0] != -actuator.biasprm[1]:
                raise UsageError(f'{path}: the actuator "{actuator.name}" must be a <position> servo')
            _remove_gear(actuator)
        return spec


def _remove_gear(actuator: mujoco.MjsActuator) -> None:
    """Put an actuator's gains and limits in the joint's own units, which are those of actions and of `policy.json`."""
    gear = actuator.gear[0]
    actuator.forcerange, actuator.ctrlrange = sorted(actuator.forcerange * gear), sorted(actuator.ctrlrange / gear)
    actuator.gainprm[0] *= gear**2
    # A positive last term is a damping ratio, which has no units.
    actuator.biasprm[1:3] *= gear**2, gear**2 if actuator.biasprm[2] < 0 else 1
    actuator.gear[0] = 1


def _from_menagerie(robot: str, scene: str) -> Path:
    import mujoco_menagerie

    try:
        return Path(mujoco_menagerie.get(robot).xml(scene))
    except mujoco_menagerie.MenagerieError as error:
        raise UsageError(f"could not download {robot} ({error}); give its MJCF file with --robot FILE") from error


def _on_the_ground(path: Path, keyframe: str, timestep: float) -> mujoco.MjSpec:
    """The robot on its file's ground or on a plane, with cheap contacts: a pyramidal cone, no rolling friction."""
    spec = read_model(path)
    if not spec.joints or spec.joints[0].type != mujoco.mjtJoint.mjJNT_FREE:
        raise UsageError(f"{path}: the first joint must be the robot's <freejoint>")
    if spec.key(keyframe) is None:
        raise UsageError(f'{path}: no keyframe is named "{keyframe}"; add one that holds the standing pose')
    if not spec.actuators or any(actuator.trntype != mujoco.mjtTrn.mjTRN_JOINT for actuator in spec.actuators):
        raise UsageError(f"{path}: the robot needs actuators, each of which drives one joint")
    spec.option.timestep = timestep
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_PYRAMIDAL, 1.0
    spec.option.tolerance = 1e-5
    for sensor in list(spec.sensors):
        spec.delete(sensor)

    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    ground = [
        geom
        for geom in spec.geoms
        if is_fixed(geom.parent)
        and (geom.contype or geom.conaffinity or geom.name in paired or geom.type == mujoco.mjtGeom.mjGEOM_PLANE)
    ]
    ground = ground or [spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 0.05))]
    # Explicit pairs carry a friction of their own, which randomisation would miss. Those within the robot stay.
    touching = set()
    for pair in list(spec.pairs):
        if {geom.name for geom in ground} & {pair.geomname1, pair.geomname2}:
            touching |= {pair.geomname1, pair.geomname2}
            spec.delete(pair)
    for geom in spec.geoms:
        if geom.contype or geom.conaffinity or geom.name in touching:
            geom.contype, geom.conaffinity, geom.condim, geom.margin = 1, 0, 3, 0.0
    for geom in ground:
        geom.contype, geom.conaffinity, geom.condim = 0, 1, 3
    return spec
