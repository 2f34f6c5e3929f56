"""The Evoformer's layers for a CPU: the same sums on the same parameters, with fewer transposes.

XLA multiplies matrices near a core's peak, but transposes them an element at a time, which takes a fifth of a pass
through AlphaFold's own layers. Here each product is asked for in the layout that the next one reads.
"""

from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from alphafold.model import common_modules, mapping, modules, utils
from jax import Array

_EPSILON = 1e-5


def substitute(method: Callable[..., Array], args: Any, kwargs: Any, context: hk.MethodContext) -> Array:
    """For `hk.intercept_methods`."""
    layer = _LAYERS.get(type(context.module)) if context.method_name == "__call__" else None
    if layer is None:
        return method(*args, **kwargs)
    return layer(context.module, *args, **{name: value for name, value in kwargs.items() if name != "is_training"})


def _parameters(scope: str, **shapes: tuple[int, ...]) -> list[Array]:
    with hk.name_scope(scope):
        return [hk.get_parameter(name, shape, init=jnp.zeros) for name, shape in shapes.items()]


def _normalised(act: Array, name: str) -> Array:
    return jnp.asarray(common_modules.LayerNorm([-1], True, True, name=name)(act))


def _fixed(array: Array) -> Array:
    """XLA would otherwise fold a transpose into the product beside it, which makes both slower."""
    return jnp.asarray(jax.lax.optimization_barrier(array))  # type: ignore[no-untyped-call]


def _attention(module: Any, act: Array, mask: Array, normed_pair: Array | None) -> Array:
    """Gated attention along each row of `act`, [row, position, channel], with a bias from the pair if there is one."""
    heads, width = module.config.num_head, act.shape[-1]
    size = module.config.get("key_dim", width) // heads
    pair_bias = jnp.zeros(())
    if normed_pair is not None:
        weights = hk.get_parameter("feat_2d_weights", (normed_pair.shape[-1], heads), init=jnp.zeros)
        pair_bias = _fixed(normed_pair @ weights).transpose(2, 0, 1)
    shapes = dict.fromkeys(("query_w", "key_w", "value_w", "gating_w"), (width, heads, size))
    *projections, gate_bias, out, out_bias = _parameters(
        "attention", **shapes, gating_b=(heads, size), output_w=(heads, size, width), output_b=(width,)
    )

    def attend(act: Array, mask: Array) -> Array:
        query, key, value, gate = (
            _fixed(act @ weights.reshape(width, -1)).reshape(*mask.shape, heads, size) for weights in projections
        )
        logits = _fixed(query.swapaxes(1, 2) * size**-0.5) @ _fixed(key.transpose(0, 2, 3, 1))
        logits += utils.mask_to_bias(mask, act.dtype)[:, None, None] + pair_bias
        limit = utils.logit_clip(act.dtype)
        mean = _fixed(jax.nn.softmax(logits.clip(-limit, limit)) @ _fixed(value.swapaxes(1, 2))).swapaxes(1, 2)
        gated = _fixed(mean * jax.nn.sigmoid(gate + gate_bias))
        return gated.reshape(*mask.shape, -1) @ out.reshape(-1, width) + out_bias

    return jnp.asarray(mapping.sharded_apply(attend, module.global_config.subbatch_size)(act, mask))


def _row_attention(module: Any, msa: Array, mask: Array, pair_act: Array) -> Array:
    """Jumper et al. 2021, algorithm 7."""
    return _attention(module, _normalised(msa, "query_norm"), mask, _normalised(pair_act, "feat_2d_norm"))


def _column_attention(module: Any, msa: Array, mask: Array) -> Array:
    """Algorithm 8."""
    return _attention(module, _normalised(msa.swapaxes(0, 1), "query_norm"), mask.T, None).swapaxes(0, 1)


def _triangle_attention(module: Any, pair: Array, mask: Array) -> Array:
    """Algorithms 13 and 14."""
    axis = int(module.config.orientation == "per_column")
    act = _normalised(pair.swapaxes(0, axis), "query_norm")
    return _attention(module, act, mask.swapaxes(0, axis), act).swapaxes(0, axis)


def _triangle_multiplication(module: Any, pair: Array, mask: Array) -> Array:
    """Algorithms 11 and 12. The edges keep the layout [channel, residue, residue] throughout."""
    length, width, channels = len(pair), pair.shape[-1], module.config.num_intermediate_channel
    act = _normalised(pair, "left_norm_input").reshape(-1, width)
    projection, gate = (
        _parameters(name, weights=(width, 2 * channels), bias=(2 * channels,)) for name in ("projection", "gate")
    )

    columns = _fixed(_fixed(act).T)

    def edges(half: slice) -> Array:
        value, opening = (
            _fixed(weights[:, half].T) @ columns + bias[half, None] for weights, bias in (projection, gate)
        )
        return (mask.reshape(-1) * value * jax.nn.sigmoid(opening)).reshape(channels, length, length)

    equation = {"ikc,jkc->ijc": "cik,cjk->cij", "kjc,kic->ijc": "ckj,cki->cij"}[module.config.equation]
    sums = jnp.einsum(equation, edges(slice(channels)), edges(slice(channels, None))).reshape(channels, -1)
    scale, offset = _parameters("center_norm", scale=(channels,), offset=(channels,))
    centred = sums - sums.mean(0)
    normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(0) + _EPSILON) * scale[:, None] + offset[:, None]
    weights, bias = _parameters("output_projection", weights=(channels, width), bias=(width,))
    opening = common_modules.Linear(width, name="gating_linear")(act)
    return ((jnp.einsum("cn,cz->nz", normed, weights) + bias) * jax.nn.sigmoid(opening)).reshape(pair.shape)


def _outer_product_mean(module: Any, msa: Array, mask: Array) -> Array:
    """Algorithm 10."""
    (rows, length), channels, width = mask.shape, module.config.num_outer_channel, module.num_output_channel
    act = _normalised(msa, "layer_norm_input")
    left, right = (
        mask[..., None] * common_modules.Linear(channels, name=f"{side}_projection")(act) for side in ("left", "right")
    )
    weights = hk.get_parameter("output_w", (channels, channels, width), init=jnp.zeros)
    bias = hk.get_parameter("output_b", (width,), init=jnp.zeros)

    def mix(left: Array) -> Array:
        outer = _fixed(left.swapaxes(1, 2)).reshape(-1, rows) @ right.reshape(rows, -1)
        by_pair = _fixed(_fixed(outer.reshape(len(left), channels, length, channels)).swapaxes(1, 2))
        return by_pair.reshape(len(left), length, -1) @ weights.reshape(-1, width)

    sums = mapping.sharded_apply(mix, module.config.chunk_size)(left.swapaxes(0, 1))
    return jnp.asarray((sums + bias) / (1e-3 + mask.T @ mask)[..., None])


_LAYERS: dict[type, Callable[..., Array]] = {
    modules.MSARowAttentionWithPairBias: _row_attention,
    modules.MSAColumnAttention: _column_attention,
    modules.TriangleAttention: _triangle_attention,
    modules.TriangleMultiplication: _triangle_multiplication,
    modules.OuterProductMean: _outer_product_mean,
}
