"""Keeping a NaN or an infinity from outliving its document, although a reset is a decay of 0 here.

In a chunk with a reset, whatever is not finite before that reset counts as 0, and the outputs that it would have
reached become NaN.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlin.packing import Packing
from jaxlin.xla.chunks import scan_chunks

# A step of `scan_chunks` that also takes which chunks have a reset, and also returns the state that enters each.
type Step = Callable[[jax.Array, list[jax.Array], jax.Array | None], tuple[jax.Array, jax.Array, jax.Array]]


def cleared(S: jax.Array, has_reset: jax.Array | None) -> jax.Array:
    """The state that enters a chunk, as its products may read it."""
    return S if has_reset is None else jnp.where(has_reset & ~jnp.isfinite(S), 0, S)


def carry(
    state: jax.Array, decay: jax.Array, added: jax.Array, has_reset: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The state after a group whose chunks each map it to decay * S + added, and the one that enters each."""
    return jax.lax.scan(lambda S, x: (x[0] * cleared(S, x[2]) + x[1], S), state, (decay, added, has_reset))


def scan_documents(
    step: Step,
    state: jax.Array,
    log_w: jax.Array,
    arrays: Sequence[jax.Array],
    packing: Packing | None,
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array]:
    """`scan_chunks` over the arrays and then log_w, which becomes -inf at each reset."""
    if packing is None:
        return scan_chunks(lambda state, group: step(state, group, None)[:2], state, [*arrays, log_w], dtype)

    def sealed(state: jax.Array, group: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        *arrays, log_w, resets = group
        document = jnp.cumsum(resets, -2)
        ended = document < document[..., -1:, :]
        bad = [ended & ~jnp.isfinite(x) for x in arrays] + [ended & jnp.isnan(log_w)]
        finite = [jnp.where(each, 0, x) for each, x in zip(bad, [*arrays, log_w], strict=True)]
        state, out, S = step(state, finite, document[..., -1:, :] > 0)
        spoilt = (document == 0) & (~jnp.isfinite(S)).any((-2, -1), keepdims=True)
        for each in bad:
            spoilt |= each.any((-2, -1), keepdims=True)
        return state, out * jnp.where(ended & spoilt, jnp.nan, 1.0)

    resets = jnp.broadcast_to(packing.resets[..., None, None], (*log_w.shape[:-1], 1))
    return scan_chunks(sealed, state, [*arrays, jnp.where(resets, -jnp.inf, log_w), resets], dtype)
