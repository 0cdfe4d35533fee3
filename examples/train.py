"""Train a two-layer byte-level RWKV7 model on Python's own documentation, once for each implementation named.

Needs optax. With no arguments it compares the default implementation with the scan.
"""

import argparse
import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlin
from jaxlin import Implementation

HEAD = 64
LAYERS = 2

type Weights = dict[str, jax.Array]


def initialise(width: int) -> tuple[Weights, list[Weights]]:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int, gain: float = 1.0) -> jax.Array:
        return jnp.asarray(rng.normal(size=(rows, columns)) * gain / rows**0.5, jnp.float32)

    def layer() -> Weights:
        return {
            **{name: matrix(width, width) for name in ("r", "k", "v", "gate")},
            **{name: matrix(width, width, 0.1) for name in ("decay", "rate", "out")},
            "decay_bias": jnp.tile(jnp.linspace(-6, 1, HEAD), width // HEAD),
            "mix": jnp.linspace(0, 1, width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, 0.1),
        }

    return {"embed": matrix(256, width, 16), "head": matrix(width, 256, 0.1)}, [layer() for _ in range(LAYERS)]


def normalise(x: jax.Array, epsilon: float = 1e-5) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=epsilon)


def time_mix(w: Weights, x: jax.Array, documents: jax.Array, implementation: Implementation) -> jax.Array:
    continues = jnp.pad(documents[:, 1:] == documents[:, :-1], ((0, 0), (1, 0)))
    x += (jnp.roll(x, 1, axis=1) * continues[..., None] - x) * w["mix"]

    def heads(y: jax.Array) -> jax.Array:
        return y.reshape(*x.shape[:2], -1, HEAD)

    r, k, v = (heads(x @ w[name]) for name in "rkv")
    rate = jax.nn.sigmoid(heads(x @ w["rate"]))
    log_w = -0.6065 * jax.nn.sigmoid(heads(x @ w["decay"] + w["decay_bias"]))
    unit_k = k * jax.lax.rsqrt(jnp.sum(k * k, -1, keepdims=True) + 1e-12)
    r, k, v, a, b = (y.astype(jnp.bfloat16) for y in (r, k * rate, v, -unit_k, unit_k * rate))
    out, _ = jaxlin.rwkv7(r, k, v, log_w=log_w, a=a, b=b, segment_ids=documents, implementation=implementation)
    return (normalise(out, 64e-5).reshape(x.shape) * jax.nn.sigmoid(x @ w["gate"])) @ w["out"]


def loss(
    model: tuple[Weights, list[Weights]], text: jax.Array, documents: jax.Array, implementation: Implementation
) -> jax.Array:
    ends, layers = model
    x = ends["embed"][text[:, :-1]]
    for w in layers:
        x += time_mix(w, normalise(x), documents[:, :-1], implementation)
        x += jax.nn.relu(normalise(x) @ w["up"]) ** 2 @ w["down"]
    return optax.softmax_cross_entropy_with_integer_labels(normalise(x) @ ends["head"], text[:, 1:]).mean()


def train(
    implementation: Implementation, steps: int = 300, batch: int = 16, length: int = 256, width: int = 256
) -> np.ndarray:
    """The loss at each step, in nats a byte. Every implementation gets the same weights and batches."""
    pages = [np.frombuffer(page.encode(), np.uint8) for page in topics.values()]
    text = np.concatenate(pages).astype(np.int32)
    documents = np.repeat(np.arange(len(pages)), [len(page) for page in pages])
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 10, steps))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: optax.Params, moments: optax.OptState, text: jax.Array, documents: jax.Array) -> tuple:
        value, gradients = jax.value_and_grad(loss)(model, text, documents, implementation)
        updates, moments = optimiser.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, value

    model, losses = initialise(width), []
    moments = optimiser.init(model)
    for starts in np.random.default_rng(0).integers(len(text) - length, size=(steps, batch, 1)):
        places = starts + np.arange(length + 1)
        model, moments, value = step(model, moments, text[places], documents[places])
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
