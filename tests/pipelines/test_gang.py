"""Replicas that are called together, on real Ray. They add up their shares through a socket at the rendezvous."""

import os
import time
from multiprocessing.connection import Client, Listener

import pytest

from hybrid import UsageError
from hybrid.pipelines import Pipeline
from hybrid.pipelines.executors.group import Gang
from hybrid.pipelines.scheduler.messages import Died, Lost, ReplicaId
from hybrid.pipelines.worker.runner import WorkerReply

pytestmark = pytest.mark.long


class Sum:
    """Every member keeps the total of all members' items."""

    def __init__(self, trouble=None):
        self.total, self.trouble = 0, trouble

    def setup(self, context):
        self.context = context
        if context.replica == 0:
            with Listener(context.rendezvous) as listener:
                self.peers = [listener.accept() for _ in range(context.replicas - 1)]
            return
        while True:
            try:
                self.peers = [Client(context.rendezvous)]
                return
            except ConnectionRefusedError:
                time.sleep(0.01)

    def __call__(self, batch):
        if self.trouble and 5 in batch and not self.context.restarts:
            self.trouble()
        if self.context.replica == 0:
            added = sum(batch) + sum(peer.recv() for peer in self.peers)
            for peer in self.peers:
                peer.send(added)
        else:
            self.peers[0].send(sum(batch))
            added = self.peers[0].recv()
        self.total += added
        return [(self.context.replica, self.context.restarts, self.total) for _ in batch]

    def save(self):
        assert self.context.replica == 0
        return str(self.total).encode()

    def restore(self, state):
        self.total = int(state)


def test_a_gang_shares_each_batch_and_takes_the_remainder_at_the_end(ray_cluster, tmp_path):
    run = Pipeline("p").stage(Sum(), replicas=3, gang=True, batch=1).run(range(7), out=tmp_path)
    assert run.results == [(rank, 0, total) for total in (3, 15) for rank in range(3)] + [(0, 0, 21)]
    assert (tmp_path / "state/sum.bin").read_text() == "21"
    assert run.summary["stages"]["sum"]["replicas"] == 3


@pytest.mark.parametrize("trouble", [lambda: os._exit(1), lambda: 1 / 0], ids=["dies", "raises"])
def test_a_gang_restarts_together_from_its_state_when_one_member_fails(trouble, ray_cluster):
    run = Pipeline("p").stage(Sum(trouble), replicas=2, gang=True, batch=1).run(range(8))
    assert [(rank, total) for rank, _, total in run.results] == [(r, t) for t in (1, 6, 15, 28) for r in range(2)]
    assert [restarts for _, restarts, _ in run.results[4:]] == [1] * 4


def test_a_gang_cannot_run_inline():
    with pytest.raises(UsageError, match="at the same time"):
        Pipeline("p").stage(Sum(), replicas=2, gang=True).run([1], executor="inline")


def test_only_the_first_trouble_in_a_gang_is_heard():
    gang = Gang(ReplicaId("g", 0, 0), 2)
    heard = [gang.merge(WorkerReply(Lost(member))) for member in gang.members]
    assert [[type(report.event) for report in reports] for reports in heard] == [[Lost, Died], []]
