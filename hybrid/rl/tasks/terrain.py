"""Generated ground: one tile of a heightfield for each kind and level of difficulty.

Each tile's pattern repeats, so a robot that nears the edge is moved back by one period without noticing. It can then
walk any distance at its own level.
"""

from collections.abc import Callable
from typing import Self

import mujoco
import numpy as np

from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.rl.physics import Physics
from hybrid.rl.tasks.choices import TaskSettings
from hybrid.rl.tasks.ground import Ground, remove_ground

LEVELS = 5

# In cells.
_SPACING, _PERIOD, _MARGIN = 0.05, 120, 26
_TILE = _PERIOD + 2 * _MARGIN
_TREAD, _PLATFORM, _BLOCK, _BUMP = 7, 14, 10, 4

# The distance from a pattern's middle, in squares.
_RINGS = np.maximum.outer(*[np.abs(np.arange(_PERIOD) - _PERIOD // 2)] * 2)
_DESCENT = (_RINGS - _PLATFORM).clip(0, _PERIOD // 2 - _PLATFORM - 4)


def _slopes(step: float, slope: float, rng: np.random.Generator) -> Array:
    return np.asarray(-slope * _SPACING * _DESCENT)


def _stairs(step: float, slope: float, rng: np.random.Generator) -> Array:
    return np.asarray(-step * np.ceil(_DESCENT / _TREAD))


def _rough(step: float, slope: float, rng: np.random.Generator) -> Array:
    knots = np.arange(0, _PERIOD, _BUMP)
    spread = np.array([np.interp(np.arange(_PERIOD), knots, row, period=_PERIOD) for row in np.eye(len(knots))])
    return np.asarray(spread.T @ rng.uniform(-step, 0, (len(knots),) * 2) @ spread * (_RINGS > _PLATFORM))


def _obstacles(step: float, slope: float, rng: np.random.Generator) -> Array:
    blocks = rng.choice([0, -step / 2, -step], (_PERIOD // _BLOCK,) * 2, p=[0.4, 0.2, 0.4])
    return np.asarray(np.kron(blocks, np.ones((_BLOCK, _BLOCK))) * (_RINGS > _PLATFORM))


KINDS: dict[str, Callable[[float, float, np.random.Generator], Array]] = {
    "slopes": _slopes,
    "stairs": _stairs,
    "rough": _rough,
    "obstacles": _obstacles,
}
"""Each gives one period's heights, with a level platform at 0 in the middle."""


class Terrain:
    def __init__(self, kinds: tuple[str, ...], step: float, slope: float, seed: int) -> None:
        """At the last level, steps and bumps are `step` metres high, and slopes have the gradient `slope`."""
        rng, shares = np.random.default_rng(seed), np.arange(1, LEVELS + 1) / LEVELS
        tiles = [[np.pad(KINDS[kind](step * n, slope * n, rng), _MARGIN, "wrap") for kind in kinds] for n in shares]
        self._kinds, self._heights = len(kinds), np.block(tiles)
        self.ground = Ground(self._heights, np.zeros(2), _SPACING)

    @classmethod
    def chosen(cls, settings: TaskSettings) -> Self | None:
        kinds: tuple[str, ...] = settings.get("terrain.kinds", ())
        if not kinds:
            return None
        for kind in set(kinds) - {*KINDS, "all"}:
            raise UsageError(f'--terrain: there is no "{kind}"; choose from {", ".join(KINDS)}, or all')
        step, degrees = settings.get("terrain.step", 0.08, 1e-3, 1), settings.get("terrain.slope", 15.0, 0.1, 60)
        kinds = tuple(KINDS) if "all" in kinds else tuple(dict.fromkeys(kinds))
        return cls(kinds, step, np.tan(np.radians(degrees)), settings.get("terrain.seed", 0, 0))

    def add_to(self, spec: mujoco.MjSpec) -> None:
        """In place of the model's own ground."""
        remove_ground(spec)
        heights, half = self._heights.T, (np.array(self._heights.shape) - 1) * _SPACING / 2
        rows, columns = heights.shape
        size = (*half, np.ptp(heights), 0.1)
        spec.add_hfield(name="terrain", nrow=rows, ncol=columns, size=size, userdata=heights.ravel())
        place = {"pos": (*half, heights.min()), "contype": 0, "conaffinity": 1, "condim": 3}
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_HFIELD, hfieldname="terrain", **place)

    def places(self, levels: Array, rng: np.random.Generator) -> Array:
        """The middles of tiles of these levels, and of random kinds: [n, xy]."""
        tiles = np.stack([levels, rng.integers(0, self._kinds, len(levels))], axis=1)
        return np.asarray((tiles * _TILE + _TILE // 2) * _SPACING)

    @staticmethod
    def wrap(sim: Physics, middles: Array) -> None:
        period = _PERIOD * _SPACING
        # The slack keeps a robot that walks along the edge from being moved at every step.
        shift = period * np.trunc(np.nan_to_num(sim.qpos[:, :2] - middles) / (period / 2 + 0.1)).clip(-1, 1)
        if len(ids := np.flatnonzero(shift.any(axis=1) & ~sim.diverged())):
            qpos = sim.qpos[ids]
            qpos[:, :2] -= shift[ids]
            sim.reset(ids, qpos, sim.qvel[ids])
