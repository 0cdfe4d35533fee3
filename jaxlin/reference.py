"""The token-by-token scans: the specification of every op. They compute in the dtype of the state."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.packing import Packing, zero_masked

type Arrays = tuple[jax.Array, ...]


def rwkv7(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    """S_t = diag(exp(log_w_t)) S_{t-1} + b_t (a_t' S_{t-1}) + k_t v_t' and out_t = r_t' S_t."""

    def step(S: jax.Array, *token: jax.Array) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v, a, b = (x[..., None] for x in token)
        S = jnp.exp(log_w) * S + b * (a * S).sum(-2, keepdims=True) + k * v.mT
        return S, (r * S).sum(-2)

    return _scan(step, inputs, state, packing)


def rwkv6(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    """S_t = diag(exp(log_w_t)) S_{t-1} + k_t v_t' and out_t = r_t' (S_{t-1} + diag(u) k_t v_t')."""
    *sequences, u = inputs

    def step(S: jax.Array, *token: jax.Array) -> tuple[jax.Array, jax.Array]:
        r, log_w, k, v = (x[..., None] for x in token)
        return jnp.exp(log_w) * S + k * v.mT, (r * (S + u[..., None] * k * v.mT)).sum(-2)

    return _scan(step, sequences, state, packing)


def retention(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    """S_t = exp(log_gamma) S_{t-1} + k_t v_t' and out_t = scale q_t' S_t."""
    *sequences, log_gamma, scale = inputs

    def step(S: jax.Array, *token: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, k, v = (x[..., None] for x in token)
        S = jnp.exp(log_gamma)[..., None, None] * S + k * v.mT
        return S, scale[..., None] * (q * S).sum(-2)

    return _scan(step, sequences, state, packing)


def token_shift_mix(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[Arrays, jax.Array]:
    """mixed_m = x + delta * mix_m, where delta is the previous token minus x unless it is given."""
    tokens, mix, *given = inputs

    def step(previous: jax.Array, x: jax.Array, delta: jax.Array | None = None) -> tuple[jax.Array, Arrays]:
        delta = previous[..., None, :] - x if delta is None else delta
        return x[..., 0, :], tuple(x + delta * row[..., None, :] for row in jnp.unstack(mix, axis=-2))

    return _scan(step, (tokens, *given), state, packing)


def _scan(
    step: Callable[..., tuple[jax.Array, Any]],
    sequences: Sequence[jax.Array],
    state: jax.Array,
    packing: Packing | None,
) -> tuple[Any, jax.Array]:
    """Run `step(state, *token)` along [..., T, H, D] arrays, zeroing the state at resets and skipping masked tokens."""

    def packed_step(state: jax.Array, token: tuple[list[jax.Array], Packing | None]) -> tuple[jax.Array, Any]:
        vectors, flags = token
        if flags is None:
            return step(state, *vectors)
        reset, unmasked = (jnp.expand_dims(x, range(x.ndim, state.ndim)) for x in flags)
        stepped, out = step(jnp.where(reset, 0, state), *vectors)
        return jnp.where(unmasked, stepped, state), out

    vectors = [jnp.moveaxis(zero_masked(x, packing).astype(state.dtype), -3, 0) for x in sequences]
    state, out = jax.lax.scan(packed_step, state, (vectors, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), packing)))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -3), out), state
