"""The lengths that proteins are padded to, so that JAX compiles once per bucket and not once per protein."""

import bisect

# ESM-2 was trained on at most this many residues.
MAX_LENGTH = 1022
# Folding costs the square of the padded length, so the steps grow in proportion to it.
BUCKETS = (64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
MAX_STACK = 16


def length_bucket(length: int) -> int:
    return BUCKETS[bisect.bisect_left(BUCKETS, length)]


def stack_size(bucket: int) -> int:
    """A GPU's batch size: as many proteins as have, in all, the residue pairs of one protein of length 512."""
    return min(max((512 // bucket) ** 2, 1), MAX_STACK)
