"""The default backend: `mujoco.batch`, which gives the same states as `mj_step`, bit for bit."""

import logging

import mujoco
import numpy as np
from mujoco.batch import Batch

from hybrid.rl.arrays import Array
from hybrid.rl.physics.mjcf import compile_model

_BLOW_UPS = [
    int(mujoco.mjtWarning.mjWARN_BADQPOS),
    int(mujoco.mjtWarning.mjWARN_BADQVEL),
    int(mujoco.mjtWarning.mjWARN_BADQACC),
]


class MujocoPhysics:
    """Implements `Physics` on one thread; more cores mean more collectors."""

    def __init__(self, spec: mujoco.MjSpec, count: int, fields: tuple[str, ...]) -> None:
        # MuJoCo's own handler prints each blow-up and leaves a log file in the working folder. We count them instead.
        mujoco.set_mju_user_warning(logging.getLogger(__name__).debug)
        self.model = compile_model(spec)
        self._batch = Batch(self.model, count, nthread=1, persistent="cfrc_ext" in fields)
        self.qpos: Array = self._batch.bind("qpos")
        self.qvel: Array = self._batch.bind("qvel")
        self._ctrl = self._batch.bind("ctrl")
        self._warnings = self._batch.warning
        self.fields: dict[str, Array] = {name: self._batch.bind(name) for name in fields if name != "cfrc_ext"}
        if "cfrc_ext" in fields:
            self.fields["cfrc_ext"] = np.zeros((count, self.model.nbody, 6))
            self._scratch = mujoco.MjData(self.model)

    def step(self, ctrl: Array, substeps: int) -> None:
        self._ctrl[:] = ctrl
        self._batch.step(nstep=substeps)
        if "cfrc_ext" in self.fields:
            self._measure_contact_forces(self.fields["cfrc_ext"])

    def _measure_contact_forces(self, out: Array) -> None:
        # mj_step does not compute these, and the batch has no call for them. A force sensor would fill them in,
        # but from the first Runge-Kutta stage, where Gymnasium reads the last.
        forces = self._scratch.cfrc_ext
        for index in range(len(out)):
            mujoco.mj_rnePostConstraint(self.model, self._batch.get_data(index, self._scratch))
            out[index] = forces

    def reset(self, ids: Array, qpos: Array, qvel: Array) -> None:
        self._batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        self.qpos[ids] = qpos
        self.qvel[ids] = qvel
        self._batch.forward(ids)
        if "cfrc_ext" in self.fields:
            self.fields["cfrc_ext"][ids] = 0.0

    def push(self, ids: Array, velocity: Array) -> None:
        self.qvel[ids, : velocity.shape[1]] += velocity

    def vary(
        self,
        ids: Array,
        friction: Array | None = None,
        mass: Array | None = None,
        gains: Array | None = None,
        armature: Array | None = None,
        centre_of_mass: Array | None = None,
    ) -> None:
        if friction is not None:
            self._batch.expand("geom_friction")[ids, :, 0] = friction[:, None]
        factors = {"body_mass": mass, "body_inertia": mass, "dof_armature": armature}
        for name, factor in (factors | {"actuator_gainprm": gains, "actuator_biasprm": gains}).items():
            if factor is not None:
                self._batch.expand(name)[ids] = np.multiply.outer(factor, getattr(self.model, name))
        if centre_of_mass is not None:
            base = self.model.jnt_bodyid[0]
            self._batch.expand("body_ipos")[ids, base] = self.model.body_ipos[base] + centre_of_mass
        self._batch.set_const(ids)

    def diverged(self) -> Array:
        # MuJoCo resets a diverged simulation to finite values; only its warning counters tell.
        return np.asarray(self._warnings[:, _BLOW_UPS, 1].any(axis=1))
