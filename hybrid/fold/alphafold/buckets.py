"""The lengths that a batch is padded to. Each costs a compile, and each residue of padding costs arithmetic."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

# A compile, counted in the operations that the device could have done meanwhile. One CPU core was measured: 20 s at
# 50 GFLOP/s. A GPU's is an estimate: 60 s at 25 TFLOP/s. The best plan changes only with the square root of either.
COMPILE_ON_CPU = 1e12
COMPILE_ON_GPU = 1.5e15


def operations(length: NDArray[np.float64], rows: int) -> NDArray[np.float64]:
    """The multiplications and additions in one pass through the Evoformer's 48 blocks."""
    alignment = length * rows * (2.4e6 + 1024 * rows)
    pairs = length**2 * (1.25e6 + 3072 * rows)
    triangles = length**3 * 1536
    return 48 * (alignment + pairs + triangles)


def choose_buckets(lengths: Iterable[int], rows: int, passes: int, compile_cost: float) -> dict[int, int]:
    """Each length's bucket, such that compiles and `passes` passes for every protein cost least in all."""
    counts = Counter(lengths)
    sizes = sorted(counts)
    below = np.cumsum([0, *(counts[size] for size in sizes)])
    each = passes * operations(np.array(sizes, float), rows)
    # best[n] is the least cost of the n shortest sizes, and starts[n] is where their last bucket then starts.
    best, starts = np.zeros(len(sizes) + 1), [0]
    for end in range(1, len(sizes) + 1):
        costs = best[:end] + compile_cost + (below[end] - below[:end]) * each[end - 1]
        starts.append(int(costs.argmin()))
        best[end] = costs[starts[end]]
    buckets: dict[int, int] = {}
    end = len(sizes)
    while end:
        buckets |= dict.fromkeys(sizes[starts[end] : end], sizes[end - 1])
        end = starts[end]
    return buckets
