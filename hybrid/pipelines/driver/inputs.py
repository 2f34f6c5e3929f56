"""Reading a run's inputs one at a time, and passing over those that are already finished."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from hybrid.buckets.urls import named
from hybrid.console import counted, visible
from hybrid.errors import UsageError
from hybrid.pipelines.driver.delivery import Delivery
from hybrid.pipelines.driver.recorder import Recorder
from hybrid.pipelines.driver.resume import NEW, Lookup, Resume
from hybrid.pipelines.driver.shards import Shards
from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.outcome import Input, Outcome
from hybrid.pipelines.scheduler.messages import Admitted, Fault, InputEnded, Resolved
from hybrid.pipelines.worker.serialization import EnvelopeMaker, SerializationError
from hybrid.runs.fingerprint import value_id

_MOST_NAMED = 5


class InputReader:
    def __init__(
        self,
        graph: Graph,
        items: Iterable[Any],
        limit: int | None,
        resume: Resume | None,
        shards: Shards | None,
        recorder: Recorder,
        delivery: Delivery,
    ) -> None:
        self._items, self._limit, self._count = iter(items), limit, 0
        self._resume, self._shards, self._recorder, self._delivery = resume, shards, recorder, delivery
        self._envelopes = EnvelopeMaker.after(graph, INPUT)
        self._has_resumed = False
        self._explained = 0
        self.claim: Callable[[int, str, Mapping[str, str]], object] = lambda index, name, files: None
        """Hears of a resumed input's artifacts, so that no other input replaces them."""

    def next(self) -> Admitted | InputEnded | None:
        """The next input, or None if it needed no work."""
        if (index := self._count) == self._limit:
            return InputEnded()
        try:
            item = next(self._items)
        except StopIteration:
            self._recorder.has_read_all = True
            if not index:
                self._recorder.warn("the run was given no inputs")
            return InputEnded()
        self._count += 1
        given, name = _named(index, item)
        began = self._recorder.now()
        try:
            given = _loaded_if_it_has_no_id(given)
            lookup = self._resume.look_up(index, name, given) if self._resume else None
            if lookup and self._is_resumed(index, name, lookup):
                return None
            self._delivery.begin(index, name, lookup)
            envelope = self._envelopes.wrap(given.load() if given.load else given.value)
            if envelope.digest and given.id is not None:
                envelope.digest = value_id([envelope.digest, given.id])
            return Admitted(index, envelope, self._recorder.now() - began, self._has_resumed, name)
        except (UsageError, SerializationError) as error:
            self._delivery.begin(index, name, None)
            self._delivery.carry_out(Resolved(index, "failed", fault=Fault(str(error))))
            return None

    def _is_resumed(self, index: int, name: str, lookup: Lookup) -> bool:
        self._explain(name, lookup)
        if not lookup.outcome:
            return False
        if entry := lookup.entry:
            if self._shards:
                self._shards.claim(entry)
            others = {entry.results, *(span[0] for span in entry.rows or ())}
            self.claim(index, name, {file: digest for file, digest in entry.files.items() if file not in others})
        self._has_resumed = True
        self._delivery.resumed(index, lookup)
        return True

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
    return given, given.name or (named(value) if is_short else f"item {index}")


def _loaded_if_it_has_no_id(given: Input) -> Input:
    return Input(given.load()) if given.load and given.id is None else given
