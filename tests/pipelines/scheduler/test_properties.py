"""Random graphs, timings and deaths. The oracle works out each input's fate by plain recursion."""

import random
import zlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from hybrid.pipelines import INPUT, Pipeline, Queue
from hybrid.pipelines.scheduler import messages as m
from tests.pipelines.scheduler.simulation import Counting, Crash, Raise, Simulation, give, same, split

seeded = settings(
    derandomize=True, deadline=None, max_examples=150, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


def dice(*things):
    return zlib.crc32(repr(things).encode()) % 1000


class Doomed(Exception):
    pass


class Step:
    """A stage whose effect on a value is fixed by the value, so that a retry gives the same."""

    def __init__(self, name, role, trouble):
        self.name, self.role, self.trouble = name, role, trouble

    def effect(self, value):
        roll = dice(self.name, value)
        if roll < self.trouble:
            raise Doomed(roll % 3)
        if self.role == "split":
            return [("part", dice(value, position) % 6) for position in range(roll % 4)]
        if self.role == "fan":
            return [(self.name, value, position) for position in range(roll % 4)]
        return [(self.name, tuple(value) if isinstance(value, list) else value)]

    def __call__(self, value, call):
        try:
            values = self.effect(value)
        except Doomed as doomed:
            if doomed.args[0] == 0:
                return m.Result(fault=m.Fault("refused"))
            raise (Raise if doomed.args[0] == 1 else Crash) from None
        return split(call, value, values) if self.role == "split" else give(call, *values)


def expected(graph, producer, value):
    results = []
    for spec in graph.consumers(producer):
        values = spec.stage.effect(value)
        if join := graph.join_of(spec.name):
            for between in reversed(graph.between(join)):
                values = [between.stage.effect(part)[0] for part in values]
            spec, values = join, join.stage.effect([value, *values])
        for one in values:
            results += expected(graph, spec.name, one) if graph.consumers(spec.name) else [one]
    return results


@st.composite
def stage_options(draw, lossy=False):
    keep = draw(st.sampled_from(["all", "newest", "best"] if lossy else ["all"]))
    return {
        "cpus": draw(st.integers(0, 3)),
        "gpus": draw(st.sampled_from([0, 0, 0.05])),
        "replicas": draw(st.sampled_from([1, 2, 3, "auto"])),
        "batch": draw(st.sampled_from(["auto", 1, 4])),
        "wait": draw(st.sampled_from([0, 0, 0.2])),
        "key": draw(st.sampled_from([None, lambda value: dice(value) % 3])),
        "weight": draw(st.sampled_from([1, 1, 0.01, 50, None])),
        "queue": Queue(
            items=draw(st.sampled_from([None, 1, 2, 7])),
            bytes=draw(st.sampled_from([None, 50, 450])),
            keep=keep,
            score=dice if keep == "best" else None,
        ),
    }


@st.composite
def graphs(draw, lossy=False, trouble=(0, 30), roles=("map", "fan", "join"), retries=10, entries=()):
    pipeline = Pipeline("random", window=draw(st.sampled_from([None, 1, 5])))
    for name, source, options in entries:
        pipeline.source(source, name, **options)
    ends = [name for name, *_ in entries] or [INPUT]
    trouble = draw(st.sampled_from(trouble))

    def add(name, role, can_drop, **more):
        pipeline.stage(Step(name, role, trouble), name, retries=retries, **draw(stage_options(can_drop)), **more)

    for number in range(draw(st.integers(1, 4))):
        name, role = f"s{number}", draw(st.sampled_from(roles))
        after = draw(st.lists(st.sampled_from(ends), min_size=1, max_size=2, unique=True))
        if role == "join":
            add(f"{name}-split", "split", lossy, after=after)
            for part in range(draw(st.integers(0, 2))):
                add(f"{name}-part{part}", "map", False, cache=draw(st.booleans()))
            add(name, "map", False, join=f"{name}-split")
        else:
            add(name, role, lossy, after=after)
        ends.append(name)
    return pipeline


@st.composite
def machines(draw, deaths=5):
    seed = draw(st.integers(0, 1000))
    times = random.Random(seed)
    scale = draw(st.sampled_from([1e-4, 0.02, 1]))
    return {
        "cpus": draw(st.sampled_from([1, 2, 8])),
        "gpus": draw(st.sampled_from([0, 2])),
        "serial": draw(st.sampled_from([False, False, True])),
        "startup": draw(st.sampled_from([0, 0.3])),
        "deaths": draw(st.integers(0, deaths)),
        "seed": seed,
        "chunk": draw(st.sampled_from([0, 1, 2])),
        "holds": draw(st.sampled_from([0, 0, 3])),
        "streams_results": draw(st.booleans()),
        "seconds": lambda call: times.expovariate(1 / scale) * max(1, len(call.inputs or ())),
    }


def fates(simulation):
    resolved = [one for one in simulation.resolved if one.index is not None]
    assert sorted(one.index for one in resolved) == list(range(simulation.admitted))
    return resolved


def assert_books_are_closed(simulation):
    for pool in simulation.scheduler.stages.values():
        assert (pool.queue.items, pool.queue.reserved_items, pool.queue.reserved_bytes) == (0, 0, 0)
    assert not simulation.scheduler.router.joins.running


@seeded
@given(graphs(), machines(), st.integers(0, 25))
def test_each_input_gives_exactly_its_results_in_order_or_fails_for_its_own_fault(pipeline, machine, count):
    simulation = Simulation(pipeline, range(count), **machine).run()
    assert (simulation.end.ending, simulation.admitted) == ("finished", count)
    for fate in fates(simulation):
        try:
            right = expected(simulation.graph, INPUT, fate.index)
        except Doomed:
            assert fate.status == "failed"
        else:
            assert (fate.status, fate.values) == ("done", right)
    assert_books_are_closed(simulation)


@pytest.mark.long
@seeded
@given(graphs(trouble=[0]), machines(), st.integers(1, 3), st.sampled_from([0, 300]))
def test_whatever_lost_nodes_take_is_made_again_and_delivered_once(pipeline, machine, nodes, store):
    simulation = Simulation(pipeline, range(20), nodes=nodes, node_losses=4, store=store, **machine).run()
    for fate in fates(simulation):
        assert (fate.status, Counter(fate.values)) == ("done", Counter(expected(simulation.graph, INPUT, fate.index)))
    assert simulation.admitted == 20
    assert_books_are_closed(simulation)


@pytest.mark.long
@seeded
@given(graphs(trouble=[0]), machines(deaths=0), st.integers(1, 3))
def test_leaving_nodes_that_drain_repeats_no_item(pipeline, machine, nodes):
    simulation = Simulation(pipeline, range(20), nodes=nodes, drains=3, **machine).run()
    for fate in fates(simulation):
        assert (fate.status, fate.values) == ("done", expected(simulation.graph, INPUT, fate.index))
    assert not any(stage["retried"] or stage["deaths"] for stage in simulation.scheduler.summary().values())
    assert_books_are_closed(simulation)


@pytest.mark.long
@seeded
@given(st.data(), machines(), st.integers(2, 4), stage_options())
def test_a_gang_never_waits_for_items_that_cannot_come(data, machine, members, options):
    pipeline = data.draw(graphs(trouble=[0]))
    options |= {"replicas": members, "key": None, "gpus": 0}
    pipeline.stage(Step("gang", "map", 0), "gang", gang=True, retries=10, **options)
    simulation = Simulation(pipeline, range(11), **machine | {"serial": False}).run()
    for fate in fates(simulation):
        assert Counter(fate.values) == Counter(expected(simulation.graph, INPUT, fate.index))


@seeded
@given(machines(), st.integers(0, 2), st.integers(1, 3), st.sampled_from([1, "auto"]))
def test_a_gang_in_a_loop_always_gets_equal_shares(machine, lag, each, batch):
    def learn(value, call):
        return m.Result(stop=True) if value[2] > 8 else same(value, call)

    pipeline = Pipeline("loop").source(Counting(999), "collect", replicas=2 * each, retries=9)
    pipeline.stage(learn, replicas=2, gang=True, batch=batch, retries=9).feedback("w", "learn", "collect", lag)
    simulation = Simulation(pipeline, **machine | {"serial": False}).run()
    assert {len(call.inputs) % 2 for call in simulation.calls_of("learn")} == {0}


@seeded
@given(graphs(lossy=True, trouble=[0]), machines(), st.integers(0, 25))
def test_lossy_queues_never_double_an_item_and_count_what_they_lose(pipeline, machine, count):
    simulation = Simulation(pipeline, range(count), **machine).run()
    lost = 0
    for fate in fates(simulation):
        right = Counter(expected(simulation.graph, INPUT, fate.index))
        assert Counter(fate.values) <= right
        assert fate.status == "done" or (fate.status, fate.values) == ("dropped", [])
        lost += Counter(fate.values) != right
    assert sum(stage["dropped"] for stage in simulation.scheduler.summary().values()) >= lost
    assert_books_are_closed(simulation)


@pytest.mark.long
@seeded
@given(graphs(lossy=True, trouble=[0], roles=["map"]), machines(deaths=0))
def test_queues_stay_within_their_counts_and_batches_hold_one_key(pipeline, machine):
    simulation = Simulation(pipeline, range(40), **machine).run()
    for spec in simulation.graph.stages:
        assert simulation.fullest[spec.name] <= (spec.queue.items or 1024)
        for call in simulation.calls_of(spec.name):
            assert spec.batch == "auto" or len(call.inputs) <= spec.batch
            assert not spec.key or len({spec.key(value) for value in call.inputs}) == 1


@pytest.mark.long
@seeded
@given(st.data(), machines(), st.integers(1, 3))
def test_a_sources_items_are_delivered_once_or_recorded_as_failed(data, machine, replicas):
    pipeline = data.draw(
        graphs(roles=["map", "join"], entries=[("tap", Counting(6), {"replicas": replicas, "retries": 9})])
    )
    simulation = Simulation(pipeline, **machine).run()
    assert simulation.end.ending == "finished"
    right, doomed = Counter(), 0
    for value in [("tap", replica, count) for replica in range(replicas) for count in range(6)]:
        try:
            right += Counter(expected(simulation.graph, "tap", value))
        except Doomed:
            doomed += 1
    failures = sum(one.status == "failed" for one in simulation.resolved)
    assert Counter(simulation.values()) >= right
    assert failures >= doomed
    assert doomed or (failures, Counter(simulation.values())) == (0, right)


@seeded
@given(machines(), st.integers(0, 3), st.integers(1, 4), st.sampled_from([1, 3, None]), st.sampled_from([1, "auto"]))
def test_producers_never_run_further_ahead_than_the_lag(machine, lag, replicas, room, batch):
    consumed = Counter()

    class Collect(Counting):
        def __call__(self, batch, call):
            assert self.given[0, call.replica.number] - consumed[call.replica.number] <= lag
            return super().__call__(batch, call)

    def learn(value, call):
        consumed[value[1]] += 1
        return same(value, call)

    pipeline = Pipeline("loop").source(Collect(8), replicas=replicas, retries=9)
    pipeline.stage(learn, queue=Queue(items=room), batch=batch, retries=9).feedback("w", "learn", "collect", lag)
    simulation = Simulation(pipeline, **machine).run()
    in_step = [("collect", replica, count) for count in range(8) for replica in range(replicas)]
    assert simulation.values() == in_step if lag == 0 else sorted(simulation.values()) == sorted(in_step)
    assert lag or {len(call.inputs) for call in simulation.calls_of("learn")} == {replicas}


@seeded
@given(machines(), st.integers(1, 3), st.sampled_from([0, 0.5]), stage_options(lossy=True), st.booleans())
def test_each_scope_of_a_race_ends_once_and_by_its_deadline(machine, at_once, grace, options, follows):
    def lane(batch, call):
        roll = call.sim.random.random()
        if roll < 0.05:
            raise Raise
        if roll < 0.15:
            return m.Result([m.Envelope(call.scope - 1)], stop=True)
        return m.Result(done=True) if roll < 0.25 else give(call, call.scope - 1)

    def refine(value, call):
        assert set(call.inputs) <= {call.scope - 1}
        return lane(None, call)

    def check(value, call):
        return m.Result([m.Envelope(value)], stop=True) if call.sim.random.random() < 0.1 else m.Result()

    pipeline = Pipeline("race").scoped(time_limit=2, at_once=at_once)
    pipeline.source(lane, "solo", local=True, weight=None, optional=True, grace=grace)
    pipeline.source(lane, "guess", replicas=2, optional=True, retries=0, grace=grace)
    if follows:
        pipeline.source(refine, after="guess", optional=True, **options | {"key": None})
    else:
        pipeline.stage(check, after="guess", optional=True, **options)
    simulation = Simulation(pipeline, range(6), **machine).run()
    assert (simulation.end.ending, simulation.admitted) == ("finished", 6)
    for fate in fates(simulation):
        assert fate.seconds <= 2 + 1e-9
        assert fate.status in ("done", "timeout")
        assert set(fate.values) <= {fate.index}
    assert_books_are_closed(simulation)


@seeded
@given(graphs(lossy=True), machines(), st.floats(0, 1))
def test_an_interrupt_at_any_moment_resolves_every_input_at_once(pipeline, machine, moment):
    simulation = Simulation(pipeline, range(20), interrupt_at=moment, **machine).run()
    assert simulation.now <= moment
    fates(simulation)
    assert_books_are_closed(simulation)


class Tally(Step):
    """Its state is every item that it has been called with, even in a call that then raised."""

    save = restore = None

    def __call__(self, value, call):
        call.sim.states[call.replica].append(value)
        if call.sim.random.random() < self.flakiness:
            raise Raise
        return super().__call__(value, call)


def arriving(graph, producer, value, stage):
    """The items that one value leads to at a stage."""
    found = []
    for spec in graph.consumers(producer):
        found += [value] * (spec.name == stage)
        values = spec.stage.effect(value)
        if join := graph.join_of(spec.name):
            for between in reversed(graph.between(join)):
                values = [between.stage.effect(part)[0] for part in values]
            spec, values = join, join.stage.effect([value, *values])
        found += [item for one in values for item in arriving(graph, spec.name, one, stage)]
    return found


@pytest.mark.long
@seeded
@given(st.data(), machines(), st.sampled_from([None, None, 0.1, 1, 5]), st.sampled_from([0, 2]))
def test_each_saved_state_holds_each_item_of_the_inputs_that_are_done_once_and_no_other(data, machine, moment, losses):
    pipeline, names = data.draw(graphs(trouble=[0], retries=99)), ["tally", "second"][: data.draw(st.integers(1, 2))]
    for name in names:
        tally = Tally(name, "map", 0)
        tally.flakiness = data.draw(st.sampled_from([0, 0.002]))
        options = data.draw(stage_options()) | {"replicas": 1, "save_every": data.draw(st.sampled_from([0, 1, 1000]))}
        pipeline.stage(tally, name, retries=99, **options)
    if data.draw(st.booleans()):
        pipeline.stage(Step("last", "map", 0), "last", retries=99, **data.draw(stage_options()))
    simulation = Simulation(
        pipeline, range(12), interrupt_at=moment, nodes=losses, node_losses=losses, drains=losses, **machine
    ).run()
    done = [fate.index for fate in fates(simulation) if fate.status == "done"]
    assert moment or len(done) == 12
    for name in names:
        right = [item for index in done for item in arriving(simulation.graph, INPUT, index, name)]
        assert Counter(simulation.committed[name]) == Counter(right)
    assert_books_are_closed(simulation)
