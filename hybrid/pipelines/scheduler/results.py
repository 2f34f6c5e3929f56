"""The results of inputs that are still in progress."""

import heapq
import itertools
import math
from collections.abc import Sequence

from hybrid.pipelines.scheduler.messages import Decision, Emit, Envelope
from hybrid.pipelines.scheduler.state import InputState, Position

# Results that have piled up this far go to the driver before their input ends.
_EMIT_BYTES = 4 << 20
REORDER_BYTES = 64 << 20
"""Once an input has this much waiting for an earlier item, only the stream that is furthest behind goes on."""
_BOOKKEEPING_BYTES = 200


class Results:
    """An input's results leave in the order of their positions, whichever replica made them first."""

    def __init__(self, decisions: list[Decision], eager: bool) -> None:
        self._decisions, self._threshold = decisions, 0 if eager else _EMIT_BYTES
        self._due: dict[InputState, None] = {}
        self._serials = itertools.count()

    def add(self, origin: InputState, position: Position, envelope: Envelope) -> None:
        size = envelope.size + _BOOKKEEPING_BYTES
        heapq.heappush(origin.values, (position, next(self._serials), size, envelope.payload))
        origin.value_bytes += size
        if origin.value_bytes >= self._threshold:
            self._due[origin] = None

    def emit(self) -> None:
        """Release each result that no live item can come before."""
        for origin in list(self._due):
            horizon = min((work.horizon for work in origin.live), default=(math.inf,))
            values = []
            while not origin.closed and origin.values and origin.values[0][0] < horizon:
                *_, size, payload = heapq.heappop(origin.values)
                origin.value_bytes -= size
                values.append(payload)
            if values and origin.index is not None:
                origin.has_emitted = True
                self._decisions.append(Emit(origin.index, values))
            if origin.closed or not origin.values or origin.value_bytes < self._threshold:
                del self._due[origin]

    @staticmethod
    def rest(origin: InputState) -> Sequence[object]:
        values, origin.values = origin.values, []
        return [payload for *_, payload in sorted(values)]
