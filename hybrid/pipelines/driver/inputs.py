"""Reading a run's inputs one at a time, and passing over those that are already finished."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from hybrid.console import counted, visible
from hybrid.errors import UsageError
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.resume import NEW, Lookup, Resume
from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.outcome import Input, Outcome
from hybrid.pipelines.scheduler.messages import Admitted, Fault, InputEnded, Resolved
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError

_MOST_NAMED = 5


class InputReader:
    def __init__(self, graph: Graph, items: Iterable[Any], resume: Resume | None, recorder: Recorder) -> None:
        self._items = enumerate(items)
        self._resume, self._recorder = resume, recorder
        self._envelopes = EnvelopeMaker.after(graph, INPUT)
        self._has_resumed = False
        self._explained = 0

    def next(self) -> Admitted | InputEnded | None:
        """The next input, or None if it needed no work."""
        try:
            index, item = next(self._items)
        except StopIteration:
            self._recorder.has_read_all = True
            return InputEnded()
        given, name = _named(index, item)
        began = self._recorder.now()
        try:
            given = _loaded_if_it_has_no_id(given)
            lookup = self._resume.look_up(index, name, given) if self._resume else None
            if lookup:
                self._explain(name, lookup)
            if lookup and lookup.outcome:
                self._has_resumed = True
                self._recorder.resumed(lookup.outcome)
                return None
            self._recorder.begin(index, name, lookup)
            envelope = self._envelopes.wrap(given.load() if given.load else given.value)
            return Admitted(index, envelope, self._recorder.now() - began, self._has_resumed)
        except (UsageError, SerializationError) as error:
            self._recorder.begin(index, name, None)
            self._recorder.resolve(Resolved(index, "failed", fault=Fault(str(error))))
            return None

    def _explain(self, name: str, lookup: Lookup) -> None:
        assert self._resume
        if lookup.outcome and not self._has_resumed and (ignored := " and ".join(self._resume.ignored)):
            self._recorder.warn(
                f"resuming results that were made with another {ignored}, which is not among this pipeline's "
                "settings; --force does them again"
            )
        elif not lookup.outcome and lookup.reason != NEW and not self._resume.starts_again:
            self._explained += 1
            if self._explained <= _MOST_NAMED:
                self._recorder.note(f"doing {name} again: {lookup.reason}")


def dry_run(items: Iterable[Any], resume: Resume | None) -> list[Outcome]:
    """Print which inputs a run would do, and why."""
    outcomes = []
    for index, item in enumerate(items):
        given, name = _named(index, item)
        try:
            lookup = resume.look_up(index, name, _loaded_if_it_has_no_id(given)) if resume else Lookup("", None, None)
        except UsageError as error:
            lookup = Lookup("", None, None, reason=str(error))
        outcomes.append(lookup.outcome or Outcome(index=index, name=name, status="pending", reason=lookup.reason))
    pending = [outcome for outcome in outcomes if outcome.reason]
    print(f"would do {len(pending):,} of {counted(len(outcomes), 'input')}")
    for reason, count in Counter(outcome.reason for outcome in pending).most_common(4 * _MOST_NAMED):
        names = [outcome.name for outcome in pending if outcome.reason == reason][:_MOST_NAMED]
        print(visible(f"{count:>7,}  {reason}: {', '.join(names)}{', …' * (count > _MOST_NAMED)}"))
    return outcomes


def _named(index: int, item: Any) -> tuple[Input, str]:
    given = item if isinstance(item, Input) else Input(item)
    value = given.value
    is_short = isinstance(value, PurePath) or (isinstance(value, str) and 0 < len(value) <= 80)
    return given, given.name or (str(value) if is_short else f"item {index}")


def _loaded_if_it_has_no_id(given: Input) -> Input:
    return Input(given.load()) if given.load and given.id is None else given
