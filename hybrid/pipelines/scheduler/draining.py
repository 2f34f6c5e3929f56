"""Leaving a node that has been given notice, so that its loss costs no work.

A replica there finishes its call, saves whatever state it has, and starts again on another node. Results that still lie
on the node when it goes are made again, as after any loss.
"""

import math

from hybrid.pipelines.scheduler.checkpoints import Checkpointer
from hybrid.pipelines.scheduler.faults import FaultHandler
from hybrid.pipelines.scheduler.routing import Router


def drain(router: Router, checkpointer: Checkpointer, faults: FaultHandler) -> None:
    for stage in router.stages.values():
        # What such a stage buffers, no checkpoint takes from it.
        if stage.spec.closes and (stage.spec.stateful or not stage.wiring.is_checkpointed):
            continue
        for replica in [
            replica for node in router.draining for replica in stage.replicas.on_node.get(node, {}).values()
        ]:
            if replica.is_dirty:
                checkpointer.hurry()
            elif stage.saved_state.is_behind:
                stage.saved_state.request(-math.inf)
            elif replica.id.number in stage.replicas.idle and not replica.streams:
                faults.kill(stage, replica)
