"""Measurements of any length in bounded memory. Each halves its resolution whenever it fills."""

import math
import operator
from array import array

Point = tuple[float, float]

_BINS = 1024
_BUCKETS = 512
_FINEST = 2.0**-12


def _width(extent: float, count: int) -> float:
    """The smallest power-of-two width such that `count` bins span more than `extent`."""
    return max(_FINEST, math.ldexp(1.0, math.frexp(max(extent, _FINEST) / count)[1]))


class Coverage:
    """A histogram over time: how many seconds of each bin the added intervals cover."""

    def __init__(self) -> None:
        self._width = _FINEST
        self._seconds = array("f", bytes(4 * _BINS))

    def add(self, begin: float, end: float) -> None:
        if end >= self._width * _BINS:
            self._seconds, self._width = self._coarsened(end), _width(end, _BINS)
        begin = max(begin, 0.0)
        if end <= begin:
            return
        width, seconds = self._width, self._seconds
        first, last = int(begin / width), int(end / width)
        if first == last:
            seconds[first] += end - begin
            return
        seconds[first] += (first + 1) * width - begin
        seconds[last] += end - last * width
        for index in range(first + 1, last):
            seconds[index] += width

    def _coarsened(self, extent: float) -> "array[float]":
        seconds, width = self._seconds, self._width
        while width < _width(extent, _BINS) and len(seconds) > 1:
            seconds, width = array("f", map(operator.add, seconds[::2], seconds[1::2])), 2 * width
        return seconds + array("f", bytes(4 * (_BINS - len(seconds))))

    def seconds(self, extent: float) -> "array[float]":
        """The seconds covered in each bin of `bin_width(extent)`. No span may end after `extent`."""
        return self._coarsened(extent)[: math.ceil(extent / bin_width(extent))]


def bin_width(extent: float) -> float:
    return _width(extent, _BINS)


class Series:
    """A curve over x >= 0, thinned so that no peak or trough is lost. Points that are not finite are left out."""

    def __init__(self) -> None:
        self._width = _FINEST
        self._buckets: dict[int, list[Point]] = {}
        self.first: Point | None = None
        self.last: Point | None = None

    def add(self, x: float, y: float) -> None:
        if not (0 <= x < 1e300 and abs(y) < 1e300):
            return
        if x >= self._width * _BUCKETS:
            buckets, self._buckets, self._width = self._buckets, {}, _width(x, _BUCKETS)
            for bucket in buckets.values():
                for point in bucket:
                    self._file(point)
        self.last = point = x, y
        self.first = self.first or point
        self._file(point)

    def _file(self, point: Point) -> None:
        extremes = self._buckets.setdefault(int(point[0] / self._width), [point, point])
        if point[1] < extremes[0][1]:
            extremes[0] = point
        elif point[1] > extremes[1][1]:
            extremes[1] = point

    def points(self) -> list[Point]:
        if not self.first or not self.last:
            return []
        inner = {point for bucket in self._buckets.values() for point in bucket} - {self.first, self.last}
        return list(dict.fromkeys([self.first, *sorted(inner), self.last]))
