"""Quaternions, many at a time."""

import numpy as np

from hybrid.rl.arrays import Array


def rotation_matrices(quaternions: Array) -> Array:
    """[n, 3, 3] from the body's frame to the world's, for unit quaternions [n, 4] in the order w, x, y, z."""
    w, x, y, z = quaternions.T
    half = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return np.moveaxis(np.multiply(2, half), 2, 0)
