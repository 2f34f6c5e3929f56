"""From a recording and a machine to a prediction."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid.buckets.urls import Unfetched
from hybrid.cluster.machine import Machine, Node
from hybrid.console import duration, listed, number
from hybrid.errors import UsageError
from hybrid.pipelines.graph import INPUT, FeedbackSpec, Graph, Queue, StageSpec, require
from hybrid.pipelines.planning.prediction import Prediction, StageUse
from hybrid.pipelines.planning.recording import Recording, read_recording
from hybrid.pipelines.planning.simulator import Crowding, DriverCosts, Simulator, StageModel
from hybrid.pipelines.scheduler.allocation import Allocation, allocate
from hybrid.runs.config import Positional, unknown_setting

_MOST_CPUS, _MOST_GPUS, _MOST_ITEMS = 20_000, 1_000, 3_000_000
# As measured on an AMD EPYC. They stand in where a run has not recorded its own.
_USUAL_COSTS = DriverCosts(boot=3.0, launch=0.01, call=0.001, input=0.0002)
_FEW_CALLS = 10


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    run: Positional[Unfetched[Path]]
    """The folder of a run whose times are to be replayed."""
    cpus: int | None = None
    """Cores of the machine or cluster; as in the run by default."""
    gpus: int | None = None
    """Its GPUs; as in the run by default."""
    items: int | None = None
    """How many inputs, or for rl steps; as in the run by default."""
    gpu_speedup: float = 1.0
    """How many times faster the accelerator stages will be on those GPUs than they were in the run."""
    replicas: tuple[str, ...] = ()
    """STAGE=N or STAGE=auto, to try another number of replicas."""

    def __post_init__(self) -> None:
        for name, least, most in (("cpus", 1, _MOST_CPUS), ("gpus", 0, _MOST_GPUS), ("items", 1, 10**15)):
            value = getattr(self, name)
            require(value is None or least <= value <= most, f"--{name} {value}: must be from {least} to {most:,}")
        require(1e-6 <= self.gpu_speedup <= 1e6, f"--gpu-speedup {self.gpu_speedup:g}: must be a factor above 0")


def replay(config: PlanConfig) -> Prediction:
    recording = read_recording(config.run)
    start = recording.start
    cpus, gpus = config.cpus or start["cpus"], start["gpus"] if config.gpus is None else config.gpus
    for stage in start["stages"]:
        require(gpus or stage["device"] == "cpu", f'--gpus 0: "{stage["name"]}" was timed on a GPU; record it on CPUs')
        require(cpus >= stage["cores"], f'--cpus {cpus}: "{stage["name"]}" was timed with {stage["cores"]} threads')
    require(gpus or config.gpu_speedup == 1, "--gpu-speedup needs --gpus")
    graph = _graph(recording, _overrides(config.replicas, [stage["name"] for stage in start["stages"]]))
    placed = allocate(graph, Machine(cpus, (Node(gpus, 1 << 60),)))

    first = [recording.services.get(spec.name) for spec in graph.consumers(INPUT) or graph.stages[:1]]
    recorded = max([service.items for service in first if service], default=1)
    amount = recording.goal_reached or recorded
    scale = (config.items or amount) / amount
    most = max(service.items for service in recording.services.values())
    require(
        most * scale <= _MOST_ITEMS,
        f"--items {round(amount * scale):,}: at most {int(amount * _MOST_ITEMS / most):,} can be replayed; "
        "time grows in proportion beyond that",
    )
    models = _models(recording, graph, placed, scale, config.gpu_speedup)
    costs = _driver_costs(recording, recorded)
    simulator = Simulator(graph, placed, models, costs, _crowding(recording, cpus))
    simulator.run(round(recorded * scale))

    work = {name: model.work * placed.stages[name].members for name, model in models.items()}
    gpu_seconds = sum(seconds * placed.stages[name].gpus for name, seconds in work.items())
    core_seconds = sum(seconds * placed.stages[name].cores for name, seconds in work.items())
    return Prediction(
        cpus=cpus,
        gpus=gpus,
        items=round(amount * scale),
        unit=recording.unit,
        seconds=simulator.now,
        stages=dict(_uses(simulator, placed)),
        driver_busy=simulator.driver_seconds / simulator.now,
        driver_cores=core_seconds / max(simulator.driver_seconds, simulator.writer_seconds, 1e-9),
        cpus_per_gpu=core_seconds / gpu_seconds if gpu_seconds else None,
        assumptions=tuple(_assumptions(recording, placed, costs, round(amount), config.gpu_speedup)),
    )


def _overrides(given: tuple[str, ...], names: list[str]) -> dict[str, Any]:
    counts: dict[str, Any] = {}
    for text in (setting.strip() for several in given for setting in several.split(",")):
        name, _, count = text.partition("=")
        if name not in names:
            raise UsageError(f"--replicas {text}: {unknown_setting(name, names).replace('setting', 'stage', 1)}")
        is_count = count.isdecimal() and len(count) < 9 and 1 <= int(count) <= _MOST_CPUS
        require(is_count or count == "auto", f"--replicas {text}: give STAGE=auto, or a count from 1 to {_MOST_CPUS:,}")
        counts[name] = int(count) if is_count else count
    return counts


class _StandIn:
    """A stage that is never called."""

    def __call__(self, item: Any) -> int:
        return 0


def _graph(recording: Recording, overrides: dict[str, Any]) -> Graph:
    stages = []
    for stage in recording.start["stages"]:
        name, queue = stage["name"], stage["queue"]
        stand_in = _StandIn()
        if stage["stateful"]:
            vars(stand_in).update(save=None, restore=None)
        if stage.get("closes"):
            vars(stand_in).update(close=stand_in)
        service = recording.services.get(name)
        stages.append(
            StageSpec(
                stage=stand_in,
                after=tuple(stage["after"]),
                # Times hold only for the threads that they were measured with.
                cpus=stage["cores"],
                save_every=stage.get("save_every", 0),
                replicas=overrides.get(name) or _replicas(stage, service.items if service else 0),
                key=stand_in if service and next(service.keys()) is not None else None,
                queue=Queue(**queue, score=stand_in if queue["keep"] == "best" else None),
                **{
                    key: stage[key]
                    for key in ("name", "source", "local", "gpus", "batch", "wait", "join", "weight", "gang")
                },
            )
        )
    feedback = tuple(
        FeedbackSpec(link["name"], tuple(link["publishers"]), tuple(link["readers"]), link["lag"])
        for link in recording.start["feedback"]
    )
    graph = Graph(name="plan", stages=tuple(stages), feedback=feedback, window=recording.start["window"])
    graph.check()
    return graph


def _replicas(stage: dict[str, Any], items: int) -> Any:
    """A function of the machine cannot be recorded. It is taken to fill the machine, up to its ceiling."""
    if stage["replicas"] != "machine":
        return stage["replicas"]
    # A ceiling as high as the items is taken to be their number, which another run would raise.
    is_capped = stage["ceiling"] and (stage["source"] or stage["gang"] or stage["ceiling"] < items)
    return functools.partial(_filling, stage, stage["ceiling"] if is_capped else math.inf)


def _filling(stage: dict[str, Any], ceiling: float, machine: Machine) -> int:
    fitting = machine.gpus / stage["gpus"] if machine.gpus and stage["gpus"] else machine.cpus / max(stage["cores"], 1)
    return max(1, int(min(fitting, ceiling)))


def _models(
    recording: Recording, graph: Graph, placed: Allocation, scale: float, speedup: float
) -> dict[str, StageModel]:
    models = {}
    for stage in recording.start["stages"]:
        name = stage["name"]
        if not (service := recording.services.get(name)):
            continue
        fan_out = 1.0 if graph.carries_parts(name) else service.fan_out
        following = [recording.services.get(spec.name) for spec in graph.consumers(name)]
        if graph.join_of(name) and recording.is_whole and not graph.consumers(name)[0].join:
            # Equal parts are computed once, so fewer go on than were given.
            fan_out = following[0].items / service.items if following[0] else 0.0
        # A gang's members share each batch.
        faster = (speedup if placed.stages[name].gpus else 1.0) * placed.stages[name].members / stage["members"]
        startup = recording.startup.get(name, 0.0) - _crowding(recording, recording.start["cpus"]).delay(
            recording.crowd
        )
        models[name] = StageModel(service, max(startup, 0), fan_out, faster, max(1, round(service.items * scale)))
        models[name].save_seconds = recording.save_seconds.get(name, 0.0)
        models[name].chunks = round(recording.calls[name] / service.calls)
    return models


def _crowding(recording: Recording, cpus: int) -> Crowding:
    """The stage that starts soonest shows what it takes to start a process."""
    start = recording.start
    on_ray = [recording.startup.get(stage["name"]) for stage in start["stages"] if not stage["local"]]
    seconds = min(filter(None, on_ray), default=0.0) / max(1, recording.crowd / start["real_cpus"])
    return Crowding(seconds, max(1, cpus * start["real_cpus"] / start["cpus"]))


def _driver_costs(recording: Recording, inputs: int) -> DriverCosts:
    if recording.start["executor"] == "inline":
        return _USUAL_COSTS
    if not (spent := recording.driver):
        return _USUAL_COSTS._replace(boot=recording.boot)
    calls = recording.calls.total()
    launch = spent["launch_seconds"] / recording.launches
    commit = spent.get("writer_seconds", 0) / inputs
    return DriverCosts(recording.boot, launch, spent["call_seconds"] / calls, spent["input_seconds"] / inputs, commit)


def _uses(simulator: Simulator, placed: Allocation) -> Iterator[tuple[str, StageUse]]:
    for name, stage in simulator.scheduler.summary().items():
        where = placed.stages[name]
        alive = sum(seconds for key, seconds in stage.items() if key.endswith("_seconds"))
        busy = stage["busy_seconds"]
        yield (
            name,
            StageUse(
                device=where.device,
                replicas=simulator.most_replicas[name] * where.members,
                busy=busy / alive if alive else 0.0,
                cores=busy * where.cores / simulator.now,
                gpus=busy * where.gpus / simulator.now,
            ),
        )


def _assumptions(
    recording: Recording, placed: Allocation, costs: DriverCosts, amount: int, speedup: float
) -> Iterator[str]:
    start, services = recording.start, recording.services
    yield f"The work is like the {amount:,} {recording.unit} that were recorded, evenly mixed."
    yield "Each core is as fast as in that run. Memory, disks and the network set no limit, and nothing fails."
    moved = [
        stage["name"] for stage in start["stages"] if stage["device"] == "cpu" and placed.stages[stage["name"]].gpus
    ]
    if speedup != 1:
        yield f"Accelerator stages are {speedup:g} times as fast as recorded, apart from their warm-up."
    elif moved:
        yield f"{listed(moved)} was timed on CPU cores, and is taken to be no faster on a GPU: give --gpu-speedup."
    measured = "as recorded" if start["executor"] == "ray" and recording.driver else "which this run did not record"
    yield (
        f"The driver takes {number(costs.call * 1e3)} ms for a call and {number(costs.input * 1e3)} ms for an input, "
        f"and Ray starts in {duration(costs.boot)}, {measured}."
    )
    if any(stage["source"] and stage["replicas"] in ("machine", "auto") for stage in start["stages"]):
        yield "A source's work divides among its replicas without loss."
    if any(link["lag"] == 0 for link in start["feedback"]):
        yield "The stages take turns in lock-step, so no number of cores keeps a GPU busy all the time."
    if any(placed.stages[stage["name"]].members != stage["members"] for stage in start["stages"]):
        yield "A gang's speed follows its size, with no more time for communication."
    if not recording.is_whole and any(stage["join"] for stage in start["stages"]):
        yield "The run was not finished, so parts that inputs share are counted each time."
    if few := [name for name, service in services.items() if service.calls < _FEW_CALLS or service.only_cold > 0.2]:
        yield f"There are few calls of {listed(few)} to tell work from warm-up by: a longer run would predict better."
    if unseen := [stage["name"] for stage in start["stages"] if stage["name"] not in services]:
        yield f"No item reached {listed(unseen)}, for which no time is counted."
