"""Clips of motion: a floating base's pose and the joints' angles, frame by frame."""

import csv
import itertools
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hybrid.console import shortened
from hybrid.errors import UsageError
from hybrid.rl.arrays import Array
from hybrid.textio import read_lines

_MOST_FRAMES, _MOST_BYTES = 200_000, 1 << 30
_ROOT = [f"root_{change}{axis}" for change in ("translate", "rotate") for axis in "XYZ"]
_NUMBER = re.compile(r"\W*\d[\d.,eE+-]*\W*")
_LAFAN_FPS, _BONES_FPS = 30.0, 120.0
# In radians. Retargeted clips stray a little past a joint's limits, and ones in another order or unit stray far.
_MOST_EXCESS = 0.5


@dataclass(frozen=True, eq=False)
class Clip:
    path: Path
    fps: float
    """A CSV file does not say, so this is what its form usually has."""
    root: Array
    """[frame, 7]: a position in metres, and a quaternion with w first."""
    angles: Array
    names: tuple[str, ...] = ()
    """Of the joints, if the file gives them. Otherwise they are in the model's order."""

    def sampled(self, model: Any, fps: float, dt: float) -> tuple[Array, Array]:
        """`qpos` and `qvel` for each step."""
        import mujoco

        frames = np.hstack([self.root, self._angles_for(model)])
        frames[:, :2] -= frames[0, :2]
        # q and -q are one attitude, and halfway between them is none.
        frames[1:, 3:7] *= np.cumprod(np.where((frames[1:, 3:7] * frames[:-1, 3:7]).sum(1) < 0, -1, 1))[:, None]
        times = np.arange(len(frames)) / fps
        if times[-1] < 2 * dt:
            raise UsageError(f"{self.path}: the clip lasts {times[-1]:.3g} s, which is under two steps")
        qpos = np.stack([np.interp(np.arange(0, times[-1] + 1e-9, dt), times, column) for column in frames.T], axis=1)
        qpos[:, 3:7] /= np.linalg.norm(qpos[:, 3:7], axis=1, keepdims=True)
        qvel = np.zeros((len(qpos), model.nv))
        for step, velocity in enumerate(qvel):
            before, after = max(step - 1, 0), min(step + 1, len(qpos) - 1)
            mujoco.mj_differentiatePos(model, velocity, (after - before) * dt, qpos[before], qpos[after])
        return qpos, qvel

    def _angles_for(self, model: Any) -> Array:
        joints = [model.joint(index).name for index in range(1, model.njnt)]
        for name in (name for name in joints if self.names and name not in self.names):
            raise UsageError(f'{self.path}: it has no angles for the joint "{name}"')
        angles = self.angles[:, [self.names.index(name) for name in joints]] if self.names else self.angles
        if angles.shape[1] != model.nq - 7:
            raise UsageError(f"{self.path}: it has {angles.shape[1]} joints, and the robot has {model.nq - 7}")
        excess = np.abs(angles - angles.clip(*model.jnt_range[1:].T)) * model.jnt_limited[1:]
        if excess.max() > _MOST_EXCESS:
            frame, joint = np.unravel_index(excess.argmax(), excess.shape)
            raise UsageError(
                f"{self.path}, frame {frame + 1}: {joints[joint]} is at {angles[frame, joint]:.2f} rad, far outside "
                "its limits; angles must be in radians, and in the order of the robot's file"
            )
        return angles


def read_clip(path: Path) -> Clip:
    clip = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path)
    if not 2 <= len(clip.root) <= _MOST_FRAMES:
        raise UsageError(f"{path}: a clip must have from 2 to {_MOST_FRAMES:,} frames")
    faults = {
        "a number is not finite": ~np.isfinite(np.hstack([clip.root, clip.angles])).all(axis=1),
        "the base's quaternion is not of length 1": np.abs(np.linalg.norm(clip.root[:, 3:], axis=1) - 1) > 0.05,
        "the base is not between 0 and 5 m above the floor": (clip.root[:, 2] < 0) | (clip.root[:, 2] > 5),
    }
    for fault, frames in faults.items():
        if frames.any():
            raise UsageError(f"{path}, frame {frames.argmax() + 1}: {fault}")
    return clip


def _read_npz(path: Path) -> Clip:
    """The base is the first body, or the second where the first is MuJoCo's world."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise UsageError(f"{path}: a clip may unpack to {_MOST_BYTES >> 30} GiB at most")
        with np.load(path) as arrays:
            places, attitudes = (arrays[name].astype(float) for name in ("body_pos_w", "body_quat_w"))
            base = int(not places[:, 0].any())
            root, angles = np.hstack([places[:, base], attitudes[:, base]]), arrays["joint_pos"].astype(float)
            names = tuple(map(str, arrays.get("joint_names", ())))
            if root.shape != (len(angles), 7) or angles.ndim != 2 or len(names) not in (0, angles.shape[1]):
                raise ValueError("their shapes disagree")
            return Clip(path, float(arrays["fps"].item()), root, angles, names)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (KeyError, ValueError, IndexError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path}: a clip needs the arrays fps, joint_pos, body_pos_w and body_quat_w: {error}"
        ) from None


def _read_csv(path: Path) -> Clip:
    """LAFAN's form is x, y, z, a quaternion with w last, and radians. Bones-SEED's has titles, cm and degrees."""
    lines = [
        (n, line)
        for n, line in itertools.islice(enumerate(read_lines(path, 10_000), 1), 2 * _MOST_FRAMES)
        if line.strip()
    ]
    delimiter = next((mark for mark in "\t;" if lines and mark in lines[-1][1]), ",")
    rows, titles = list[list[float]](), list[str]()
    for (number, _), cells in zip(lines, csv.reader((line for _, line in lines), delimiter=delimiter), strict=False):
        while cells and not cells[-1].strip():
            cells.pop()
        try:
            values = [float(cell.replace(",", ".").replace("−", "-")) for cell in cells]
        except ValueError as error:
            if rows or sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(_ROOT):
                raise UsageError(f"{path}, line {number}: {shortened(str(error), 80)}") from None
            titles = [cell.strip().removesuffix("_dof") for cell in cells]
            continue
        if values and len(values) != (width := len(rows[0]) if rows else max(len(values), 8)):
            raise UsageError(f"{path}, line {number}: it has {len(values)} numbers, where a frame has {width}")
        rows += [values] if values else []
    table = np.array(rows).reshape(len(rows), len(rows[0]) if rows else 8)
    if not set(_ROOT) <= set(titles):
        return Clip(path, _LAFAN_FPS, table[:, [0, 1, 2, 6, 3, 4, 5]], table[:, 7:])
    if len(titles) != table.shape[1]:
        raise UsageError(f"{path}: it has {len(titles)} titles and {table.shape[1]} columns of numbers")
    import mujoco

    root = np.zeros((len(table), 7))
    for pose, values in zip(root, table[:, [titles.index(name) for name in _ROOT]], strict=True):
        pose[:3] = values[:3] / 100
        mujoco.mju_euler2Quat(pose[3:], np.radians(values[3:]), "XYZ")
    return Clip(path, _BONES_FPS, root, np.radians(table), tuple(titles))
