"""The ground that a robot's file gives it, and its height under any point."""

import copy
from dataclasses import dataclass
from typing import Self

import mujoco
import numpy as np

from hybrid.rl.arrays import Array

_GRID, _FINEST = 256, 0.02
# Nothing else is in this group while the ground is surveyed.
_SURVEYED = np.array([1, 0, 0, 0, 0, 0], np.uint8)


def is_fixed(body: mujoco.MjsBody) -> bool:
    """Whether no joint lies between it and the world."""
    return body.name == "world" or (not body.joints and is_fixed(body.parent))


def remove_ground(spec: mujoco.MjSpec) -> None:
    for geom in [geom for geom in spec.geoms if is_fixed(geom.parent)]:
        spec.delete(geom)


@dataclass(frozen=True, eq=False)
class Ground:
    heights: Array
    """[x, y], on a grid that starts at `corner`."""
    corner: Array
    spacing: float

    @classmethod
    def of(cls, model: mujoco.MjModel) -> Self:
        """Every fixed geom that collides. Unless all are level planes, rays are cast down once to make a height map."""
        model, data = copy.copy(model), mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = (model.body_weldid[model.geom_bodyid] == 0) & (model.geom_conaffinity > 0)
        level = solid & (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 1 - 1e-9)
        if not (shaped := solid & ~level).any():
            return cls(np.full((1, 1), data.geom_xpos[level, 2].max() if level.any() else 0.0), np.zeros(2), 1.0)
        # A tilted plane has no bounds. An episode goes at most 20 m.
        centres, radii = data.geom_xpos[shaped], np.where(model.geom_rbound > 0, model.geom_rbound, 25)[shaped, None]
        low, high = np.maximum((centres - radii).min(0), -25), np.minimum((centres + radii).max(0), 25)
        spacing = max(float((high - low)[:2].max()) / (_GRID - 3), _FINEST)
        corner, top = low[:2] - spacing, (centres + radii)[:, 2].max() + 1
        # A ray passes through what is transparent, and past the drawn part of a plane.
        model.geom_group[:], model.geom_rgba[:, 3], model.geom_matid[:] = ~solid, 1, -1
        model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE, :2] = 0
        heights, down = np.empty((_GRID, _GRID)), np.array([0.0, 0, -1])
        for cell in np.ndindex(_GRID, _GRID):
            start = np.append(corner + spacing * np.array(cell), top)
            distance = mujoco.mj_ray(model, data, start, down, _SURVEYED, True, -1, None)
            heights[cell] = top - distance if distance >= 0 else np.nan
        # Cells with no ground get the lowest height. A robot that leaves the edge falls below it, ending its episode.
        return cls(np.nan_to_num(heights, nan=np.nanmin(heights)), corner, spacing)

    def __call__(self, points: Array) -> Array:
        """The height under each of `points`, [..., xy or xyz]."""
        if self.heights.size == 1:
            return np.full(points.shape[:-1], self.heights[0, 0])
        cells = np.nan_to_num((points[..., :2] - self.corner) / self.spacing).round()
        x, y = np.moveaxis(cells.clip(0, np.subtract(self.heights.shape, 1)).astype(int), -1, 0)
        return np.asarray(self.heights[x, y])
