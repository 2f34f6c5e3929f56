"""Where items go: from admission, through queues and joins, to each input's one resolution."""

import itertools
import math
from collections.abc import Iterable, Sequence

from hybrid.pipelines.graph import INPUT, Graph
from hybrid.pipelines.placement import Plan
from hybrid.pipelines.scheduler.joins import Joins
from hybrid.pipelines.scheduler.messages import (
    Decision,
    Ending,
    Fault,
    Finish,
    Notice,
    Parcel,
    Published,
    Resolved,
    Result,
    Status,
    Write,
)
from hybrid.pipelines.scheduler.pool import Flight, Pool, build_pools
from hybrid.pipelines.scheduler.work import Gather, Item, Job, Latest, Part, Scope, Tap, Ticket

_JOIN_WINDOW = 256
_MOST_REPLAYS = 10


class Flow:
    def __init__(self, graph: Graph, plan: Plan, root: Scope, decisions: list[Decision]) -> None:
        self.graph, self.plan, self.root = graph, plan, root
        self.pools = build_pools(graph, plan)
        self.now = root.job.started
        self.jobs: dict[int, Job] = {}
        self.scopes: dict[int, Scope] = {}
        """The open scopes in which sources run."""
        self.joins = Joins()
        self.just_closed: list[Scope] = []
        self.input_ended = not graph.takes_input
        self.end: Finish | None = None
        self.short_of_memory_until = -math.inf
        self._decisions = decisions
        self._scope_numbers = itertools.count(1)
        self._source_bytes = 0
        self._entries = [self.pools[spec.name] for spec in graph.consumers(INPUT)]
        self._window = graph.window or (_JOIN_WINDOW if any(spec.join for spec in graph.stages) else None)
        if not graph.scoped:
            self._open(root)

    def wants_input(self) -> bool:
        if self.end or self.input_ended or (self._window and len(self.jobs) >= self._window):
            return False
        return self._source_bytes <= self.plan.queue_bytes and all(pool.inbox.room(1) for pool in self._entries)

    @property
    def is_short_of_memory(self) -> bool:
        return self.now < self.short_of_memory_until

    def admit(self, index: int, parcel: Parcel, began: float, replays: int = 0) -> None:
        if self.graph.scoped:
            scope = Scope(next(self._scope_numbers), index, began, self.graph.scope_limit, parcel)
            self._open(scope)
            job = scope.job
        else:
            job = Job(index, self.root, began)
        if self.plan.is_cluster:
            job.source, job.replays = parcel, replays
            self._source_bytes += parcel.size
        self.jobs[index] = job
        for pool in self._entries:
            self._push(pool, job, parcel)
        self.settle(job)

    def _open(self, scope: Scope) -> None:
        self.scopes[scope.number] = scope
        for pool in self.pools.values():
            if pool.spec.source:
                scope.taps[pool.name] = Tap(set() if pool.disabled else set(range(pool.place.most)))

    def latest(self, scope: Scope, name: str) -> Latest | None:
        """What was published in `setup` serves each scope until it has a value of its own."""
        return scope.feedback.get(name) or self.root.feedback.get(name)

    def publish(self, scope: Scope, published: Iterable[Published]) -> None:
        for name, parcel, score in published:
            old = self.latest(scope, name)
            if old is None or score is None or old.score is None or score >= old.score:
                scope.feedback[name] = Latest(old.version + 1 if old else 1, parcel, score)

    def deliver(self, pool: Pool, job: Job, result: Result, ticket: Ticket | None = None) -> None:
        """Act on a result. The caller then settles the job."""
        # The worker that gave a `Stop` will run nothing more in its scope, so it holds even if its input has failed.
        if job.closed and not (result.stop and not job.scope.job.closed):
            # A stage with state finishes its last call after the run ends, and its saved state includes that call.
            if job is self.root.job and pool.spec.stateful and not pool.consumers and not result.stop:
                self._emit(pool, job, result.outputs)
            return
        if result.files:
            self._decisions.append(Write(result.contents))
            if job is not self.root.job:
                job.files.update(result.files)
        if result.fault:
            self.fail(pool, job, result.fault)
        elif result.stop:
            self._emit(pool, job.scope.job, result.outputs)
            if job.scope is self.root:
                self.finish("stopped", pool.name)
            else:
                self._close(job.scope.job, "done", pool.name)
        elif pool.join and result.whole:
            gather, new = self.joins.open(job, pool.join, result.whole, result.outputs)
            job.live += 1
            for part, parcel in new.items():
                self._pass_part(pool, part, parcel)
            if not new and not gather.missing:
                self._complete(self.pools[pool.join], gather)
        elif isinstance(job, Part):
            self._pass_part(pool, job, result.outputs[0])
        elif not pool.consumers:
            job.delivered = True
            self._emit(pool, job, result.outputs)
        else:
            for parcel in result.outputs:
                for consumer in pool.consumers:
                    self._push(consumer, job, parcel, ticket if consumer.paces is pool.bound else None)

    def deliver_from_source(self, pool: Pool, number: int, flight: Flight, result: Result) -> None:
        scope = flight.scope
        scope.taps[pool.name].attempts[number] = 0
        pool.counts["failed" if result.fault else "items"] += not result.done
        self.deliver(pool, scope.job, result, flight.ticket)
        if flight.ticket:
            flight.ticket.release()
        for item in flight.items:
            item.job.delivered = True
            self.release(item)
            self.settle(item.job)
        if result.done or result.fault:
            self.shut_tap(pool, scope, [number])

    def _emit(self, pool: Pool, job: Job, outputs: Sequence[Parcel]) -> None:
        values = [parcel.payload for parcel in outputs]
        if job is not self.root.job:
            job.values += values
        elif values:
            self._decisions.append(Resolved(None, "done", values, stage=pool.name, seconds=self.now - job.started))

    def _pass_part(self, pool: Pool, part: Part, parcel: Parcel) -> None:
        (consumer,) = pool.consumers
        if consumer.name != part.join:
            self._push(consumer, part, parcel)
            return
        for gather in self.joins.finish(part, parcel):
            self._complete(consumer, gather)

    def _complete(self, join: Pool, gather: Gather) -> None:
        parcels = [gather.whole, *filter(None, gather.parts)]
        payloads, size = [one.payload for one in parcels], sum(one.size for one in parcels)
        self._push(join, gather.job, Parcel(payloads, size, gather.whole.keys, gather.whole.scores))
        gather.job.live -= 1

    def _push(self, pool: Pool, job: Job, parcel: Parcel, ticket: Ticket | None = None) -> None:
        key = parcel.keys.get(pool.name) if parcel.keys else None
        score = parcel.scores.get(pool.name, 0.0) if parcel.scores else 0.0
        item = Item(job, parcel.payload, parcel.size, key, score, self.now, ticket)
        job.live += 1
        if ticket:
            ticket.holders += 1
        dropped = pool.inbox.push(item) if self.serves(pool, job.scope) else [item]
        if dropped:
            # The caller settles its own job, when all of that job's items are in.
            self.drop(pool, dropped, unsettled=job)

    def serves(self, pool: Pool, scope: Scope) -> bool:
        if pool.spec.source:
            return pool.name in scope.taps and bool(scope.taps[pool.name].flowing)
        return not pool.disabled

    def release(self, item: Item) -> None:
        item.job.live -= 1
        if item.ticket:
            item.ticket.release()

    def drop(self, pool: Pool, items: list[Item], unsettled: Job | None = None) -> None:
        pool.counts["dropped"] += len(items)
        for item in items:
            item.job.dropped = True
            self.release(item)
            if item.job is not unsettled:
                self.settle(item.job)

    def shut_tap(self, pool: Pool, scope: Scope, numbers: Iterable[int]) -> None:
        """These replicas of a source are done in a scope."""
        tap = scope.taps[pool.name]
        tap.flowing.difference_update(numbers)
        if not tap.flowing:
            self.drop(pool, pool.inbox.remove(lambda item: item.job.scope is scope))
            self.settle(scope.job)

    def disable(self, pool: Pool) -> None:
        """Go on without an optional stage."""
        pool.disabled = True
        self.drop(pool, pool.inbox.remove(lambda item: True))
        for scope in list(self.scopes.values()):
            if pool.spec.source:
                self.shut_tap(pool, scope, range(pool.place.most))

    def fail(self, pool: Pool, job: Job, fault: Fault) -> None:
        """Give up on one of a job's items."""
        if job.closed:
            return
        if pool.spec.optional:
            self._decisions.append(Notice(pool.name, f"failed: {fault.message}", fault.traceback))
        elif isinstance(job, Part):
            for waiting in self._abandon(job):
                self.fail(pool, waiting, fault)
        elif job is not self.root.job:
            self._close(job, "failed", pool.name, fault)
        elif pool.spec.source or pool.spec.stateful or pool.paces:
            self.finish("failed", pool.name, fault)
        else:
            self._decisions.append(Resolved(None, "failed", stage=pool.name, fault=fault))

    def _abandon(self, part: Part) -> list[Job]:
        """The jobs that waited for a part which will never come."""
        jobs = []
        for gather in dict.fromkeys(gather for gather, _ in self.joins.close(part)):
            if gather.job is not self.root.job:
                jobs.append(gather.job)
            elif gather.missing > 0:
                # The run's job outlives a failure, so it must stop waiting, and hear of it only once.
                gather.missing = -1
                gather.job.live -= 1
                jobs.append(gather.job)
        return jobs

    def replay(self, pool: Pool, items: list[Item]) -> None:
        """Start again from the inputs of items whose payloads are gone. Nothing of an input is out until it ends."""
        fault = Fault("a node was lost with its item")
        for item in items:
            if item.job.closed or item.ticket or pool.inbox.keep != "all":
                self.drop(pool, [item])
                continue
            self.release(item)
            for job in self._abandon(item.job) if isinstance(item.job, Part) else [item.job]:
                if job.closed:
                    continue
                if job.index is None:
                    # What a source gave cannot be had again.
                    self._decisions.append(Resolved(None, "failed", stage=pool.name, fault=fault))
                elif job.source is None or job.replays >= _MOST_REPLAYS:
                    self._close(job, "failed", pool.name, fault)
                else:
                    self._withdraw(job)
                    self.admit(job.index, job.source, job.started, job.replays + 1)

    def settle(self, job: Job) -> None:
        """Resolve an input if nothing more can come of it."""
        if job.index is None or job.live or job.closed or (job.scope.job is job and job.scope.flowing):
            return
        lost = job.dropped and not job.delivered and not self.graph.scoped
        self._close(job, "dropped" if lost else "done")

    def check_ends(self) -> None:
        for scope in [scope for scope in self.scopes.values() if scope.deadline <= self.now and scope is not self.root]:
            self._close(scope.job, "timeout")
        if self.input_ended and not self.jobs and not self.root.job.live and not self.root.flowing:
            self.finish("finished")
        elif self.root.deadline <= self.now:
            self.finish("timeout")

    def _close(self, job: Job, status: Status, stage: str | None = None, fault: Fault | None = None) -> None:
        seconds = self.now - job.started
        self._decisions.append(
            Resolved(job.index, status, job.values, job.files, stage, fault, seconds, bool(self.end))
        )
        self._withdraw(job)

    def _withdraw(self, job: Job) -> None:
        assert job.index is not None
        job.closed = True
        del self.jobs[job.index]
        self._source_bytes -= job.source.size if job.source else 0
        if job.scope.job is job:
            self.just_closed.append(self.scopes.pop(job.scope.number))
        if job.live and not self.end:
            self._sweep()

    def _sweep(self) -> None:
        """Drop what waits on behalf of closed jobs."""
        self.joins.close_unwanted()
        for pool in self.pools.values():
            self.drop(pool, pool.inbox.remove(lambda item: item.job.closed))

    def finish(self, ending: Ending, stage: str | None = None, fault: Fault | None = None) -> None:
        if self.end:
            return
        self.end = Finish(ending, stage, fault)
        self.root.job.closed = True
        for job in list(self.jobs.values()):
            self._close(job, "timeout" if ending == "timeout" else "dropped")
        self.scopes.clear()
        self._sweep()
