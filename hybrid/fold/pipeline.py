"""The wiring of `fold`.

scatter ─▶ search ─▶ align ─┬─▶ featurize ═▶ CONTACTS ─▶ restrain ═▶ PREDICT ─▶ finish        draft
                            └─▶ templates ─▶ seeds ─▶ featurize ═▶ PREDICT ─▶ finish ─▶ relax  alphafold2

═▶ is a queue by length bucket.
"""

from hybrid.fold.alphafold import finish
from hybrid.fold.alphafold import stages as alphafold
from hybrid.fold.draft import stages as draft
from hybrid.fold.resources import DEEP, GIB, AlphaFoldResources, DraftResources
from hybrid.fold.search.plan import SearchPlan
from hybrid.fold.templates.stages import MatchTemplates
from hybrid.pipelines import Pipeline


def build(search: SearchPlan, model: DraftResources | AlphaFoldResources | None) -> Pipeline:
    """With no `model`, the run ends at the alignments."""
    # Each input's id already covers every setting that its result depends on.
    pipeline = search.add_stages(Pipeline("fold", settings={}), is_last=model is None)
    if isinstance(model, DraftResources):
        (
            pipeline.stage(draft.Featurize(), replicas="auto", queue=DEEP)
            .stage(draft.Contacts(model.esm, model.config.kernels), key=draft.Features.bucket, **model.contacts)
            .stage(draft.Restrain(), replicas="auto")
            .stage(draft.Predict(model.config.kernels), key=draft.Restrained.bucket, **model.predict)
            .stage(draft.Finish(), replicas="auto")
        )
    elif model:
        config, plan = model.config, model.plan
        predict = alphafold.Predict(
            plan.weights, config.settings(False), config.kernels, plan.stack, config.unified_memory
        )
        if plan.templates:
            pipeline.stage(MatchTemplates(plan.templates), "templates", replicas="auto", memory=GIB // 2, queue=DEEP)
        (
            pipeline.stage(alphafold.SplitBySeed(), "seeds", cpus=0, queue=DEEP)
            .stage(alphafold.Featurize(), replicas="auto", **model.featurize)
            .stage(predict, gpus=1, key=alphafold.Featurized.shape, **model.predict)
            .stage(finish.Finish(config), replicas="auto", join="seeds")
        )
        if config.relax:
            pipeline.stage(finish.Keep(), cpus=0)
            pipeline.stage(finish.Relax(), after="finish", replicas="auto", batch=1, optional=True, retries=0)
    return pipeline
