"""Every JAX program that an accelerator stage runs, with the shapes of real work.

python -m tests.gpu.programs NAME... prints what each costs on an H100. It needs `test_h100.py`'s environment.
"""

import dataclasses
import json
import sys
from functools import cache, partial

import jax
import numpy as np
from alphafold.model import utils

from hybrid.fold.alphafold import inputs, program, random_parameters, selfcheck
from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.settings import MONOMER, MULTIMER
from hybrid.fold.draft import esm, folding
from hybrid.fold.draft.selfcheck import random_problem
from hybrid.fold.msa import Alignment, Msa
from hybrid.sat import descent
from hybrid.sat.gradient import GradientSearch
from hybrid.sat.selfcheck import random_formula
from tests.gpu.h100 import cost, on_card

# JAX takes three quarters of the card.
H100 = program.Device(60 << 30, has_fused_kernels=True)


def alphafold_inputs(length, settings):
    msa = Msa(("ACDE",) * (1 + settings.multimer), (Alignment("ACDE", ("h",) * 1000, ("ACDE",) * 1000),))
    return inputs.Uploader().upload(make_features(msa, dataclasses.replace(settings, recycles=0), 0), length)


@cache
def alphafold_parameters(multimer, templates=False):
    shapes = random_parameters.layout(1 if templates else 3, multimer)
    flat = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
    return on_card(utils.flat_params_to_haiku(flat, fuse=True, to_jnp=False))


def alphafold(length, settings=MONOMER, tuned=True, stack=1, device=H100):
    batch = jax.eval_shape(partial(alphafold_inputs(length, settings).batch, 0))
    plain = program.Architecture(settings.multimer, settings.clusters, settings.extra, bfloat16=True)
    plain = plain._replace(templates=settings.templates, dropout=settings.dropout)
    each = on_card((jax.random.PRNGKey(0), batch, jax.eval_shape(partial(program.blank_state, length))))
    way = device.architectures(plain, length, tuned, stack)[0]
    parameters = alphafold_parameters(settings.multimer, settings.templates)
    return cost(program.one_pass, way, parameters, *([part] * stack for part in each))


def alphafold_batch(settings):
    uploaded = alphafold_inputs(500, settings)
    jitted = inputs.multimer_batch if settings.multimer else inputs.monomer_batch
    return cost(jitted, *on_card((uploaded.arrays, *uploaded.samples)))


def alphafold_check():
    plain, *arguments = selfcheck.example(stack=2)
    return cost(selfcheck.changes, plain._replace(layers="fused", bfloat16=True), *on_card(arguments))


def contacts():
    from hybrid.bench.fold import random_esm

    return cost(esm.contact_logits, *on_card((random_esm(30, 640), np.zeros((16, 130), np.int32))))


def annealing():
    problem = random_problem(128, seed=0)
    return cost(
        folding.fold, *on_card(jax.tree.map(lambda part: np.stack([part] * 16), (problem.starts, problem.restraints)))
    )


@cache
def search(tuned, size=32):
    return GradientSearch(random_formula(40_000, {3: 168_000}), np.random.default_rng(0), size=size, tuned=tuned)


def descend(objective="product", tuned=True, size=32, jitted=descent.descend):
    def widened(array):
        return jax.ShapeDtypeStruct((*array.shape[:-1], size), array.dtype)

    batch, rates = jax.tree.map(widened, (search(tuned).batch, search(tuned).rates))
    return cost(jitted, *on_card((search(tuned).matrix, batch, rates)), 10, objective)


def restart():
    batch = search(True).batch
    chosen, centre = np.zeros(32, bool), np.zeros(len(batch.position), np.float32)
    return cost(descent.restart, *on_card((batch, chosen, centre, np.zeros(32, np.float32), np.int32(0))))


def first_batch():
    batch = search(True).batch
    shape = len(batch.position), tuple(map(len, batch.weights)), 32
    return cost(descent.first_batch, on_card(np.int32(0)), *shape, np.float16)


PROGRAMS = {
    "monomer": partial(alphafold, 256),
    "monomer, plain": partial(alphafold, 256, tuned=False),
    "monomer, unfused": partial(alphafold, 256, device=H100._replace(has_fused_kernels=False)),
    "monomer, 3,000 residues": partial(alphafold, 3000),
    "monomer, stacked": partial(alphafold, 100, dataclasses.replace(MONOMER, clusters=1, extra=1), stack=4),
    "monomer, templates": partial(alphafold, 256, dataclasses.replace(MONOMER, clusters=508, templates=True)),
    "multimer": partial(alphafold, 256, MULTIMER),
    "multimer, 3,000 residues": partial(alphafold, 3000, MULTIMER),
    "monomer's batch": partial(alphafold_batch, MONOMER),
    "multimer's batch": partial(alphafold_batch, MULTIMER),
    "self-check": alphafold_check,
    "contacts": contacts,
    "annealing": annealing,
    "product": descend,
    "product, 2,048 candidates": partial(descend, size=2048),
    "product, plain": partial(descend, tuned=False),
    "product, open loop": partial(descend, jitted=jax.jit(descent.descend.__wrapped__, static_argnums=4)),
    "softmin": partial(descend, "softmin"),
    "restart": restart,
    "first batch": first_batch,
    "leaders": lambda: cost(descent.leaders, *on_card((search(True).batch.best, search(True).batch.fewest)), 8),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PROGRAMS:
        print(json.dumps({name: vars(PROGRAMS[name]())}), flush=True)
