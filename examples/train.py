"""Train a two-layer byte-level RWKV7 model on Python's own documentation, once for each implementation named.

Needs optax. With no arguments it compares the default implementation with the scan.
"""

import argparse
import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlin
from jaxlin.layers import rwkv7

type Model = dict[str, Any]


def initialise(width: int, layers: int, vocabulary: int) -> Model:
    embedding, head, *blocks = jax.random.split(jax.random.key(0), 2 + layers)
    return {
        "embedding": jax.random.uniform(embedding, (vocabulary, width), minval=-1e-4, maxval=1e-4),
        "blocks": [rwkv7.init(key, width, layer, layers) for layer, key in enumerate(blocks)],
        "norm": jnp.ones(width),
        "head": 0.5 * width**-0.5 * jax.random.normal(head, (width, vocabulary)),
    }


def loss(model: Model, tokens: jax.Array, **options: Any) -> jax.Array:
    """The model computes in bfloat16, on float32 parameters."""
    x, v_first = model["embedding"][tokens[:, :-1]].astype(jnp.bfloat16), None
    for block in model["blocks"]:
        x, v_first, _ = rwkv7.block(block, x, v_first, **options)
    x = (jax.nn.standardize(x.astype(jnp.float32)) * model["norm"][None, None]).astype(x.dtype)
    logits = x @ model["head"].astype(x.dtype)
    targets = jax.nn.one_hot(tokens[:, 1:], logits.shape[-1])  # XLA fuses this, where indexing would cost a copy
    return optax.softmax_cross_entropy(logits.astype(jnp.float32), targets).mean()


def make_step(optimiser: optax.GradientTransformation, implementation: jaxlin.Implementation | None) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Model, moments: optax.OptState, tokens: jax.Array, documents: jax.Array | None) -> tuple:
        value, gradients = jax.value_and_grad(loss)(model, tokens, segment_ids=documents, implementation=implementation)
        with jax.numpy_dtype_promotion("standard"):  # optax raises a float to an int's power
            updates, moments = optimiser.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, value

    return step


def train(
    implementation: jaxlin.Implementation, steps: int = 300, batch: int = 16, length: int = 256, width: int = 256
) -> np.ndarray:
    """The loss at each step, in nats a byte. Every implementation gets the same weights and batches."""
    pages = [np.frombuffer(page.encode(), np.uint8) for page in topics.values()]
    text = np.concatenate(pages).astype(np.int32)
    documents = np.repeat(np.arange(len(pages)), [len(page) for page in pages])
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    model, step, losses = initialise(width, 2, 256), make_step(optimiser, implementation), []
    moments = optimiser.init(model)
    for starts in np.random.default_rng(0).integers(len(text) - length, size=(steps, batch, 1)):
        places = starts + np.arange(length + 1)
        model, moments, value = step(model, moments, text[places], documents[places[:, :-1]])
        losses.append(value)
    return np.array(losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementations", nargs="*", default=[jaxlin.default_implementation(), "reference"])
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    curves = np.stack([train(name, arguments.steps) for name in arguments.implementations], 1)
    print("step" + "".join(f"{name:>17}" for name in arguments.implementations))
    for n in np.unique(np.linspace(0, arguments.steps - 1, 11, dtype=int)):
        print(f"{n:4}" + "".join(f"{value:17.4f}" for value in curves[n]))
    print(f"Largest gap between the curves at any step: {np.ptp(curves, axis=1).max():.4f}")
