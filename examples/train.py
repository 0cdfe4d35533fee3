"""Train a two-layer byte-level RWKV7 model on Python's own documentation, once for each implementation named.

Needs optax. With no arguments it compares the default implementation with the scan.
"""

import argparse
import functools
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax

import jaxlin
from jaxlin import models


def make_step(optimiser: optax.GradientTransformation, implementation: jaxlin.Implementation | None) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, moments: optax.OptState, tokens: jax.Array, documents: jax.Array | None) -> tuple:
        """The model computes in bfloat16, on float32 parameters."""
        loss = functools.partial(models.loss, segment_ids=documents, implementation=implementation)
        value, gradients = jax.value_and_grad(loss)(model, tokens[:, :-1], tokens[:, 1:])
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
    optimiser = models.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    model = models.init(jax.random.key(0), "rwkv7", vocabulary=256, width=width, layers=2)
    moments, step, losses = optimiser.init(model), make_step(optimiser, implementation), []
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
