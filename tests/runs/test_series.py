import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.runs.metrics.series import Coverage, Series, bin_width

TIMES = st.floats(0, 1e6) | st.floats(0, 1)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(TIMES, TIMES).map(sorted), min_size=1, max_size=8), st.floats(1, 100))
def test_each_bin_holds_its_overlap_with_the_spans(spans, stretch):
    coverage = Coverage()
    for begin, end in spans:
        coverage.add(begin, end)
    extent = max(max(end for _, end in spans), 1e-3) * stretch
    width = bin_width(extent)
    overlaps = [
        sum(max(0, min(end, (index + 1) * width) - max(begin, index * width)) for begin, end in spans)
        for index in range(math.ceil(extent / width))
    ]
    assert len(overlaps) <= 1024
    assert list(coverage.seconds(extent)) == pytest.approx(overlaps, abs=width * 1e-4)


def test_a_thinned_curve_keeps_its_ends_and_a_lone_spike_and_drops_what_is_not_finite():
    series, odd = Series(), {31_337: 9.0, 70_001: -9.0, 5: math.nan, 6: math.inf}
    for x in range(100_000):
        series.add(x, odd.get(x, math.sin(x)))
    points = series.points()
    assert 500 < len(points) <= 1026
    assert points == sorted(points)
    assert {(0, 0), (31_337, 9), (70_001, -9), (99_999, math.sin(99_999))} <= set(points)
    assert all(math.isfinite(y) for _, y in points)
