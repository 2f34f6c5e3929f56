"""Keeping an event log small however long the run. It grows with the logarithm of the number of events."""

from collections import Counter
from typing import Any

STRETCH = 10_000
_FREQUENT = ("call", "queues", "progress", "figures", "gpu")
_TRACEBACKS = 1000


class Thinning:
    """Of each frequent kind of event, and each stage, the first `STRETCH` are kept. Then as many that stand for two
    each, then for four, and so on. Such an event has a `weight`."""

    def __init__(self) -> None:
        self._kept: Counter[tuple[str, Any]] = Counter()
        self._passed: Counter[tuple[str, Any]] = Counter()

    def keep(self, event: dict[str, Any]) -> dict[str, Any] | None:
        kind = event["event"], event.get("stage")
        if kind[0] == "failure" and event["input"] is not None:
            self._kept[kind] += 1
            return event if self._kept[kind] <= _TRACEBACKS else event | {"traceback": None}
        if kind[0] not in _FREQUENT or event.get("cold") or event.get("is_last"):
            return event
        self._passed[kind] += 1
        if (weight := self._passed[kind]) < 1 << self._kept[kind] // STRETCH:
            return None
        self._kept[kind] += 1
        del self._passed[kind]
        return event | {"weight": weight} if weight > 1 else event
