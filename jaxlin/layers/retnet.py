"""The RetNet block: multi-scale retention and a gated feed-forward network, each after an RMS norm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlin
from jaxlin.layers import parts
from jaxlin.layers.parts import Parameters, channels, entering, linear, unmasked
from jaxlin.ops.positions import positions
from jaxlin.ops.retention import default_log_gamma

EPSILON = 1e-6


class State(NamedTuple):
    """What a RetNet block carries from one call to the next. None stands for zeros."""

    position: jax.Array | None = None  # uint32 [...]: the tokens of the document so far
    recurrence: jax.Array | None = None  # float32 [..., H, K, V]


def init(key: jax.Array, width: int, value_width: int | None = None, hidden: int | None = None) -> Parameters:
    """Fresh float32 parameters, as torchscale draws them. `value_width` and `hidden` default to twice the width."""
    C, V, F = width, value_width or 2 * width, hidden or 2 * width
    projections = {"q": (2**-2.5, C, C), "k": (2**-2.5, C, C), "v": (2**-2.5, V, C), "g": (2**-2.5, V, C)}
    bounds = {
        f"retention.{name}_proj": (gain * (6 / (rows + columns)) ** 0.5, (rows, columns))
        for name, (gain, rows, columns) in (projections | {"out": (1, C, V)}).items()
    }
    bounds |= {"ffn.fc1": (C**-0.5, (F, C)), "ffn.gate": (C**-0.5, (F, C)), "ffn.fc2": (F**-0.5, (C, F))}
    values = {
        name: jax.random.uniform(each, shape, jnp.float32, -bound, bound)
        for each, (name, (bound, shape)) in zip(jax.random.split(key, len(bounds)), bounds.items(), strict=True)
    }
    values |= {name: jnp.ones(C, jnp.float32) for name in ("retention_layer_norm", "final_layer_norm")}
    return {f"{name}.weight": x for name, x in values.items()}


def block(
    p: Parameters, x: jax.Array, state: State | None = None, *, heads: int, **options: Any
) -> tuple[jax.Array, State]:
    """x [..., T, C] after the block, and the state.

    `options` are those of `jaxlin.retention`: resets, segment_ids, mask, time_axis_name and implementation.
    """
    V, C = p["retention.v_proj.weight"].shape
    if heads < 1 or C % (2 * heads) or V % heads:
        raise ValueError(f"retnet: heads must divide half the width, {C / 2:g}, and the value width, {V}, got {heads}.")
    x, state = entering("retnet", C, x, options), state or State()
    change, state = _retention(p, _norm(p, "retention_layer_norm", x), state, heads, options)
    x += change
    y = _norm(p, "final_layer_norm", x)
    x += linear(p, "ffn.fc2", jax.nn.gelu(linear(p, "ffn.fc1", y), approximate=False) * linear(p, "ffn.gate", y))
    return unmasked(x, options), state


def _retention(p: Parameters, x: jax.Array, state: State, H: int, options: dict[str, Any]) -> tuple[jax.Array, State]:
    counts, position = positions("retnet", x, state.position, **options)
    q, k, v, g = (parts.heads(linear(p, f"retention.{name}_proj", x), H) for name in "qkvg")
    q, k = _rotated(q, counts), _rotated(k, counts)
    out, recurrence = jaxlin.retention(q, k, v, initial_state=state.recurrence, **options)
    # RetNet divides the output by the root of its decays' sum. Under the norm, that only moves the epsilon.
    log_gamma = np.minimum(default_log_gamma(H), -1e-30)[:, None]
    decays = jnp.expm1(jnp.maximum(counts, 1)[..., None, None] * log_gamma) / np.expm1(log_gamma)
    gated = _unit_rms(out, EPSILON * decays) * jax.nn.silu(g)
    return linear(p, "retention.out_proj", channels(gated).astype(x.dtype)), State(position, recurrence)


def _rotated(x: jax.Array, counts: jax.Array) -> jax.Array:
    """Turn each pair of channels by its own angle for each token. Whole turns overflow, so none is lost to rounding."""
    steps = np.round(1e4 ** -np.linspace(0, 1, x.shape[-1] // 2) / (2 * np.pi) * 2**32).astype(np.uint32)
    angles = ((counts - 1)[..., None, None] * steps).astype(jnp.float32) * (2 * np.pi / 2**32)
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], len(steps), 2), axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return channels(jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1)).astype(x.dtype)


def _unit_rms(x: jax.Array, epsilon: jax.Array | float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + epsilon)


def _norm(p: Parameters, name: str, x: jax.Array) -> jax.Array:
    return (_unit_rms(x, EPSILON) * p[f"{name}.weight"]).astype(x.dtype)
