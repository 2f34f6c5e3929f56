import json

import pytest

from hybrid.runs.metrics.history import Description, History


class Script:
    """The events of a made-up run, for machines and lengths that a test cannot have."""

    def __init__(self, stages, *, cpus=8, gpus=0, executor="ray", lag=None, scoped=False, limit=None, **description):
        defaults = {"source": False, "local": False, "device": "cpu", "wants_gpu": False, "cores": 1, "replicas": 1}
        specs = [defaults | {"name": name} | spec for name, spec in stages.items()]
        self.events, self.history = [], History()
        self.counts = {spec["name"]: self._blank(spec["device"]) for spec in specs}
        machine = {"executor": executor, "cpus": cpus, "gpus": gpus}
        self.log(0, "start", time=0, **machine, stages=specs, scoped=scoped, feedback=[{"lag": lag}])
        limits = {"limit": None if scoped else limit, "scope_limit": limit if scoped else None}
        self.log(0, "description", **Description(**description).record(), **limits, section="", host="", pid=0)

    @staticmethod
    def _blank(device):
        times = (f"{state}_seconds" for state in ("busy", "starved", "blocked", "waiting", "startup"))
        counts = ("replicas", "items", "failed", "dropped", "retried", "calls", "deaths", "queued")
        return {"device": device, **dict.fromkeys([*counts, *times], 0)}

    def log(self, t, event, **fields):
        self.events.append({"t": t, "event": event, **fields})
        self.history.add(self.events[-1])
        return self

    def up(self, stage, at=1, replicas=1, **seconds):
        """Start a stage's replicas. `seconds` says how they will have spent their time in all, as in `busy=10`."""
        for replica in range(replicas):
            self.log(0, "launch", stage=stage, replica=replica).log(at, "ready", stage=stage, replica=replica)
        self.counts[stage] |= {"replicas": replicas, **{f"{state}_seconds": one for state, one in seconds.items()}}
        return self

    def count(self, at, **outcomes):
        stages = {name: dict(counts) for name, counts in self.counts.items()}
        return self.log(at, "progress", stages=stages, outcomes=outcomes, calling=[])

    def save(self, folder):
        (folder / "run.json").write_text(json.dumps({"format_version": 1, "pipeline": "made-up", "identity": {}}))
        (folder / "events.jsonl").write_text(
            "".join(json.dumps(one, separators=(",", ":")) + "\n" for one in self.events)
        )


@pytest.fixture
def script():
    return Script
