"""What each of fold's stages asks of the machine, as options for `Pipeline.stage`."""

from pathlib import Path
from typing import Any

from hybrid.fold.alphafold.plan import Plan
from hybrid.fold.config import FoldConfig
from hybrid.fold.draft.buckets import MAX_STACK
from hybrid.fold.draft.weights import REPOSITORIES
from hybrid.fold.search.plan import SearchPlan
from hybrid.pipelines import Machine, Queue

GIB = 1 << 30
# A batch is cut to the room in the next queue, and one query's hits or features can be many megabytes.
DEEP = Queue(bytes=GIB)


class DraftResources:
    def __init__(self, config: FoldConfig, checkpoint: Path, on_gpu: bool) -> None:
        self.config = config
        # A worker on another node downloads a named ESM-2 size itself. A folder needs an absolute path there.
        needs = [] if config.esm in REPOSITORIES else [checkpoint.absolute()]
        self.esm = str(needs[0].parent) if needs else config.esm
        # A GPU needs a stack (a batch) of proteins to be busy. CPU replicas balance best with one at a time.
        stacks = config.kernels == "tuned" or (on_gpu and config.kernels == "auto")
        on_card: dict[str, Any] = {"gpus": 0.5, "replicas": "auto", "batch": MAX_STACK if stacks else 1, "queue": DEEP}
        # Loading holds the weights twice over. JAX and the longest protein's arrays take the rest.
        self.contacts: dict[str, Any] = on_card | {"memory": 2 * checkpoint.stat().st_size + GIB, "needs": needs}
        self.predict: dict[str, Any] = on_card | {"memory": GIB // 2}


class AlphaFoldResources:
    def __init__(self, config: FoldConfig, plan: Plan, search: SearchPlan) -> None:
        self.config, self.plan = config, plan
        queue = Queue(bytes=max(GIB, 2 * plan.feature_bytes))
        # The alignment is also held as text, and a complex's is briefly held as 32-bit integers.
        self.featurize: dict[str, Any] = {"memory": GIB // 4 + 6 * plan.feature_bytes, "queue": queue}
        self._reserved, self._search_gpus = search.memory + self.featurize["memory"], search.gpus
        self.predict: dict[str, Any] = {
            "cpus": self._threads,
            "replicas": self._replicas,
            "memory": plan.parameter_bytes + 2 * GIB,
            "needs": plan.parameter_files,
            "batch": plan.batch,
            "queue": queue,
        }

    def _replicas(self, machine: Machine) -> int:
        """One for each GPU. On CPUs, replicas scale better than threads, until the work or the memory runs out."""
        fitting = sum(max(node.memory - self._reserved, 0) // self.predict["memory"] for node in machine.nodes)
        places = machine.gpus - self._search_gpus if machine.gpus else machine.cpus
        return int(max(1, min(self.plan.seed_runs, fitting, places)))

    def _threads(self, machine: Machine) -> int:
        return 1 if machine.gpus else max(1, machine.cpus // max(self._replicas(machine), len(machine.nodes)))
