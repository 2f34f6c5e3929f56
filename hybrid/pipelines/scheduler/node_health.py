"""Telling a bad node from a bad item: a stage keeps failing there, and works elsewhere."""

from collections import Counter, defaultdict

from hybrid.pipelines.scheduler.allocation import Allocation

STRIKES = 5


class NodeHealth:
    def __init__(self) -> None:
        self.lost: set[str] = set()
        self._excluded: set[str] = set()
        self._strikes: Counter[tuple[str, str]] = Counter()
        """By stage and node, since the stage last finished an item there."""
        self._served: defaultdict[str, set[str]] = defaultdict(set)

    def started(self, stage: str, node: str) -> None:
        self._served[stage].add(node)

    def worked(self, stage: str, node: str) -> None:
        self._strikes.pop((stage, node), None)

    def strike(self, stage: str, node: str, count: int, allocation: Allocation) -> bool:
        """Returns whether the node is now to be left out. The last one with GPUs never is."""
        gone = self.lost | self._excluded
        if node in gone or node not in allocation.node_cores:
            return False
        self._strikes[stage, node] += count
        is_needed = allocation.gpu_nodes - gone == {node} or not self._served[stage] - gone - {node, ""}
        if self._strikes[stage, node] < STRIKES or is_needed:
            return False
        self._excluded.add(node)
        return True
