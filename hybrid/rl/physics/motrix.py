"""The MotrixSim backend. It is float32 with a solver of its own: different physics, not a twin of MuJoCo."""

import contextlib
from pathlib import Path
from xml.etree import ElementTree

import motrixsim
import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics.mjcf import compile_model, known_warnings_hidden

_HUGE = 1e6
_REWRITTEN = ("inertial", "actuator", "general")
_UNUSED = ("keyframe", "size", "statistic", "visual", "texture", "material", "light", "camera", "custom")


class MotrixPhysics:
    """Implements `Physics`. MuJoCo still compiles the model, which gives tasks its names and sizes."""

    def __init__(self, spec: mujoco.MjSpec, count: int, fields: tuple[str, ...]) -> None:
        if missing := [name for name in fields if name != "site_xpos"]:
            raise UsageError(f"this task reads {', '.join(missing)}, which only --backend mujoco provides")
        if any(not heightfield.file for heightfield in spec.hfields):
            raise UsageError("--backend motrix lets a robot fall through a generated heightfield; use --backend mujoco")
        # Its pool would otherwise take, and pin itself to, every core. It can be set only once in a process.
        with contextlib.suppress(RuntimeError):
            motrixsim.init_thread_pool(num_threads=1)
        self.model = model = compile_model(spec)
        self._scene = motrixsim.load_mjcf_str(_plain_mjcf(spec, model))
        self._data = motrixsim.SceneData(self._scene, batch=[count])
        self._count, self._field_names = count, fields
        # MotrixSim keeps a quaternion's w last, where MuJoCo keeps it first.
        self._order = np.arange(model.nq)
        for kind, offset in ((mujoco.mjtJoint.mjJNT_FREE, 3), (mujoco.mjtJoint.mjJNT_BALL, 0)):
            for start in model.jnt_qposadr[model.jnt_type == int(kind)] + offset:
                self._order[start : start + 4] = start + np.array([1, 2, 3, 0])
        self._read()

    def _read(self) -> None:
        self.qpos: Array = np.empty((self._count, self.model.nq))
        self.qpos[:, self._order] = self._data.dof_pos
        self.qvel: Array = np.array(self._data.dof_vel, float)
        self.fields: dict[str, Array] = {
            name: np.stack([site.get_position(self._data) for site in self._scene.sites], axis=1)
            for name in self._field_names
        }

    def _some(self, ids: Array) -> motrixsim.SceneData:
        return self._data[np.isin(np.arange(self._count), ids)]

    def step(self, ctrl: Array, substeps: int) -> None:
        self._data.actuator_ctrls = _single(ctrl)
        self._scene.step_n(self._data, substeps)
        self._read()

    def reset(self, ids: Array, qpos: Array, qvel: Array) -> None:
        self._some(ids).reset(
            self._scene, _single(qpos[:, self._order]), _single(qvel), forward_kinematic=True, reset_overrides=False
        )
        self._read()

    def push(self, ids: Array, velocity: Array) -> None:
        self.qvel[ids, : velocity.shape[1]] += velocity
        self._some(ids).set_dof_vel(_single(self.qvel[ids]))

    def vary(
        self,
        ids: Array,
        friction: Array | None = None,
        mass: Array | None = None,
        gains: Array | None = None,
        armature: Array | None = None,
        centre_of_mass: Array | None = None,
    ) -> None:
        data = self._some(ids)
        if friction is not None:
            for geom in self._scene.geoms:
                geom.set_friction_override(data, _single(np.outer(friction, (1, 0, 0))))
        if mass is not None:
            for link in self._scene.links:
                link.set_mass_override(data, _single(link.mass * mass))
        for actuator in self._scene.actuators:
            if gains is not None and isinstance(actuator, motrixsim.PositionActuator):
                actuator.set_kp_override(data, _single(actuator.kp * gains))
                actuator.set_damping_override(data, _single((actuator.kd or 0.0) * gains))
        if armature is not None:
            for joint in self._scene.joints:
                joint.set_armature_override(data, _single(joint.armature * armature))
        if centre_of_mass is not None:
            base = self._scene.links[self.model.jnt_bodyid[0] - 1]
            base.set_center_of_mass_override(data, _single(base.center_of_mass + centre_of_mass))

    def diverged(self) -> Array:
        return np.asarray(~(np.abs(self.qvel) < _HUGE).all(axis=1))


def _single(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32)


def _plain_mjcf(spec: mujoco.MjSpec, model: mujoco.MjModel) -> str:
    """The model as one file, with explicit inertias and actuators, which MotrixSim does not derive as MuJoCo does."""
    with known_warnings_hidden():
        root = ElementTree.fromstring(spec.to_xml())
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag in _REWRITTEN + _UNUSED:
                parent.remove(child)
        for name in ("settotalmass", "inertiafromgeom", "integrator", "material"):
            parent.attrib.pop(name, None)
    for compiler in root.iter("compiler"):
        compiler.set("meshdir", str(Path(spec.modelfiledir, spec.meshdir)))
    for index, element in enumerate(root.iterfind("worldbody//body"), start=1):
        body = model.body(index)
        inertial = {"pos": body.ipos, "quat": body.iquat, "mass": body.mass, "diaginertia": body.inertia}
        element.insert(0, ElementTree.Element("inertial", _attributes(inertial)))
    actuators = ElementTree.SubElement(root, "actuator")
    for index in range(model.nu):
        actuator = model.actuator(index)
        if actuator.trntype[0] != mujoco.mjtTrn.mjTRN_JOINT or actuator.dyntype[0] != mujoco.mjtDyn.mjDYN_NONE:
            raise UsageError(f"actuator {actuator.name or index}: --backend motrix takes motors and servos on joints")
        servo = actuator.biasprm[1] != 0
        values = {"gear": actuator.gear[:1]}
        values |= {"kp": actuator.gainprm[:1], "kv": -actuator.biasprm[2:3]} if servo else {}
        values |= {"ctrlrange": actuator.ctrlrange} if actuator.ctrllimited[0] else {}
        values |= {"forcerange": actuator.forcerange} if actuator.forcelimited[0] else {}
        joint = model.joint(actuator.trnid[0]).name
        ElementTree.SubElement(actuators, "position" if servo else "motor", _attributes(values), joint=joint)
    return ElementTree.tostring(root, "unicode")


def _attributes(values: dict[str, Array]) -> dict[str, str]:
    return {name: " ".join(map(str, numbers.tolist())) for name, numbers in values.items()}
