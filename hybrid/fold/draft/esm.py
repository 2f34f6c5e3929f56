"""ESM-2 and its contact head in JAX (Lin et al. 2023; Rao et al. 2021), on the weights published for `transformers`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from safetensors import safe_open

START, PAD, END = 0, 1, 2
TOKENS = {letter: token for token, letter in enumerate("LAGVSERTIDPKQNFYMHWCX", start=4)}

# Training zeroed the embeddings of 12% of the tokens, and inference makes up for that.
TOKEN_DROPOUT_SCALE = 1 - 0.15 * 0.8
LAYER_NORM_EPSILON = 1e-5


class Affine(NamedTuple):
    """A dense layer (weight: [in, out]) or a layer norm (weight: [width])."""

    weight: Array
    bias: Array


class Layers(NamedTuple):
    """Every transformer layer, stacked on a leading axis so that one layer is compiled and then scanned."""

    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    attention_out: Affine
    feed_norm: Affine
    feed_in: Affine
    feed_out: Affine
    contact_weight: Array  # [layer, head]


class Parameters(NamedTuple):
    embedding: Array
    frequencies: Array
    layers: Layers
    contact_bias: Array


def load_parameters(checkpoint: Path) -> Parameters:
    """Read a `model.safetensors` of any ESM-2 size onto the default device."""
    with safe_open(checkpoint, framework="np") as file:
        depth = sum(name.endswith("attention.self.query.bias") for name in file.keys())  # noqa: SIM118

        def read(name: str) -> NDArray[np.float32]:
            return np.asarray(file.get_tensor(f"esm.{name}"), np.float32)

        def stacked(name: str) -> Affine:
            layers = [f"encoder.layer.{layer}.{name}" for layer in range(depth)]
            return Affine(
                jnp.asarray(np.stack([read(f"{layer}.weight").T for layer in layers])),
                jnp.asarray(np.stack([read(f"{layer}.bias") for layer in layers])),
            )

        layers = Layers(
            attention_norm=stacked("attention.LayerNorm"),
            query=stacked("attention.self.query"),
            key=stacked("attention.self.key"),
            value=stacked("attention.self.value"),
            attention_out=stacked("attention.output.dense"),
            feed_norm=stacked("LayerNorm"),
            feed_in=stacked("intermediate.dense"),
            feed_out=stacked("output.dense"),
            contact_weight=jnp.asarray(read("contact_head.regression.weight").reshape(depth, -1)),
        )
        return Parameters(
            jnp.asarray(read("embeddings.word_embeddings.weight")),
            # The checkpoint's frequencies are rounded to half precision, and the model was trained with those.
            jnp.asarray(read("encoder.layer.0.attention.self.rotary_embeddings.inv_freq")),
            layers,
            jnp.asarray(read("contact_head.regression.bias")),
        )


def tokenize(sequences: Sequence[str], length: int) -> NDArray[np.int32]:
    """Tokens of shape [sequence, length + 2]: a start, the residues, an end, then padding."""
    tokens = np.full((len(sequences), length + 2), PAD, np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence) + 2] = [START, *(TOKENS[letter] for letter in sequence), END]
    return tokens


@jax.jit
def contact_logits(parameters: Parameters, tokens: Array) -> Array:
    """Log odds that two residues' CB atoms lie within 8 Å: [sequence, length, length]. Padding changes nothing.

    The contact head is linear in the attention maps, so each layer adds its share and no stack of maps is kept.
    """
    batch, size = tokens.shape
    heads = parameters.layers.contact_weight.shape[1]
    visible = (tokens != PAD)[:, None, None, :]
    angle = jnp.outer(jnp.arange(size), parameters.frequencies)
    residue = tokens > END
    residue_pair = (residue[:, :, None] & residue[:, None, :])[:, None]

    def apply(carry: tuple[Array, Array], layer: Layers) -> tuple[tuple[Array, Array], None]:
        hidden, logits = carry
        normed = _layer_norm(layer.attention_norm, hidden)
        query, key, value = (
            _dense(projection, normed).reshape(batch, size, heads, -1).swapaxes(1, 2)
            for projection in (layer.query, layer.key, layer.value)
        )
        scores = _rotate(query * query.shape[-1] ** -0.5, angle) @ _rotate(key, angle).swapaxes(2, 3)
        attention = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        hidden += _dense(layer.attention_out, (attention @ value).swapaxes(1, 2).reshape(hidden.shape))
        widened = _dense(layer.feed_in, _layer_norm(layer.feed_norm, hidden))
        hidden += _dense(layer.feed_out, jax.nn.gelu(widened, approximate=False))
        return (hidden, logits + _contact_share(attention * residue_pair, layer.contact_weight)), None

    start = parameters.embedding[tokens] * TOKEN_DROPOUT_SCALE, jnp.zeros((batch, size, size))
    # A GPU would otherwise multiply in TensorFloat-32, and give other contacts than a CPU.
    with jax.default_matmul_precision("highest"):
        (_, logits), _ = jax.lax.scan(apply, start, parameters.layers)
    return logits[:, 1:-1, 1:-1] + parameters.contact_bias


def _contact_share(attention: Array, weight: Array) -> Array:
    """The weighted sum over heads of the symmetrised maps, each less its average product."""
    summed = jnp.einsum("h,bhij->bij", weight, attention)
    margin = attention.sum(2) + attention.sum(3)
    total = jnp.maximum(margin.sum(2, keepdims=True), 1e-30)
    return summed + summed.swapaxes(1, 2) - jnp.einsum("bhi,bhj->bij", margin * weight[:, None], margin / total)


def _dense(layer: Affine, x: Array) -> Array:
    return x @ layer.weight + layer.bias


def _layer_norm(layer: Affine, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON) * layer.weight + layer.bias


def _rotate(x: Array, angle: Array) -> Array:
    """Rotary position embedding of [..., position, channel]."""
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
