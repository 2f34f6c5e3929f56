"""The wiring:

collect ─▶ LEARN
   ▲─ weights ─┘
"""

from functools import partial

from hybrid.pipelines import Pipeline
from hybrid.rl.checkpoint import STAGE
from hybrid.rl.experiment import Experiment
from hybrid.rl.report import description
from hybrid.rl.resources import learner_gpus, learner_threads
from hybrid.rl.stages import WEIGHTS, Collect, Learn


def build(experiment: Experiment) -> Pipeline:
    collectors = experiment.collectors
    return (
        # No settings here, since `origin.resuming` decides whether a checkpoint may be resumed.
        Pipeline("rl", settings={})
        .source(
            Collect(experiment),
            replicas=collectors.count,
            cpus=collectors.threads,
            gpus=collectors.gpus,
            needs=experiment.task.needs,
        )
        .stage(
            Learn(experiment),
            name=STAGE,
            replicas=experiment.config.learners,
            gang=experiment.config.learners > 1,
            cpus=partial(learner_threads, experiment.config, bool(experiment.shapes.images)),
            gpus=learner_gpus(experiment.config, collectors),
            memory=experiment.learner_memory,
            save_every=experiment.checkpoint_seconds,
        )
        .describe(**description(experiment.config, experiment.settings.steps))
        .feedback(WEIGHTS, STAGE, "collect", lag=experiment.settings.max_lag)
    )
