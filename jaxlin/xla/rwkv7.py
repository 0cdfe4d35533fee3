"""RWKV7 in chunks.

With R and A decayed from the chunk's start, and K and B decayed to its end:

    U = Inv (A S + stril(A K') V)      O = R S + tril(R K') V + tril(R B') U      S+ = exp(g) S + K' V + B' U
"""

import jax
import jax.numpy as jnp

from jaxlin.packing import Packing, zero_masked
from jaxlin.xla.chunks import matmul, scan_chunks
from jaxlin.xla.scores import decayed_scores, lower_blocks


def rwkv7(inputs: tuple[jax.Array, ...], state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = (zero_masked(x, packing) for x in inputs)
    if packing is not None:
        # A token resets the state by neither keeping nor reading it.
        resets = packing.resets[..., None, None]
        log_w, a = jnp.where(resets, -jnp.inf, log_w), jnp.where(resets, 0, a)
    return scan_chunks(_chunk, state, (r, log_w, k, v, a, b))


def _chunk(S: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = chunk
    queries, keys = jnp.stack([r * jnp.exp(log_w), a]), jnp.stack([k, b])
    (R, A), (K, B), ((rk, rb), (ak, ab)), g = decayed_scores(queries, keys, log_w)
    U = matmul(_invert(ab), matmul(A, S) + matmul(ak, v))
    own = (r * k).sum(-1, keepdims=True) * v + (r * b).sum(-1, keepdims=True) * U
    return jnp.exp(g).mT * S + matmul(K.mT, v) + matmul(B.mT, U), matmul(R, S) + matmul(rk, v) + matmul(rb, U) + own


def _invert(lower: jax.Array) -> jax.Array:
    """(I - lower)^-1 for a strictly lower matrix, by doubling the inverted diagonal blocks."""
    if lower.shape[-1] == 1:
        return jnp.ones_like(lower)
    half = lower.shape[-1] // 2
    first, second = _invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    return lower_blocks(first, second, matmul(matmul(second, lower[..., half:, :half]), first))
