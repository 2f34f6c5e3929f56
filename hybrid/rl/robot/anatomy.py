"""Finding a robot's feet, and a pose in which it stands on them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import mujoco
import numpy as np

from hybrid.rl.arrays import Array

# How much of its length a leg spans when standing.
_CROUCH, _BIPED_CROUCH = 0.68, 0.94
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
_Geom = mujoco.mjtGeom


@dataclass(frozen=True)
class Foot:
    name: str
    body: int
    point: Array
    """In the body's frame."""


class Anatomy:
    """A robot in the air, in the pose `data.qpos`."""

    def __init__(self, model: mujoco.MjModel, qpos: Array) -> None:
        self.model, self.data, self.base = model, mujoco.MjData(model), model.jnt_bodyid[0]
        self.pose(qpos)

    def pose(self, qpos: Array) -> None:
        self.data.qpos = qpos
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_comPos(self.model, self.data)

    def leg(self, body: int) -> list[int]:
        """The joints from the base to this body."""
        if body in (self.base, 0):
            return []
        first = self.model.body_jntadr[body]
        return self.leg(self.model.body_parentid[body]) + list(range(first, first + self.model.body_jntnum[body]))

    def lowest(self, body: int) -> tuple[Array, float] | None:
        """Of the solid parts that are fixed to `body`: the middle of the lowest, and the height of their underside."""
        model = self.model
        solid = (model.body_weldid[model.geom_bodyid] == model.body_weldid[body]) & (model.geom_contype > 0)
        if not (balls := [ball for geom in np.flatnonzero(solid).tolist() for ball in self._balls(geom)]):
            return None
        centres, radii = map(np.array, zip(*balls, strict=True))
        bottoms = centres[:, 2] - radii
        touching = centres[bottoms < bottoms.min() + 0.003]
        return (touching.min(0) + touching.max(0)) / 2, float(bottoms.min())

    def _balls(self, geom: int) -> Iterator[tuple[Array, float]]:
        """Centres and radii, whose hull is the geom's or close to it."""
        kind, size, radius = self.model.geom_type[geom], self.model.geom_size[geom], 0.0
        if kind == int(_Geom.mjGEOM_MESH):
            mesh = self.model.mesh(self.model.geom_dataid[geom])
            points = self.model.mesh_vert[mesh.vertadr[0] : mesh.vertadr[0] + mesh.vertnum[0]]
        elif kind in (int(_Geom.mjGEOM_SPHERE), int(_Geom.mjGEOM_CAPSULE)):
            points, radius = np.outer((-1, 1), (0, 0, size[1] * (kind == int(_Geom.mjGEOM_CAPSULE)))), size[0]
        elif kind == int(_Geom.mjGEOM_CYLINDER):
            angles = np.linspace(0, 2 * np.pi, 32)
            points = np.array([(np.cos(a), np.sin(a), end) for a in angles for end in (-1, 1)]) * size[[0, 0, 1]]
        else:
            points = (_CORNERS if kind == int(_Geom.mjGEOM_BOX) else np.vstack([np.eye(3), -np.eye(3)])) * size
        for point in self.data.geom_xpos[geom] + points @ self.data.geom_xmat[geom].reshape(3, 3).T:
            yield point, radius

    def find_feet(self) -> list[str]:
        """The ends of the limbs that reach about as low as any does."""
        model = self.model
        jointed = {body for body in model.jnt_bodyid[1:] if model.body_rootid[body] == model.body_rootid[self.base]}
        ends = jointed - {model.body_weldid[model.body_parentid[body]] for body in jointed}
        depths = {body: self.data.qpos[2] - low[1] for body in sorted(ends) if (low := self.lowest(body))}
        deepest = max(depths.values(), default=0)
        return [model.body(body).name for body, depth in depths.items() if depth > 0.75 * deepest > 0]

    def foot(self, name: str) -> Foot | None:
        """The site, geom or body of that name. None if there is none, or if nothing solid is fixed to it."""
        model, kinds = self.model, mujoco.mjtObj
        site, geom, body = (
            mujoco.mj_name2id(model, kind, name) for kind in (kinds.mjOBJ_SITE, kinds.mjOBJ_GEOM, kinds.mjOBJ_BODY)
        )
        body = model.site_bodyid[site] if site >= 0 else model.geom_bodyid[geom] if geom >= 0 else body
        if body < 0 or not self.leg(body) or not (low := self.lowest(body)):
            return None
        if site >= 0 or geom >= 0:
            return Foot(name, body, (model.site_pos[site] if site >= 0 else model.geom_pos[geom]).copy())
        return Foot(name, body, (low[0] - self.data.xpos[body]) @ self.data.xmat[body].reshape(3, 3))

    def place(self, foot: Foot) -> Array:
        return np.asarray(self.data.xpos[foot.body] + self.data.xmat[foot.body].reshape(3, 3) @ foot.point)

    def underside(self, foot: Foot) -> float:
        low = self.lowest(foot.body)
        assert low
        return low[1]

    def pitches(self, joint: int) -> bool:
        return bool(abs(self.data.xaxis[joint, 1]) > 0.8)

    def crouch(self, feet: list[Foot]) -> None:
        """Bend each leg that has a hip and a knee, with its foot under the hip or, on a biped, under the weight."""
        for foot in feet:
            pitching = list(filter(self.pitches, self.leg(foot.body)))
            if len(pitching) < 2:
                continue
            knee, is_biped = pitching[1], len(feet) == 2
            points = np.array([*self.data.xanchor[pitching], self.place(foot)])
            reach = np.linalg.norm(np.diff(points[:, ::2], axis=0), axis=1).sum()
            forward = self.data.subtree_com[self.base, 0] if is_biped else points[0, 0]
            target = np.array([forward, points[-1, 1], points[0, 2] - reach * (_BIPED_CROUCH if is_biped else _CROUCH)])
            attitude = self.data.xquat[foot.body].copy()
            # A knee bends the way that its range allows. Otherwise it points back, or forward on a biped.
            way = np.sign(self.model.jnt_range[knee].sum()) or np.sign(self.data.xaxis[knee, 1]) * (
                1 if is_biped else -1
            )
            bent = self.data.qpos.copy()
            bent[self.model.jnt_qposadr[knee]] += 0.5 * way
            self.pose(within_limits(self.model, bent))
            self._reach(foot, pitching, target, attitude if len(pitching) > 2 and is_biped else None)

    def _reach(self, foot: Foot, joints: list[int], target: Array, attitude: Array | None) -> None:
        """Inverse kinematics, by damped least squares."""
        model, data = self.model, self.data
        jacobian, error, rows = np.zeros((6, model.nv)), np.zeros(6), 3 if attitude is None else 6
        for _ in range(100):
            mujoco.mj_jac(model, data, jacobian[:3], jacobian[3:], self.place(foot), foot.body)
            error[:3] = target - self.place(foot)
            if attitude is not None:
                mujoco.mju_subQuat(error[3:], attitude, data.xquat[foot.body])
                error[3:] = data.xmat[foot.body].reshape(3, 3) @ error[3:]
            slopes, qpos = jacobian[:rows, model.jnt_dofadr[joints]], data.qpos.copy()
            change = np.linalg.solve(slopes.T @ slopes + 1e-4 * np.eye(len(joints)), slopes.T @ error[:rows])
            qpos[model.jnt_qposadr[joints]] += change.clip(-0.2, 0.2)
            self.pose(within_limits(model, qpos))

    def inertias(self, joints: Array) -> Array:
        """What each joint has to turn, in kg m², with the base held still."""
        mujoco.mj_forward(self.model, self.data)
        unit, product = np.eye(self.model.nv), np.zeros(self.model.nv)

        def inertia(dof: int) -> float:
            mujoco.mj_mulM(self.model, self.data, product, unit[dof])
            return float(product[dof])

        return np.array([inertia(dof) for dof in self.model.jnt_dofadr[joints]])

    def gait_offsets(self, feet: list[Foot]) -> Array:
        """Neighbours along a side, and across, take turns: a walk on two legs, a trot on four, a tripod on six."""
        x, y = np.array([self.place(foot)[:2] for foot in feet]).T
        is_right = y < y.mean()
        ahead = [(x[is_right == side] > own).sum() for own, side in zip(x, is_right, strict=True)]
        return np.asarray((ahead + is_right) % 2 / 2)


def within_limits(model: mujoco.MjModel, qpos: Array) -> Array:
    joints = np.flatnonzero(model.jnt_limited & (model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)))
    qpos, places = qpos.copy(), model.jnt_qposadr[joints]
    qpos[places] = qpos[places].clip(*model.jnt_range[joints].T)
    return qpos
