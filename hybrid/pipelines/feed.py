"""Reading a run's inputs one at a time, and skipping those that are already finished."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from hybrid.errors import UsageError
from hybrid.pipelines.drivers.packing import PackingError, Router
from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.outcome import Input
from hybrid.pipelines.recorder import Recorder
from hybrid.pipelines.scheduler.messages import Admitted, Fault, InputEnded, Resolved
from hybrid.runs.content import content_id


class Feed:
    def __init__(self, graph: Graph, items: Iterable[Any], settings: str, recorder: Recorder) -> None:
        self._items = enumerate(items)
        self._settings, self._recorder = settings, recorder
        self._router = Router.after(graph, INPUT)
        self._has_resumed = False

    def next(self) -> Admitted | InputEnded | None:
        """The next input, or None if it needed no work."""
        try:
            index, item = next(self._items)
        except StopIteration:
            return InputEnded()
        given = item if isinstance(item, Input) else Input(item)
        name = given.name or _default_name(index, given.value)
        began = self._recorder.now()
        try:
            if given.load and given.id is None:
                given = Input(given.load())
            identity = (
                content_id([self._settings, given.id, given.value if given.id is None else None])
                if self._settings
                else ""
            )
            if self._recorder.begin(index, name, identity):
                parcel = self._router.parcel(given.load() if given.load else given.value)
                return Admitted(index, parcel, self._recorder.now() - began, self._has_resumed)
            self._has_resumed = True
        except (UsageError, PackingError) as error:
            self._recorder.begin(index, name, "")
            self._recorder.resolve(Resolved(index, "failed", fault=Fault(str(error))))
        return None


def _default_name(index: int, value: Any) -> str:
    if isinstance(value, PurePath) or (isinstance(value, str) and 0 < len(value) <= 80):
        return str(value)
    return f"item {index}"
