"""The one adapter for a function of a single item: plain, generator or `async`."""

import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from hybrid.pipelines.stage import Many, Row
from hybrid.pipelines.worker.outputs import Raised, fault_of
from hybrid.runs.columnar import row_count, slice_rows

# With more, the fault is more likely the function's.
_MOST_BAD_ROWS = 100


class EventLoop:
    """One for a replica's whole life, since clients bind to theirs. It has a thread, since a notebook's is taken."""

    def __init__(self) -> None:
        self._loop: Any = None

    def result(self, value: Any) -> Any:
        """`value` itself, unless it has to be awaited."""
        if not inspect.isawaitable(value):
            return value
        import asyncio

        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._serve, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(_awaited(value), self._loop).result()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def stop(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value


class PerItem:
    """Gives a result for each item, or `Raised`. With `bisects`, a table that raises is halved to find its bad rows."""

    def __init__(self, function: Callable[[Any], Any], loop: EventLoop, bisects: bool) -> None:
        self._function, self._loop, self._bisects = function, loop, bisects
        self.has_awaited = False

    def __call__(self, items: list[Any]) -> list[Any]:
        results = [self._attempt(item) for item in items]
        if any(map(inspect.isawaitable, results)):
            results, self.has_awaited = self._loop.result(_gather(results)), True
        return [self._finish(item, result) for item, result in zip(items, results, strict=True)]

    def _attempt(self, item: Any) -> Any:
        try:
            return self._function(item)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - It goes to the driver whole.
            return Raised(fault_of(error))

    def _finish(self, item: Any, result: Any) -> Any:
        if inspect.isasyncgen(result) or inspect.isgenerator(result):
            values = self._drain(result) if inspect.isasyncgen(result) else result
            return Many(value for value in values if value is not None)
        if isinstance(result, Raised) and self._bisects and not result.fault.usage and (row_count(item) or 0) > 1:
            return self._bisect(item) or result
        return result

    def _drain(self, values: AsyncIterator[Any]) -> Iterator[Any]:
        while (value := self._loop.result(anext(values, self))) is not self:
            yield value

    def _bisect(self, table: Any) -> Many | None:
        rows, bad, each = list[Row](), 0, PerItem(self._function, self._loop, bisects=False)
        spans = [(middle := len(table) // 2, len(table)), (0, middle)]
        while spans and bad <= _MOST_BAD_ROWS:
            start, end = spans.pop()
            (result,) = each([slice_rows(table, start, end)])
            if not isinstance(result, Raised):
                values = result.values if isinstance(result, Many) else [] if result is None else [result]
                rows += (Row(start, value) for value in values)
            elif end - start > 1:
                spans += [(middle := (start + end) // 2, end), (start, middle)]
            else:
                rows.append(Row(start, result))
                bad += 1
        return None if spans or bad == len(table) else Many(rows)


async def _gather(results: list[Any]) -> list[Any]:
    import asyncio

    async def settle(result: Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001 - It goes to the driver whole.
            return Raised(fault_of(error))

    return await asyncio.gather(*map(settle, results))
