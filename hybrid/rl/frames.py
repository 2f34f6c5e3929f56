"""A rollout's images, with each frame stored once however many stacks it appears in."""

from dataclasses import dataclass

import numpy as np

from hybrid.rl.arrays import Array
from hybrid.rl.tasks.spaces import Image


@dataclass(frozen=True)
class Frames:
    """One of a task's images, over T steps of N environments."""

    planes: Array
    """[any number, height, width], in the task's own dtype."""
    index: Array
    """[T + 1, N, planes of the image]: `planes[index]` is what each action was chosen from, and then the next start."""
    final: Array
    """[K, planes, height, width]: what followed each of the K steps that a time limit cut, by time and environment."""


class FrameRecorder:
    """A stack is recognised by comparing pixels, so no task has to declare one and no wrapper can mislead it."""

    def __init__(self, image: Image, first: Array) -> None:
        self._image, self._last = image, image.as_planes(first).copy()
        self._planes = [self._last.reshape(-1, *image.sides)]
        self._count = len(self._planes[0])
        self._index = [np.arange(self._count).reshape(-1, image.planes)]
        self._final = [self._last[:0]]

    def add(self, images: Array, final: Array | None) -> None:
        stack, shift = self._image.as_planes(images).copy(), self._image.frame_planes
        index, is_new = np.roll(self._index[-1], -shift, axis=1), np.ones(stack.shape[:2], bool)
        is_new[(stack[:, :-shift] == self._last[:, shift:]).all(axis=(1, 2, 3)), :-shift] = False
        self._planes.append(fresh := stack[is_new])
        index[is_new] = self._count + np.arange(len(fresh))
        self._index.append(index)
        self._last, self._count = stack, self._count + len(fresh)
        if final is not None:
            self._final.append(self._image.as_planes(final))

    def frames(self) -> Frames:
        return Frames(np.concatenate(self._planes), np.array(self._index), np.concatenate(self._final))
