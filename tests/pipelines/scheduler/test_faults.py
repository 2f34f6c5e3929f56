"""Hangs, repeated failures, lost nodes and short memory, in simulated time."""

import itertools

import pytest

from hybrid.pipelines import INPUT, Pipeline, Queue
from hybrid.pipelines.scheduler import messages as m
from hybrid.pipelines.scheduler.faults import HOPELESS
from tests.pipelines.scheduler.simulation import Counting, Raise, Simulation, costs, give, same


def failed(simulation):
    return [one.index for one in simulation.resolved if one.status == "failed"]


@pytest.mark.parametrize("batch", [1, 4, "auto"])
def test_an_item_that_hangs_fails_alone_and_slow_ones_within_the_limit_do_not(batch):
    def seconds(call):
        return sum(1e9 if value == 13 else 9 if value % 5 == 0 else 0.01 for value in call.inputs)

    pipeline = Pipeline("p").stage(same, batch=batch, timeout=10, retries=1)
    simulation = Simulation(pipeline, range(30), seconds=seconds).run()
    assert failed(simulation) == [13]
    assert sorted(simulation.values()) == [value for value in range(30) if value != 13]
    assert "time limit of 10 s" in next(one.fault.message for one in simulation.resolved if one.fault)
    assert simulation.now < 200


def test_a_hung_stage_with_state_does_not_hold_up_an_interrupt_for_ever():
    class Learner:
        save = restore = None
        __call__ = staticmethod(same)

    pipeline = Pipeline("p").source(Counting(9), "a").stage(Learner(), "b", timeout=10)
    assert Simulation(pipeline, seconds=costs(a=1, b=1e9), interrupt_at=2).run().now == 11


def test_retries_back_off_while_other_items_go_on():
    def picky(value, call):
        if value == 0:
            raise Raise
        return same(value, call)

    simulation = Simulation(Pipeline("p").stage(picky, batch=1, retries=3), range(50)).run()
    tries = [time for time, call in simulation.calls if call.inputs == [0]]
    assert [later - earlier for earlier, later in itertools.pairwise(tries)] == pytest.approx([0.2, 0.8, 3.2], abs=0.05)
    assert max(time for time, call in simulation.calls if call.inputs != [0]) < 0.6


def test_an_item_is_tried_again_on_another_node():
    def work(value, call):
        if call.sim.node_of(call.replica) == "node0":
            raise Raise
        return same(value, call)

    # The broken node fails fast, so it is always the first to be idle.
    pipeline = Pipeline("p").stage(work, replicas=2, batch=1, retries=1)
    simulation = Simulation(pipeline, range(40), nodes=2, seconds=lambda call: 0.001 + call.replica.number).run()
    assert sorted(simulation.values()) == list(range(40))


def raising(value, call):
    raise Raise


def test_a_stage_that_fails_every_item_in_one_way_ends_the_run():
    simulation = Simulation(Pipeline("p").stage(raising), itertools.count()).run()
    assert (simulation.end.ending, simulation.end.stage, len(failed(simulation))) == ("failed", "raising", HOPELESS)
    assert "raised" in simulation.end.fault.message


@pytest.mark.parametrize(
    "stage",
    [
        lambda value, call: raising(value, call) if value else same(value, call),
        lambda value, call: m.Result(fault=m.Fault("refused")),
    ],
    ids=["after a success", "on purpose"],
)
def test_bad_inputs_alone_do_not_end_the_run(stage):
    simulation = Simulation(Pipeline("p").stage(stage), range(3 * HOPELESS)).run()
    assert (simulation.end.ending, len(simulation.resolved)) == ("finished", 3 * HOPELESS)


def test_only_the_inputs_whose_items_were_on_a_lost_node_are_done_again():
    pipeline = Pipeline("p").stage(lambda value, call: give(call, (value,)), "a", replicas=2, batch=1)
    pipeline.stage(lambda value, call: give(call, value[0]), "b", batch=4)
    simulation = Simulation(pipeline, range(20), cpus=3, nodes=2, node_losses=1, seconds=costs(a=0.01, b=1))
    gone = {}
    simulation.lose_node = lambda: None
    simulation.at(0.5, lambda: (gone.update(simulation.homes.pop("node1")), simulation.lost.update(gone)))
    simulation.run()
    assert sorted(simulation.values()) == list(range(20))
    again = [call.inputs[0] for time, call in simulation.calls if call.replica.stage == "a" and time > 0.5]
    assert sorted(again) == sorted(value for (value,) in gone.values()) != []


@pytest.mark.parametrize(("lag", "failures"), [(None, True), (0, False), (1, False)])
def test_a_sources_lost_item_is_a_failure_unless_a_loop_makes_another(lag, failures):
    pipeline = Pipeline("p").source(Counting(30), "a", replicas=2, retries=9)
    pipeline.stage(lambda value, call: give(call, str(value)), "b", retries=9).feedback("w", "b", "a", lag)
    simulation = Simulation(pipeline, nodes=2, node_losses=5, seconds=costs(a=0.01, b=0.2)).run()
    lost = [one for one in simulation.resolved if one.status == "failed"]
    assert (simulation.end.ending, bool(lost)) == ("finished", failures)
    assert len(set(simulation.values())) == len(simulation.values()) < 60
    assert not failures or len(lost) + len(simulation.values()) == 60


def test_a_scope_that_loses_an_item_starts_again_within_its_first_deadline():
    pipeline = Pipeline("p").scoped(time_limit=50).stage(lambda value, call: give(call, (value,), (value,)), "a")
    pipeline.stage(lambda value, call: give(call, value[0]), "b", batch=1, retries=9)
    simulation = Simulation(pipeline, range(5), nodes=1, node_losses=3, seconds=costs(a=0.01, b=0.5)).run()
    assert [one.values for one in simulation.resolved] == [[value, value] for value in range(5)]
    assert len(simulation.calls_of("a")) > 5


def large_items(**options):
    pipeline = Pipeline("p").source(Counting(60), "a").stage(same, "b", queue=Queue(bytes=1 << 40), batch=1)
    return Simulation(pipeline, seconds=costs(a=0.001, b=0.02), size=10 << 20, **options)


def test_queues_together_stay_within_half_the_object_store():
    assert large_items().run().fullest["b"] > 50
    assert large_items(store=200 << 20).run().fullest["b"] <= 11


def test_large_items_pass_one_at_a_time_while_memory_is_short():
    simulation = large_items()
    simulation.scheduler.handle(0, m.ShortOfMemory())
    assert (simulation.run().fullest["b"], len(simulation.values())) == (1, 60)


def test_a_source_gets_its_items_again_after_it_has_raised():
    flaky = {3}

    def relay(batch, call):
        if flaky & set(batch):
            flaky.clear()
            raise Raise
        return give(call, *batch) if batch else m.Result(done=True)

    assert Simulation(Pipeline("p").source(relay, after=INPUT), range(6)).run().values() == list(range(6))


def test_a_call_that_waits_for_a_lost_node_is_not_hung():
    pipeline = Pipeline("p").stage(same, timeout=5, retries=0)
    simulation = Simulation(pipeline, [0], nodes=1, seconds=lambda call: 30)
    simulation.at(2, lambda: simulation.resize(cpus=1))
    assert simulation.run().values() == [0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda scheduler: scheduler.stages["same"].queue.reserve(1, 0), "keeps room for calls in flight"),
        (lambda scheduler: scheduler.stages["same"].replicas.starting.clear(), "starting, idle or busy"),
        (
            lambda scheduler: scheduler.stages["same"].queue.remove(scheduler.stages["same"].queue),
            "input 0 counts 1 live items, and has 0",
        ),
    ],
)
def test_validate_finds_a_planted_fault_and_prints_the_last_events(corrupt, message):
    simulation = Simulation(Pipeline("p").stage(same), [1])
    simulation.admit()
    simulation.scheduler.decide(0)
    simulation.scheduler.validate()
    corrupt(simulation.scheduler)
    with pytest.raises(AssertionError, match=f"(?s){message}.*Admitted 0.*Launch"):
        simulation.scheduler.validate()


def test_a_state_is_saved_after_close_even_if_no_input_has_come_since_the_checkpoint():
    """Otherwise a buffer that `close` has emptied would come back with the state, and be written twice."""

    class Buffer:
        __call__ = save = restore = close = staticmethod(same)

    pipeline = Pipeline("p").stage(same, "slow", batch=1).stage(Buffer(), "buffer")
    simulation = Simulation(pipeline, range(2), seconds=costs(slow=10, buffer=0.1), interrupt_at=15).run()
    _, checkpoint, last = simulation.calls_of("buffer")
    assert (checkpoint.save, checkpoint.close, last.save, last.close) == (True, False, True, True)
