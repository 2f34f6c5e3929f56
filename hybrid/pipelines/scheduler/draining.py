"""Leaving a node that has been given notice, so that its loss costs no work.

A replica there finishes its call, closes, saves whatever state it has, and starts again on another node. Results that
still lie on the node when it goes are made again, as after any loss.
"""

from hybrid.pipelines.scheduler.checkpoints import Checkpointer
from hybrid.pipelines.scheduler.faults import FaultHandler
from hybrid.pipelines.scheduler.routing import Router


def drain(router: Router, checkpointer: Checkpointer, faults: FaultHandler) -> None:
    for stage in router.stages.values():
        for replica in stage.replicas.using(router.draining):
            if replica.is_dirty:
                checkpointer.hurry()
            elif replica.id.number in stage.replicas.idle and not replica.streams:
                close = stage.spec.closes and not replica.is_closed
                if close or stage.saved_state.is_behind:
                    checkpointer.save(stage, replica, close)
                else:
                    faults.kill(stage, replica)
