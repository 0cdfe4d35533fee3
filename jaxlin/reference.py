"""The token-by-token scans: the specification of every op. They compute in the dtype of the state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.kernels.recurrences import Recurrence
from jaxlin.packing import Packing, zero_masked


def scan(declared: Recurrence, inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[Any, jax.Array]:
    """The recurrence of kernels/recurrences.py."""

    def step(S: jax.Array, token: Arrays) -> tuple[jax.Array, jax.Array]:
        x = {name: _as_column(y, S) for name, y in {**inputs, **token}.items()}
        if declared.normalize:
            x |= {name: unit_length(x[name], -2) for name in (declared.query, "k")}
        decayed = jnp.exp(x["log_gamma" if declared.decay == "constant" else "log_w"]) * S
        written = x["k"] * x["v"].mT
        if declared.transition == "delta":
            written = x["beta"] * x["k"] * (x["v"].mT - (x["k"] * decayed).sum(-2, keepdims=True))
        new = decayed + written
        if declared.transition == "low rank":
            new += x["b"] * (x["a"] * S).sum(-2, keepdims=True)
        read = S + x["u"] * written if declared.bonus else new
        return new, (x.get("scale", 1) * x[declared.query] * read).sum(-2)

    return _scan(step, {name: inputs[name] for name in declared.sequences}, state, packing)


def token_shift_mix(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[Any, jax.Array]:
    """mixed_m = x + delta * mix_m, where delta is the previous token minus x unless it is given."""

    def step(previous: jax.Array, token: Arrays) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        x, delta = token["x"], token.get("delta", previous[..., None, :] - token["x"])
        return x[..., 0, :], tuple(x + delta * row[..., None, :] for row in jnp.unstack(inputs["mix"], axis=-2))

    return _scan(step, {name: x for name, x in inputs.items() if name != "mix"}, state, packing)


def unit_length(x: jax.Array, axis: int) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).sum(axis, keepdims=True) + 1e-6)


def _as_column(x: jax.Array, S: jax.Array) -> jax.Array:
    """A number or a vector for each head, or for each key head, with the axes of the state [..., H, K, V]."""
    x = jnp.expand_dims(x, range(x.ndim, S.ndim))
    return x if x.shape[-3] == S.shape[-3] else jnp.repeat(x, S.shape[-3] // x.shape[-3], -3)


def _scan(
    step: Callable[..., tuple[jax.Array, Any]], sequences: Arrays, state: jax.Array, packing: Packing | None
) -> tuple[Any, jax.Array]:
    """Run `step(state, token)` along time, zeroing the state at resets and skipping masked tokens."""

    def packed_step(state: jax.Array, each: tuple[Arrays, Packing | None]) -> tuple[jax.Array, Any]:
        token, flags = each
        if flags is None:
            return step(state, token)
        reset, unmasked = (jnp.expand_dims(x, range(x.ndim, state.ndim)) for x in flags[:2])
        stepped, out = step(jnp.where(reset, 0, state), token)
        return jnp.where(unmasked, stepped, state), out

    time = max(x.ndim for x in sequences.values()) - 3
    tokens = {name: zero_masked(x, packing).astype(state.dtype) for name, x in sequences.items()}
    state, out = jax.lax.scan(packed_step, state, jax.tree.map(lambda x: jnp.moveaxis(x, time, 0), (tokens, packing)))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, time), out), state
