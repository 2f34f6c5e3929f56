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

    def vary(self, ids: Array, friction: Array, mass: Array, gains: Array) -> None:
        self._batch.expand("geom_friction")[ids, :, 0] = friction[:, None]
        self._batch.expand("body_mass")[ids] = self.model.body_mass * mass[:, None]
        for name, factor in (("body_inertia", mass), ("actuator_gainprm", gains), ("actuator_biasprm", gains)):
            self._batch.expand(name)[ids] = getattr(self.model, name) * factor[:, None, None]
        self._batch.set_const(ids)

    def diverged(self) -> Array:
        # MuJoCo resets a diverged simulation to finite values; only its warning counters tell.
        return np.asarray(self._warnings[:, _BLOW_UPS, 1].any(axis=1))
