"""When a gang waits for an item for each member, in simulated time."""

from hybrid.pipelines import INPUT, Pipeline
from hybrid.pipelines.scheduler import messages as m
from tests.pipelines.scheduler.simulation import Raise, Simulation, give, same


def test_it_does_not_wait_for_a_source_that_its_own_lag_holds_back():
    def relay(batch, call):
        return give(call, *batch) if batch else m.Result(done=True)

    pipeline = Pipeline("p").source(relay, after=INPUT).stage(same, gang=True, replicas=4)
    simulation = Simulation(pipeline.feedback("w", "same", "relay", lag=1), range(9)).run()
    assert sorted(simulation.values()) == list(range(9))


def test_one_scopes_last_items_do_not_wait_for_another_scope():
    given = []

    def tap(batch, call):
        given.append(call.scope)
        return m.Result(done=True) if call.scope == 1 and given.count(1) > 3 else give(call, call.scope)

    pipeline = Pipeline("p").scoped(5, at_once=2).source(tap).stage(same, gang=True, replicas=2)
    first = Simulation(pipeline, range(2)).run().resolved[0]
    assert (first.status, first.values) == ("done", [1, 1, 1])


def test_it_waits_for_an_item_that_rests_before_a_retry():
    flaky = {7}

    def work(value, call):
        if value in flaky:
            flaky.remove(value)
            raise Raise
        return same(value, call)

    simulation = Simulation(Pipeline("p").stage(work, batch=1).stage(same, gang=True, replicas=4, batch=1), range(8))
    assert [len(call.inputs) for call in simulation.run().calls_of("same")] == [4, 4]
