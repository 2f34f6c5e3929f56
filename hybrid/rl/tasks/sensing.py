"""From true readings to what a policy sees: delay, noise, and a history of frames."""

import numpy as np

from hybrid.rl.arrays import Array


class Sensing:
    """Calling it again within a step, as after a reset, leaves the other environments' histories as they are."""

    def __init__(self, count: int, noise: Array, history: int, delay: tuple[int, int], rng: np.random.Generator):
        """`noise` is each column's half-width, or NaN for one that is no sensor. `delay` is a range, in steps."""
        self._rng, self._delay = rng, delay
        self._sensors = np.flatnonzero(~np.isnan(noise))
        self._noise = noise[self._sensors]
        # Both have the newest last.
        self._readings = np.zeros((count, delay[1] + 1, len(self._sensors)))
        self._frames = np.zeros((count, history, len(noise)))
        self._lag = np.zeros(count, int)
        self._is_new, self._has_stepped = np.ones(count, bool), False

    def reset(self, ids: Array) -> None:
        self._is_new[ids] = True
        if self._delay[1]:
            self._lag[ids] = self._rng.integers(*self._delay, len(ids), endpoint=True)

    def step(self) -> None:
        self._has_stepped = True

    def __call__(self, frame: Array) -> Array:
        """[count, n] to [count, history × n]. `frame` is overwritten."""
        sensed = frame[:, self._sensors]
        if self._delay[1]:
            sensed = self._remember(self._readings, sensed)[np.arange(len(frame)), -1 - self._lag]
        frame[:, self._sensors] = sensed + self._noise * self._rng.uniform(-1, 1, sensed.shape)
        if self._frames.shape[1] > 1:
            frame = self._remember(self._frames, frame).reshape(len(frame), -1).copy()
        self._is_new[:], self._has_stepped = False, False
        return frame

    def _remember(self, past: Array, newest: Array) -> Array:
        """An episode's first value stands for those before it."""
        if self._has_stepped:
            past[:, :-1], past[:, -1] = past[:, 1:], newest
        past[self._is_new] = newest[self._is_new, None]
        return past
