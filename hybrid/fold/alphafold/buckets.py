"""The lengths that a batch is padded to. Each costs a compile, and each residue of padding costs arithmetic."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# A GPU could do this many operations while the host launches one pass's kernels, so a smaller pass is launch-bound.
# It is an estimate: 30 ms at 130 TFLOP/s.
_LAUNCH_OPERATIONS = 4e12
_LARGEST_STACK = 8


def operations(length: Any, rows: int) -> Any:
    """The multiplications and additions in one pass through the Evoformer's 48 blocks."""
    alignment = length * rows * (2.4e6 + 1024 * rows)
    pairs = length**2 * (1.25e6 + 3072 * rows)
    triangles = length**3 * 1536
    return 48 * (alignment + pairs + triangles)


def stack_size(length: float, rows: int, proteins: int) -> int:
    """A GPU's batch size: a power of two, at most `proteins`, and no larger than it takes to hide launch latency."""
    return (
        1 << max(1, min(int(_LAUNCH_OPERATIONS / operations(length, rows)), proteins, _LARGEST_STACK)).bit_length() - 1
    )


def choose_buckets(
    lengths: Iterable[int],
    rows: int,
    passes: int,
    compile_cost: float,
    replicas: int = 1,
    compiled: Mapping[int, float] | None = None,
) -> dict[int, int]:
    """Each length's bucket, chosen to minimise the total cost of compiling and of `passes` passes per protein.

    A bucket with more than one replica's share of the work has to be compiled by several. `compiled` gives the lower
    cost of each length that has been compiled before.
    """
    counts, compiled = Counter(lengths), compiled or {}
    sizes = sorted({*counts, *compiled})
    below = np.cumsum([0, *(counts[size] for size in sizes)])
    each = passes * operations(np.array(sizes, float), rows)

    def cheapest(share: float) -> tuple[dict[int, int], float]:
        """The buckets, and their work without the compiles."""
        # best[n] is the least cost of the n shortest sizes, and starts[n] is where their last bucket then starts.
        best, starts = np.zeros(len(sizes) + 1), [0]
        for end in range(1, len(sizes) + 1):
            works = (below[end] - below[:end]) * each[end - 1]
            compiles = np.clip(np.ceil(works / share), 1, replicas) * (works > 0)
            costs = best[:end] + works + compiled.get(sizes[end - 1], compile_cost) * compiles
            starts.append(int(costs.argmin()))
            best[end] = costs[starts[end]]
        buckets: dict[int, int] = {}
        end, work = len(sizes), 0.0
        while end:
            buckets |= dict.fromkeys(sizes[starts[end] : end], sizes[end - 1])
            work += (below[end] - below[starts[end]]) * each[end - 1]
            end = starts[end]
        return {size: buckets[size] for size in counts}, work

    _, work = cheapest(share=np.inf)
    # A bucket is worth sharing with another replica only if its excess work costs more than that replica's compile.
    return cheapest(share=(work + compile_cost) / replicas)[0]
