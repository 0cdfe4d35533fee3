"""RWKV7 in chunks.

With R and A decayed from the chunk's start, and K and B decayed to its end:

    U = Inv (A S + stril(A K') V)      O = R S + tril(R K') V + tril(R B') U      S+ = exp(g) S + K' V + B' U

Each token's r and a stand in neighbouring rows, as do its k and b, and its v and u. So one product does the work of
several, on operands that are already in order.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.packing import Packing, zero_masked
from jaxlin.sharding import stack
from jaxlin.xla.scores import alternate, decayed_scores, lower_blocks
from jaxlin.xla.sealing import cleared, scan_documents


def rwkv7(inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = (zero_masked(inputs[name], packing) for name in ("r", "log_w", "k", "v", "a", "b"))
    if packing is not None:
        a = jnp.where(packing.resets[..., None, None], 0, a)  # a reset neither keeps nor reads the state
    # Repeated keys magnify the rounding of the products, so even 16-bit inputs need all of float32.
    return scan_documents(_group, state, log_w, (r, k, v, a, b), packing, jnp.float32)


def _group(
    state: jax.Array, group: list[jax.Array], has_reset: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def walk(entering: jax.Array, chunk: list[Any]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        ab, Inv, A, KB, decay, akv, v, has_reset = chunk
        S = cleared(entering, has_reset)
        # As a solve, U has derivatives that need not retrace the inversion.
        U = jax.lax.custom_linear_solve(
            lambda U: U - ab @ U, A @ S + akv, lambda _, x: Inv @ x, lambda _, x: Inv.mT @ x
        )
        VU = jax.lax.collapse(stack([v, U], -2), -3, -1)
        return decay * S + KB.mT @ VU, (entering, VU)

    r, k, v, a, b, log_w = group
    queries, keys = jnp.stack([r * jnp.exp(log_w), a], -2), jnp.stack([k, b], -2)
    own = (r[..., None, :] * keys).sum(-1)
    RA, KB, scores, g = decayed_scores(queries, keys, log_w, stack([own, jnp.zeros_like(own)], -2))
    (R, A), (r_kb, a_kb) = alternate(RA, -2), alternate(scores, -2)
    ak, ab = alternate(a_kb, -1)
    Inv = _invert(jax.lax.stop_gradient(ab))
    state, walked = jax.lax.scan(walk, state, [ab, Inv, A, KB, jnp.exp(g).mT, ak @ v, v, has_reset], unroll=2)
    S, VU = walked
    return state, R @ cleared(S, has_reset) + r_kb @ VU, S


def _invert(lower: jax.Array) -> jax.Array:
    """(I - lower)^-1 for a strictly lower matrix, by doubling the inverted diagonal blocks."""
    if lower.shape[-1] == 1:
        return jnp.ones_like(lower)
    half = lower.shape[-1] // 2
    first, second = _invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    return lower_blocks(first, second, second @ lower[..., half:, :half] @ first)
