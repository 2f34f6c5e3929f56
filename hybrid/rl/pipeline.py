"""The wiring:

collect ─▶ LEARN
   ▲─ weights ─┘
"""

from functools import partial

from hybrid.pipelines import Pipeline
from hybrid.rl.checkpoint import STAGE
from hybrid.rl.job import Job, learner_threads
from hybrid.rl.report import description
from hybrid.rl.stages import WEIGHTS, Collect, Learn


def build(job: Job) -> Pipeline:
    return (
        Pipeline("rl", settings=job.task.name)
        .source(Collect(job), replicas=job.collectors, needs=job.task.needs)
        .stage(
            Learn(job),
            name=STAGE,
            replicas=job.config.learners,
            gang=job.config.learners > 1,
            cpus=partial(learner_threads, job.config),
            gpus=job.learner_gpus,
            memory=job.learner_memory,
            save_every=job.checkpoint_seconds,
        )
        .describe(**description(job.config, job.settings.steps))
        .feedback(WEIGHTS, STAGE, "collect", lag=job.settings.max_lag)
    )
