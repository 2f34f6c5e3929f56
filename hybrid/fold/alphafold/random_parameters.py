"""Random AlphaFold2 parameters in DeepMind's file layout, for tests and benchmarks. They predict nothing.

Speed and numerical agreement do not depend on the values.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import numpy as np
from alphafold.model import config as configs
from alphafold.model import modules, modules_multimer

from hybrid.fold.alphafold.features import make_features
from hybrid.fold.alphafold.inputs import Uploader
from hybrid.fold.alphafold.parameters import model_name
from hybrid.fold.alphafold.program import blank_state
from hybrid.fold.alphafold.settings import MONOMER, MULTIMER
from hybrid.fold.msa import Alignment, Msa

_STACKS = ("evoformer_iteration", "extra_msa_stack", "template_embedding_iteration", "__layer_stack")


def layout(model: int, multimer: bool, blocks: int | None = None) -> dict[str, tuple[int, ...]]:
    """Each array's name and shape, by AlphaFold's own config for the model. `blocks` shortens the two main stacks."""
    config = configs.model_config(model_name(model, multimer)).model
    config.calc_extended_ptm = False
    config.global_config.subbatch_size = 4096
    config.heads.structure_module.num_layer = 1  # Its layers share their parameters.
    trunk = config.embeddings_and_evoformer
    trunk.evoformer_num_block = blocks or trunk.evoformer_num_block
    trunk.extra_msa_stack_num_block = blocks or trunk.extra_msa_stack_num_block
    if multimer:
        trunk.num_msa = 16
    else:
        for block in (trunk.evoformer, trunk.template.template_pair_stack):
            block.triangle_multiplication_incoming.fuse_projection_weights = False
            block.triangle_multiplication_outgoing.fuse_projection_weights = False
    msa = Msa(("ACDE",) * (1 + multimer), (Alignment("ACDE"),))
    features = make_features(msa, replace(MULTIMER if multimer else MONOMER, recycles=0), seed=0)
    batch: dict[str, Any] = Uploader().upload(features, len(features.order)).batch(0)
    if not multimer:
        templates = {"mask": (), "pseudo_beta": (4, 3), "pseudo_beta_mask": (4,), "all_atom_masks": (4, 37)}
        for name, shape in (templates | {"all_atom_positions": (4, 37, 3)}).items():
            batch[f"template_{name}"] = np.zeros((1, *shape), np.float32)
        batch["template_aatype"] = np.zeros((1, 4), np.int32)
    module = modules_multimer.AlphaFold if multimer else modules.AlphaFold_noE
    network = hk.transform(lambda inputs: module(config)(inputs, is_training=False))
    shapes = jax.eval_shape(network.init, jax.random.PRNGKey(0), batch | {"prev": blank_state(4 + 4 * multimer)})
    return {f"{scope}//{name}": array.shape for scope, arrays in shapes.items() for name, array in arrays.items()}


def write(path: Path, shapes: dict[str, tuple[int, ...]], seed: int) -> None:
    """Weights that keep the variance of their input. AlphaFold's initialisers leave every residue at the origin."""
    rng, arrays = np.random.default_rng(seed), dict[str, Any]()
    for name, shape in shapes.items():
        noise = rng.standard_normal(shape, np.float32)
        own = shape[1:] if any(stack in name for stack in _STACKS) else shape
        if name.endswith(("weights", "_w")) and len(own) > 1:
            arrays[name] = noise / np.float32(np.sqrt(np.prod(own[:-1]) if name.endswith("output_w") else own[0]))
        else:
            arrays[name] = np.float32(0.1) * noise + np.float32(name.endswith("scale"))
    np.savez(path, **arrays)
