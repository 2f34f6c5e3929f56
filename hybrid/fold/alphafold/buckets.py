"""The lengths that a batch is padded to. Each costs a compile, and each residue of padding costs arithmetic."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

# A compile, counted in the operations that the device could have done meanwhile. One CPU core takes about 12 s at
# 80 GFLOP/s. A GPU's is an estimate: 60 s at 25 TFLOP/s. The best plan changes only with the square root of either.
COMPILE_ON_CPU = 1e12
COMPILE_ON_GPU = 1.5e15


def operations(length: NDArray[np.float64], rows: int) -> NDArray[np.float64]:
    """The multiplications and additions in one pass through the Evoformer's 48 blocks."""
    alignment = length * rows * (2.4e6 + 1024 * rows)
    pairs = length**2 * (1.25e6 + 3072 * rows)
    triangles = length**3 * 1536
    return 48 * (alignment + pairs + triangles)


def choose_buckets(
    lengths: Iterable[int], rows: int, passes: int, compile_cost: float, replicas: int = 1
) -> dict[int, int]:
    """Each length's bucket, such that compiles and `passes` passes for every protein cost least in all.

    A bucket with more than one replica's share of the work has to be compiled by several.
    """
    counts = Counter(lengths)
    sizes = sorted(counts)
    below = np.cumsum([0, *(counts[size] for size in sizes)])
    each = passes * operations(np.array(sizes, float), rows)

    def cheapest(share: float) -> tuple[dict[int, int], float]:
        """The buckets, and their work without the compiles."""
        # best[n] is the least cost of the n shortest sizes, and starts[n] is where their last bucket then starts.
        best, starts = np.zeros(len(sizes) + 1), [0]
        for end in range(1, len(sizes) + 1):
            works = (below[end] - below[:end]) * each[end - 1]
            costs = best[:end] + works + compile_cost * np.clip(np.ceil(works / share), 1, replicas)
            starts.append(int(costs.argmin()))
            best[end] = costs[starts[end]]
        buckets: dict[int, int] = {}
        end, work = len(sizes), 0.0
        while end:
            buckets |= dict.fromkeys(sizes[starts[end] : end], sizes[end - 1])
            work += (below[end] - below[starts[end]]) * each[end - 1]
            end = starts[end]
        return buckets, work

    _, work = cheapest(share=np.inf)
    # Another replica's help pays only once the excess outweighs its compile.
    return cheapest(share=(work + compile_cost) / replicas)[0]
