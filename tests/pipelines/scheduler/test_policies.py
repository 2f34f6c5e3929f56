"""The scheduler's choices, in simulated time."""

from collections import Counter

import pytest

from hybrid.pipelines import Pipeline, Queue
from hybrid.pipelines.scheduler import messages as m
from hybrid.pipelines.scheduler.batching import PATIENCE
from tests.pipelines.scheduler.simulation import Counting, Crash, Raise, Simulation, costs, give, same, split


def forever(batch, call):
    return m.Result()


def test_stages_overlap_so_that_the_slowest_sets_the_pace():
    pipeline = Pipeline("p").stage(same, "a").stage(same, "b")
    overlapped = Simulation(pipeline, range(100), seconds=costs(a=0.5, b=1)).run()
    serial = Simulation(pipeline, range(100), seconds=costs(a=0.5, b=1), serial=True).run()
    assert (overlapped.now, serial.now) == pytest.approx((100.5, 150))


def test_time_is_told_apart_as_busy_starved_and_blocked():
    pipeline = Pipeline("p").stage(same, "a").stage(same, "b", queue=Queue(items=2)).stage(same, "c")
    stages = Simulation(pipeline, range(100), cpus=3, seconds=costs(a=0.25, b=1, c=0.25)).run().scheduler.summary()
    assert [stage["busy_seconds"] for stage in stages.values()] == pytest.approx([25, 100, 25])
    assert stages["a"]["blocked_seconds"] == pytest.approx(73, abs=3)
    assert stages["c"]["starved_seconds"] == pytest.approx(75, abs=1)
    assert stages["b"]["starved_seconds"] + stages["b"]["blocked_seconds"] + stages["c"]["blocked_seconds"] < 1


@pytest.mark.parametrize(("seconds", "size"), [(0.1, 1), (0.01, 5), (0.001, 50), (1e-6, 1024)])
def test_batches_grow_until_a_call_lasts_50_ms(seconds, size):
    simulation = Simulation(Pipeline("p").stage(same), range(size * 12), seconds=costs(same=seconds)).run()
    sizes = sorted(len(call.inputs) for call in simulation.calls_of("same"))
    # A few calls try whether a larger batch would be quicker.
    assert (sizes[-4], sizes[-1] <= 4 * size) == (size, True)


@pytest.mark.parametrize(("queue", "most"), [(Queue(), 3), (Queue(bytes=55 << 20), 5), (Queue(bytes=1), 1)])
def test_a_fast_producer_of_large_items_is_held_back_by_bytes(queue, most):
    pipeline = Pipeline("p").source(Counting(50), "a").stage(same, "b", queue=queue)
    simulation = Simulation(pipeline, seconds=costs(a=0.001, b=1), size=10 << 20).run()
    assert (len(simulation.values()), simulation.fullest["b"]) == (50, most)


@pytest.mark.parametrize(
    ("queue", "kept"),
    [(Queue(items=2, keep="newest"), [8, 9]), (Queue(items=2, keep="best", score=lambda x: -abs(x - 4.1)), [4, 5])],
)
def test_a_full_lossy_queue_keeps_the_newest_or_the_best(queue, kept):
    pipeline = Pipeline("p").stage(lambda value, call: give(call, *range(10)), "a").stage(same, "b", queue=queue)
    simulation = Simulation(pipeline, [0]).run()
    assert (simulation.values(), simulation.scheduler.summary()["b"]["dropped"]) == (kept, 8)


def test_a_part_batch_waits_only_while_more_may_come():
    pipeline = Pipeline("p").stage(same, "a").stage(same, "b", batch=4, wait=100)
    simulation = Simulation(pipeline, range(10), seconds=costs(a=1, b=0.1)).run()
    assert [len(call.inputs) for call in simulation.calls_of("b")] == [4, 4, 2]
    assert simulation.now < 11


def compiling(warm_up):
    seen = set()

    def seconds(call):
        if call.replica.stage == "feed":
            return 0.06
        cold = (call.replica, call.inputs[0] % 4) not in seen
        seen.add((call.replica, call.inputs[0] % 4))
        return 0.1 + warm_up * cold

    return seconds, seen


@pytest.mark.parametrize("keys", [range(12), [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]])
def test_each_key_is_compiled_on_one_replica_when_compiling_is_dear(keys):
    seconds, compiled = compiling(30)
    pipeline = Pipeline("p").stage(same, "predict", replicas=2, batch=1, key=lambda x: x % 4)
    Simulation(pipeline, keys, seconds=seconds).run()
    assert len(compiled) == 4


def test_an_idle_replica_takes_a_key_whose_backlog_outweighs_the_warm_up():
    seconds, _ = compiling(1)
    pipeline = Pipeline("p").stage(same, "predict", replicas=2, batch=1, key=lambda x: x % 4)
    simulation = Simulation(pipeline, [1] + [0] * 400, seconds=seconds).run()
    assert simulation.now < 23


def test_a_rare_key_is_not_starved_by_a_warm_one():
    pipeline = Pipeline("p").stage(same, batch=1, key=lambda x: x)
    assert Simulation(pipeline, [0, 1] + [0] * 200).run().values().index(1) <= PATIENCE + 1


def test_equal_parts_are_computed_once_for_all_their_joins():
    pipeline = Pipeline("p", window=2).stage(lambda pair, call: split(call, pair, pair), "chains")
    pipeline.stage(lambda chain, call: give(call, chain.upper()), "search", cache="memory")
    pipeline.stage(same, "pair", join="chains")
    simulation = Simulation(pipeline, ["ab", "ac", "aa", "cb"]).run()
    assert sorted(chain for call in simulation.calls_of("search") for chain in call.inputs) == ["a", "b", "c"]
    assert sorted(simulation.values()) == [["aa", "A", "A"], ["ab", "A", "B"], ["ac", "A", "C"], ["cb", "C", "B"]]


def test_contended_cores_are_shared_by_weights_that_a_stage_may_update():
    def modest(batch, call):
        call.event.weight = 1 / 3 if call.sim.now >= 100 else None
        return m.Result()

    pipeline = Pipeline("p").source(forever, "keen").source(modest)
    simulation = Simulation(pipeline, cpus=1, seconds=costs(keen=0.3, modest=0.1), time_limit=200).run()
    halves = Counter(time >= 100 for time, call in simulation.calls if call.replica.stage == "modest")
    assert (halves[False] * 0.1, halves[True] * 0.1) == pytest.approx((50, 25), abs=1.5)


def test_a_stage_that_needs_every_core_is_not_starved_by_small_ones():
    pipeline = Pipeline("p").source(forever, "small", replicas=2).source(forever, "wide", cpus=2)
    stages = Simulation(pipeline, seconds=costs(small=0.13, wide=0.1), time_limit=100).run().scheduler.summary()
    assert 2 * stages["wide"]["busy_seconds"] == pytest.approx(stages["small"]["busy_seconds"], rel=0.05)


@pytest.mark.parametrize("cpus", [1, 2])
def test_others_still_run_beside_a_call_that_never_ends(cpus):
    pipeline = (
        Pipeline("p").source(forever, "kissat", local=True, weight=None).source(forever, "a").source(forever, "b")
    )
    simulation = Simulation(pipeline, cpus=cpus, seconds=costs(kissat=1e9, a=1, b=1), time_limit=100).run()
    assert (len(simulation.calls_of("a")), len(simulation.calls_of("b"))) == pytest.approx((50, 50), abs=2)


def test_auto_replicas_give_the_cores_to_the_stage_that_needs_them():
    pipeline = Pipeline("p").stage(same, "a", replicas="auto").stage(same, "b", replicas="auto", queue=Queue(items=32))
    simulation = Simulation(pipeline, range(1000), cpus=10, seconds=costs(a=0.1, b=0.9)).run()
    assert simulation.now < 1.05 * 1000 / 10


def test_auto_starts_no_more_replicas_than_there_are_items():
    assert len(Simulation(Pipeline("p").stage(same, replicas="auto"), range(3), cpus=64).run().launches) == 3
    assert Simulation(Pipeline("p").stage(same), []).run().launches == []


def test_stages_that_are_not_local_are_put_off_and_never_start_if_a_local_one_wins():
    def build():
        pipeline = Pipeline("p", boot_after=1).scoped().source(forever, "slow")
        return pipeline.source(lambda batch, call: m.Result(stop=True), "quick", local=True)

    assert [one.stage for _, one in Simulation(build(), [0], seconds=lambda call: 0.5).run().launches] == ["quick"]
    assert Simulation(build(), [0], seconds=lambda call: 2).run().launches[1][0] == 1


def test_closing_a_scope_kills_only_the_replicas_stuck_in_it():
    pipeline = Pipeline("p").scoped(time_limit=10).source(forever, "stuck", cpus=0).source(forever, "sliced", cpus=0)
    simulation = Simulation(pipeline, range(2), seconds=costs(stuck=1e9, sliced=0.3)).run()
    assert [(time, replica.stage) for time, replica in simulation.kills if time < 20] == [(11, "stuck")]
    assert [one.status for one in simulation.resolved] == ["timeout"] * 2
    assert {call.scope for call in simulation.calls_of("stuck")} == {1, 2}


@pytest.mark.parametrize("trouble", [Raise, Crash])
def test_a_bad_item_fails_alone_even_with_no_retries(trouble):
    def picky(value, call):
        if value == 500:
            raise trouble
        return same(value, call)

    simulation = Simulation(Pipeline("p").stage(picky, retries=0), range(1000), seconds=costs(picky=1e-4)).run()
    assert [one.index for one in simulation.resolved if one.status != "done"] == [500]
    assert trouble is Crash or len(simulation.calls) < 40


def test_feedback_with_a_score_keeps_the_best_and_is_sent_once():
    scores = iter([1, 3, 2, 3, 0])

    def search(batch, call):
        if (score := next(scores, None)) is None:
            return m.Result(done=True)
        call.event.published = [m.Published("best", m.Envelope(score), score)]
        return m.Result()

    simulation = Simulation(Pipeline("p").source(search).feedback("best", "search", "search")).run()
    sent = [call.feedback.get("best") for call in simulation.calls_of("search")]
    assert sent == [None, (1, 1), (2, 3), None, (3, 3), None]


class Learner:
    save = restore = None

    def __init__(self, crash_at=None):
        self.crash_at = crash_at

    def __call__(self, value, call):
        if value[2] == self.crash_at and not call.replica.restarts:
            raise Crash
        return same(value, call)


def learning(learner, save_every):
    return Pipeline("p").source(Counting(20)).stage(learner, "learn", batch=1, save_every=save_every)


def test_a_stage_with_state_finishes_its_call_and_saves_when_interrupted():
    simulation = Simulation(learning(Learner(), 100), seconds=lambda call: 1, interrupt_at=5.5).run()
    assert [call.inputs for call in simulation.calls_of("learn") if call.save] == [[("counting", 0, 0)], None]
    assert len(simulation.values()) == len(simulation.calls_of("learn")) - 1


@pytest.mark.parametrize("save_every", [4, 100])
def test_a_stage_with_state_is_never_restarted_blank(save_every):
    simulation = Simulation(learning(Learner(crash_at=10), save_every), seconds=lambda call: 1).run()
    assert simulation.calls_of("learn")[0].save
    assert simulation.end.ending == "finished"
    assert "last saved state" in simulation.notices[0].text
