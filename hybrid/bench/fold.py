"""AlphaFold2 and the draft, on random parameters and random proteins. Speed does not depend on the values."""

import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hybrid.accelerators.environment import prepare_jax
from hybrid.accelerators.selfcheck import memory_of, relative_error
from hybrid.bench.measures import Busy, Kernel, Setup, Timing, busy, compiled, seconds_per_call
from hybrid.errors import HybridError
from hybrid.fold import predict
from hybrid.fold.alphafold import random_parameters
from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.inputs import Uploader
from hybrid.fold.alphafold.network import Network
from hybrid.fold.alphafold.program import Architecture, blank_state, one_pass
from hybrid.fold.alphafold.settings import MONOMER, Settings
from hybrid.fold.draft import esm, selfcheck
from hybrid.fold.draft.buckets import stack_size
from hybrid.fold.draft.folding import fold
from hybrid.fold.msa import Alignment, Msa

_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
# After 48 blocks, plain bfloat16 is itself 0.03 away from float32.
_TOLERANCES = {True: 0.1, False: 0.005}


def _sizes(setup: Setup) -> tuple[int, int, int | None, Settings]:
    """The number of residues, of homologs and of Evoformer blocks (None for all), and the settings."""
    return (256, 2000, None, MONOMER) if setup.on_gpu else (64, 100, 4, replace(MONOMER, clusters=32, extra=64))


def _family(length: int, homologs: int, seed: int) -> Msa:
    rng = random.Random(seed)
    query = "".join(rng.choices(_RESIDUES, k=length))
    rows = ("".join(rng.choice(_RESIDUES + "-") if rng.random() < 0.4 else a for a in query) for _ in range(homologs))
    return Msa((query,), (Alignment(query, ("homolog",) * homologs, tuple(rows)),))


def _weights(setup: Setup) -> Path:
    if not (path := setup.folder / "params_model_3_ptm.npz").exists():
        random_parameters.write(
            unfinished := setup.folder / "partial.npz", random_parameters.layout(3, False, _sizes(setup)[2]), seed=0
        )
        unfinished.replace(path)
    return setup.folder


def _timed(count: int, jitted: Any, *arguments: Any) -> tuple[Any, Timing]:
    program, seconds = compiled(jitted, *arguments)
    each = seconds_per_call(lambda: jax.block_until_ready(program(*arguments)))  # type: ignore[no-untyped-call]
    return program(*arguments), Timing(count / each, seconds, memory_of(program))


def _alphafold(setup: Setup) -> Kernel:
    prepare_jax(setup.device)
    length, homologs, _, settings = _sizes(setup)
    network = Network(_weights(setup))
    parameters, plain = network.parameters(3, multimer=False), network.plain_architecture(settings, 3)
    batch = Uploader().upload(make_features(_family(length, homologs, 0), settings, 0), length).batch(0)
    keys = [jax.random.PRNGKey(0)]

    def measured(architecture: Architecture) -> tuple[list[Any], Timing]:
        program, seconds = compiled(one_pass, architecture, parameters, keys, [batch], [blank_state(length)])

        def run() -> list[Any]:
            ((_, state),) = jax.block_until_ready(program(parameters, keys, [batch], [blank_state(length)]))  # type: ignore[no-untyped-call]
            return [state["prev_pair"], state["prev_msa_first_row"]]

        return run(), Timing(1 / seconds_per_call(run), seconds, memory_of(program))

    ways = [network.device.architectures(plain, length, tuned)[0] for tuned in (False, True)]
    (theirs, slow), (ours, fast) = map(measured, ways)
    case = f"{length} residues, {settings.clusters}:{settings.extra} rows, {plain.blocks} blocks"
    note = f"tuned: {ways[1].layers} layers in {'bfloat16' if plain.bfloat16 else 'float32'}"
    return Kernel(case, "passes", slow, fast, relative_error(ours, theirs), _TOLERANCES[plain.bfloat16], note)


def _stack(setup: Setup) -> tuple[int, int, str]:
    """The number of residues, the number of proteins in a batch, and a note for the report."""
    prepare_jax(setup.device)
    return (128, stack_size(128), "") if setup.on_gpu else (64, 4, "a CPU runs the plain path")


def random_esm(depth: int, width: int, heads: int = 20) -> esm.Parameters:
    rng = np.random.default_rng(0)

    def noise(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    def dense(inputs: int, outputs: int) -> esm.Affine:
        return esm.Affine(noise(depth, inputs, outputs) / inputs**0.5, 0.1 * noise(depth, outputs))

    norm, attention = esm.Affine(1 + 0.1 * noise(depth, width), 0.1 * noise(depth, width)), dense(width, width)
    feed = dense(width, 4 * width), dense(4 * width, width)
    layers = esm.Layers(norm, attention, dense(width, width), attention, attention, norm, *feed, noise(depth, heads))
    frequencies: Any = (1e-4 ** np.linspace(0, 1, width // heads // 2, endpoint=False)).astype(np.float32)
    parameters: esm.Parameters = jax.device_put(esm.Parameters(noise(33, width), frequencies, layers, 0 * noise(1)))
    return parameters


def _contacts(setup: Setup) -> Kernel:
    length, count, note = _stack(setup)
    size, parameters = ("150M", random_esm(30, 640)) if setup.on_gpu else ("8M", random_esm(6, 320))
    tokens = esm.tokenize([_family(length, 0, seed).chains[0] for seed in range(count)], length)
    (theirs, plain), (ours, tuned) = (_timed(n, esm.contact_logits, parameters, tokens[:n]) for n in (1, count))
    case, error = f"ESM-2 {size}, {count} proteins of {length}", relative_error(ours[:1], theirs)
    return Kernel(case, "proteins", plain, tuned, error, selfcheck.TOLERANCE, note)


def _folding(setup: Setup) -> Kernel:
    length, count, note = _stack(setup)
    problems = [
        (problem.starts, problem.restraints) for problem in map(partial(selfcheck.random_problem, length), range(count))
    ]
    stacks = (jax.device_put(jax.tree.map(lambda *parts: np.stack(parts), *problems[:n])) for n in (1, count))
    (_, plain), (models, tuned) = (_timed(n, fold, *stack) for n, stack in zip((1, count), stacks, strict=True))
    error = selfcheck.folding_disagreement() if np.isfinite(models).all() else np.inf
    return Kernel(f"{count} proteins of {length}", "proteins", plain, tuned, error, selfcheck.TOLERANCE, note)


def _pipeline(setup: Setup) -> Busy:
    length, homologs, _, settings = _sizes(setup)
    (queries := setup.folder / "queries").mkdir()
    count, options = 16 if setup.on_gpu else 8, setup.run_options("fold")
    for seed in range(count):
        (queries / f"{seed}.a3m").write_text(_family(length, homologs, seed).a3m())
    rows = f"{settings.clusters}:{settings.extra}"
    result = predict(queries, weights=_weights(setup), models=3, max_msa=rows, plots=False, **options)
    if error := next((row.error for row in result.table if row.error), None):
        raise HybridError(error)
    return busy(f"AlphaFold2, {count} proteins of {length}", options["out"], "predict")


SECTIONS = {"alphafold2": _alphafold, "contacts": _contacts, "folding": _folding, "pipeline": _pipeline}
