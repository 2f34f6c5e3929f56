"""The wiring:

collect ─▶ LEARN
   ▲─ weights ─┘
"""

from hybrid.cluster.machine import Machine
from hybrid.pipelines import Pipeline
from hybrid.rl.checkpoint import STAGE
from hybrid.rl.report import description
from hybrid.rl.stages import WEIGHTS, Collect, Job, Learn

# With fewer, a collector spends more time in Python than in physics.
_LEAST_ENVS_PER_COLLECTOR = 16
# The rollout, its final observations, their normalised copy and a minibatch of it, with room to spare.
_COPIES_OF_A_ROLLOUT = 8


def build(job: Job) -> Pipeline:
    config, settings = job.config, job.settings

    def collectors(machine: Machine) -> int:
        return config.collectors or max(1, min(machine.cpus, settings.envs // _LEAST_ENVS_PER_COLLECTOR))

    def learner_threads(machine: Machine) -> int:
        return max(1, min(8, machine.cpus // 4))

    floats = settings.envs * settings.horizon * (job.shapes.critic_obs_size + len(job.shapes.actions.low))
    return (
        Pipeline("rl", settings=job.task.name)
        .source(Collect(job), replicas=collectors)
        .stage(
            Learn(job),
            name=STAGE,
            cpus=learner_threads,
            gpus=0 if config.device in ("cpu", "mps") else 1,
            memory=4 * floats * settings.replay * _COPIES_OF_A_ROLLOUT,
            save_every=config.checkpoint_every,
        )
        .describe(**description(job.config, job.settings.steps))
        .feedback(WEIGHTS, STAGE, "collect", lag=settings.max_lag)
    )
