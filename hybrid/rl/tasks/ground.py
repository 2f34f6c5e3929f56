"""The ground that a robot's file gives it, and its height under any point."""

import copy

import mujoco
import numpy as np

from hybrid.rl.arrays import Array

_GRID, _FINEST = 256, 0.02
# Nothing else is in this group while the ground is surveyed.
_SURVEYED = np.array([1, 0, 0, 0, 0, 0], np.uint8)


def is_fixed(body: mujoco.MjsBody) -> bool:
    """Whether no joint lies between it and the world."""
    return body.name == "world" or (not body.joints and is_fixed(body.parent))


class Ground:
    """Every fixed geom that collides. Unless all are level planes, rays are cast down once to make a height map."""

    def __init__(self, model: mujoco.MjModel) -> None:
        model, data = copy.copy(model), mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = (model.body_weldid[model.geom_bodyid] == 0) & (model.geom_conaffinity > 0)
        level = solid & (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 1 - 1e-9)
        self._heights = np.full((1, 1), data.geom_xpos[level, 2].max() if level.any() else 0.0)
        self._corner, self._spacing = np.zeros(2), 1.0
        if not (shaped := solid & ~level).any():
            return
        # A tilted plane has no bounds. An episode goes at most 20 m.
        centres, radii = data.geom_xpos[shaped], np.where(model.geom_rbound > 0, model.geom_rbound, 25)[shaped, None]
        low, high = np.maximum((centres - radii).min(0), -25), np.minimum((centres + radii).max(0), 25)
        self._spacing = max(float((high - low)[:2].max()) / (_GRID - 3), _FINEST)
        self._corner, top = low[:2] - self._spacing, (centres + radii)[:, 2].max() + 1
        # A ray passes through what is transparent, and past the drawn part of a plane.
        model.geom_group[:], model.geom_rgba[:, 3], model.geom_matid[:] = ~solid, 1, -1
        model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE, :2] = 0
        self._heights, down = np.empty((_GRID, _GRID)), np.array([0.0, 0, -1])
        for cell in np.ndindex(_GRID, _GRID):
            start = np.append(self._corner + self._spacing * np.array(cell), top)
            distance = mujoco.mj_ray(model, data, start, down, _SURVEYED, True, -1, None)
            self._heights[cell] = top - distance if distance >= 0 else np.nan
        # Cells with no ground get the lowest height. A robot that leaves the edge falls below it, ending its episode.
        self._heights = np.nan_to_num(self._heights, nan=np.nanmin(self._heights))

    def __call__(self, points: Array) -> Array:
        """The height under each of `points`, [..., xy or xyz]."""
        if self._heights.size == 1:
            return np.full(points.shape[:-1], self._heights[0, 0])
        cells = np.nan_to_num((points[..., :2] - self._corner) / self._spacing).round().clip(0, _GRID - 1).astype(int)
        return np.asarray(self._heights[cells[..., 0], cells[..., 1]])
