from collections import Counter

from hybrid.pipelines import Pipeline
from hybrid.pipelines.scheduler import messages as m
from tests.pipelines.scheduler.simulation import Raise, Simulation, costs, give, same


class Watched(Simulation):
    most_on_a_node = 0

    def check(self):
        super().check()
        cores = Counter()
        for replica, calls in self.running.items():
            cores[self.node_of(replica)] += self.plan.stages[replica.stage].cores * bool(calls)
        self.most_on_a_node = max(self.most_on_a_node, *cores.values(), 0)


def test_no_node_runs_more_than_its_cores_and_a_wide_stage_is_not_starved_there():
    pipeline = Pipeline("p").stage(same, "narrow", replicas=9, batch=1).stage(same, "wide", cpus=2, batch=1)
    simulation = Watched(pipeline, range(60), cpus=6, nodes=3, node_cores=2, seconds=costs(narrow=1, wide=0.1)).run()
    assert (simulation.most_on_a_node, len(simulation.values())) == (2, 60)
    assert min(time for time, call in simulation.calls if call.replica.stage == "wide") < 3


def test_an_item_goes_to_a_replica_on_the_node_that_holds_it():
    def make(value, call):
        result = give(call, call.sim.node_of(call.replica))
        result.outputs[0].nodes = (result.outputs[0].payload,)
        return result

    pipeline = Pipeline("p").stage(make, replicas=3, batch=1).stage(same, replicas=3, batch=1)
    simulation = Simulation(pipeline, range(30), cpus=6, nodes=3, seconds=costs(make=1, same=0.5)).run()
    assert [call.inputs == [simulation.node_of(call.replica)] for call in simulation.calls_of("same")] == [True] * 30


def test_a_node_that_keeps_failing_is_left_out_but_bad_items_cost_no_node():
    def run(is_bad):
        def work(value, call):
            if is_bad(value, call.sim.node_of(call.replica)):
                raise Raise
            return same(value, call)

        pipeline = Pipeline("p").stage(work, replicas=3, batch=1)
        return Simulation(pipeline, range(200), cpus=6, nodes=3, node_cores=2).run()

    simulation = run(lambda value, node: node == "node1")
    assert (simulation.excluded, sorted(simulation.values())) == (["node1"], list(range(200)))
    simulation = run(lambda value, node: value % 3 == 0)
    assert (simulation.excluded, len(simulation.values())) == ([], 133)


def test_a_run_keeps_to_the_free_cores_and_grows_when_more_are():
    simulation = Simulation(
        Pipeline("p").stage(same, replicas="auto", batch=1), range(40), cpus=4, seconds=costs(same=1)
    )
    simulation.scheduler.handle(0, m.Crowded(1))
    simulation.at(10, lambda: simulation.scheduler.handle(10, m.Crowded(4)))
    starts = Counter(int(time) for time, _ in simulation.run().calls)
    assert (sum(starts[second] for second in range(10)) <= 11, simulation.most_cores) == (True, 4)


def test_admission_follows_the_machine_so_that_a_join_fills_a_large_one():
    def scatter(value, call):
        return m.Result([call.sim.envelope((value, part), "scatter") for part in range(2)], m.Envelope(value, 1))

    class Unchecked(Simulation):
        def check(self):
            self.most_cores = max(self.most_cores, len(self.scheduler.stages["part"].replicas.busy))

    pipeline = Pipeline("p").stage(scatter, cpus=0).stage(same, "part", replicas="auto", batch=1)
    pipeline.stage(lambda joined, call: m.Result(), "join", join="scatter", cpus=0)
    simulation = Unchecked(pipeline, range(1200), cpus=1000, seconds=costs(scatter=0, part=100, join=0)).run()
    assert simulation.most_cores == 1000
