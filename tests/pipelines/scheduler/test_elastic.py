"""How `replicas="auto"` follows costs and nodes, in simulated time."""

import itertools

import pytest

from hybrid.pipelines import Pipeline
from hybrid.pipelines.scheduler import messages as m
from tests.pipelines.scheduler.simulation import Simulation, costs, same


def line(*names, **options):
    pipeline = Pipeline("p")
    for name in names:
        pipeline.stage(same, name, replicas="auto", **options)
    return pipeline


def alive(simulation, stage, at):
    def count(events):
        return sum(time <= at and replica.stage == stage for time, replica in events)

    return count(simulation.launches) - count(simulation.kills)


def test_an_upstream_pool_does_not_starve_the_stage_that_feeds_the_accelerator():
    pipeline = line("light", "heavy").stage(same, "gpu", gpus=1)
    seconds = costs(light=0.5, heavy=7, gpu=0.5)
    simulation = Simulation(pipeline, range(800), cpus=18, gpus=1, startup=1, seconds=seconds).run()
    assert simulation.scheduler.summary()["gpu"]["starved_seconds"] < 20


@pytest.mark.long
def test_cores_follow_costs_that_shift_and_idle_replicas_are_ended():
    def seconds(call):
        each = {"a": (1, 0.1), "b": (0.2, 0.2), "c": (0.1, 1)}[call.replica.stage]
        return sum(each[value >= 3000] for value in call.inputs)

    simulation = Simulation(line("a", "b", "c"), range(6000), cpus=26, startup=1, seconds=seconds).run()
    assert simulation.now < 1.05 * 6000 * 1.3 / 26
    assert [alive(simulation, stage, 120) for stage in "abc"] == pytest.approx([21, 5, 3], abs=3)
    assert [alive(simulation, stage, 240) for stage in "abc"] == pytest.approx([3, 5, 21], abs=3)


def test_long_calls_leave_the_cores_that_keep_the_accelerators_fed():
    pipeline = line("search", "featurize", batch=1).stage(same, "gpu", gpus=1, replicas="auto", batch=1)
    seconds = costs(search=250, featurize=4, gpu=8)
    simulation = Simulation(pipeline, range(1500), cpus=128, gpus=4, startup=5, seconds=seconds).run()
    # The cores have 1,500 × 262 s of work, and the GPUs cannot begin the last search's items before it ends.
    assert simulation.now < 1500 * 262 / 128 + 250 + 50


def test_cores_and_gpus_that_join_are_taken_up():
    pipeline = line("cpu").stage(same, "gpu", gpus=1, replicas="auto")
    simulation = Simulation(pipeline, range(2000), cpus=3, gpus=1, nodes=1, seconds=costs(cpu=1, gpu=0.25))
    simulation.at(50, lambda: simulation.resize(cpus=20, gpus=4))
    assert simulation.run().now == pytest.approx(50 + 1900 / 16, rel=0.05)


def test_a_function_of_the_machine_is_asked_again_but_not_for_a_source():
    def per_core(machine):
        return machine.cpus

    pipeline = Pipeline("p").source(lambda batch, call: m.Result(), "a", replicas=per_core, cpus=0)
    simulation = Simulation(pipeline.stage(same, "b", replicas=per_core), cpus=2, nodes=1, time_limit=9)
    simulation.at(2, lambda: simulation.resize(cpus=5))
    simulation.at(6, lambda: simulation.resize(cpus=1))
    simulation.run()
    assert [[alive(simulation, stage, at) for at in (1, 5, 8)] for stage in "ab"] == [[2, 2, 2], [2, 5, 1]]


def test_the_replica_that_waits_for_a_lost_gpu_is_the_one_to_go():
    pipeline = Pipeline("p").stage(same, "cpu").stage(same, "gpu", gpus=1, replicas="auto")
    simulation = Simulation(pipeline, range(20), gpus=2, nodes=1, seconds=costs(cpu=1, gpu=0.01))

    def lose_gpu():
        simulation.startup = 1e9
        simulation.kill(m.ReplicaId("gpu", 0, 0))

    simulation.at(5.5, lose_gpu)
    simulation.at(7.5, lambda: simulation.resize(cpus=2, gpus=1))
    assert simulation.run().now < 21


def wanted(pipeline, items, **options):
    simulation = Simulation(pipeline, items, nodes=1, **options).run()
    return max(one.cpus for one in simulation.wants), max(one.gpus for one in simulation.wants)


def test_the_autoscaler_is_asked_for_the_cores_that_would_feed_the_gpu_and_no_more():
    pipeline = line("cpu").stage(same, "gpu", gpus=1)
    cpus, gpus = wanted(pipeline, itertools.count(), cpus=4, gpus=1, seconds=costs(cpu=40, gpu=1), time_limit=500)
    assert 41 <= cpus <= 55
    assert gpus == 1


def test_the_autoscaler_is_asked_for_gpus_when_they_are_the_bottleneck():
    pipeline = line("cpu").stage(same, "gpu", gpus=1, replicas="auto")
    assert wanted(pipeline, range(200), cpus=4, gpus=1, seconds=costs(cpu=0.1, gpu=30))[1] > 20


def test_the_autoscaler_is_not_asked_for_nodes_that_would_come_too_late():
    assert wanted(line("cpu"), range(200), cpus=4, seconds=costs(cpu=0.2)) == (4, 0)


def test_a_stage_that_has_nothing_to_do_with_it_does_not_hold_an_elastic_stage_back():
    pipeline = line("work").source(lambda batch, call: m.Result(done=True), "once")
    simulation = Simulation(pipeline, range(500), cpus=2, nodes=1, seconds=costs(work=1, once=1))
    simulation.at(5, lambda: simulation.resize(cpus=32))
    assert simulation.run().now < 22


def test_a_resize_leaves_local_stages_alone_and_every_stage_one_replica():
    pipeline = line("here", local=True).stage(same, "there", replicas=lambda machine: machine.cpus // 4)
    simulation = Simulation(pipeline, range(3), cpus=400, nodes=1, seconds=costs(here=5, there=1))
    simulation.at(1, lambda: simulation.resize(cpus=3))
    assert (simulation.run().values(), alive(simulation, "here", 2), alive(simulation, "there", 2)) == ([0, 1, 2], 3, 1)


def test_what_a_late_replica_publishes_as_it_starts_does_not_replace_what_was_learnt():
    def learn(value, call):
        call.event.published = [m.Published("w", m.Envelope("learnt"))]
        return same(value, call)

    pipeline = Pipeline("p").stage(learn, replicas=2).feedback("w", "learn", "learn")
    simulation = Simulation(pipeline, range(50), startup=0.1)
    simulation.at(0.2, lambda: simulation.kill(m.ReplicaId("learn", 1, 0)))
    handle = simulation.scheduler.handle

    def with_first_value(now, event):
        if isinstance(event, m.Ready):
            event.published = [m.Published("w", m.Envelope("initial"))]
        handle(now, event)

    simulation.scheduler.handle = with_first_value
    sent = [call.feedback["w"] for call in simulation.run().calls_of("learn") if call.feedback]
    assert {version for version, value in sent if value == "initial"} == {1}


@pytest.mark.parametrize(("search", "replicas", "held"), [(3600, "auto", 0), (60, "auto", 2), (3600, 2, 2)])
def test_gpus_are_given_back_during_a_long_search_and_taken_again_for_its_results(search, replicas, held):
    pipeline = Pipeline("p").stage(same, "search", replicas=2, batch=1).stage(same, "gpu", gpus=1, replicas=replicas)
    simulation = Simulation(pipeline, range(4), cpus=4, gpus=2, startup=5, seconds=costs(search=search, gpu=1)).run()
    assert [alive(simulation, "gpu", at) for at in (10, search / 2, search + 20, 1.5 * search)] == [2, held, 2, held]
    assert sorted(simulation.values()) == [0, 1, 2, 3]
    assert simulation.now < 2 * search + 15
