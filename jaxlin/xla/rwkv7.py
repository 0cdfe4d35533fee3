"""RWKV7 in chunks, built up from single tokens by joining neighbouring blocks.

Within a block, R and A hold r and a decayed from its start, and K and B hold k and b decayed to its end. Joining
two blocks multiplies these by the other block's decay, so no factor ever exceeds 1. For a whole chunk:

    U = Inv (A S + stril(A K') V)      O = R S + tril(R K') V + tril(R B') U      S+ = exp(g) S + K' V + B' U
"""

import jax
import jax.numpy as jnp

from jaxlin.packing import Packing, zero_masked
from jaxlin.xla.chunks import matmul, scan_chunks


def rwkv7(inputs: tuple[jax.Array, ...], state: jax.Array, packing: Packing | None) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = (zero_masked(x, packing) for x in inputs)
    if packing is not None:
        # A token resets the state by neither keeping nor reading it.
        resets = packing.resets[..., None, None]
        log_w, a = jnp.where(resets, -jnp.inf, log_w), jnp.where(resets, 0, a)
    return scan_chunks(_chunk, state, (r, log_w, k, v, a, b))


def _chunk(S: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    r, log_w, k, v, a, b = chunk
    # Axes: queries and keys are [2, ..., blocks, size, K]; scores are [2, 2, ..., blocks, size, size].
    queries, keys = jnp.stack([r * jnp.exp(log_w), a])[..., None, :], jnp.stack([k, b])[..., None, :]
    own = (r[..., None, :] * keys).sum(-1, keepdims=True)
    scores, inverse, total = jnp.stack([own, jnp.zeros_like(own)]), jnp.ones_like(own[0]), log_w[..., None, :]
    while total.shape[-3] > 1:
        (q1, q2), (k1, k2), (g1, g2), (inverse1, inverse2) = map(_neighbours, (queries, keys, total, inverse))
        across = matmul(q2[:, None], k1.mT[None])
        scores = _lower_blocks(*_neighbours(scores), across)
        inverse = _lower_blocks(inverse1, inverse2, matmul(matmul(inverse2, across[1, 1]), inverse1))
        queries, keys = jnp.concatenate([q1, q2 * jnp.exp(g1)], -2), jnp.concatenate([k1 * jnp.exp(g2), k2], -2)
        total = g1 + g2
    (R, A), (K, B), ((rk, rb), (ak, _)), Inv, g = (x[..., 0, :, :] for x in (queries, keys, scores, inverse, total))
    U = matmul(Inv, matmul(A, S) + matmul(ak, v))
    return jnp.exp(g).mT * S + matmul(K.mT, v) + matmul(B.mT, U), matmul(R, S) + matmul(rk, v) + matmul(rb, U)


def _neighbours(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    even, odd = jnp.unstack(x.reshape(*x.shape[:-3], x.shape[-3] // 2, 2, *x.shape[-2:]), axis=-3)
    return even, odd


def _lower_blocks(first: jax.Array, second: jax.Array, across: jax.Array) -> jax.Array:
    return jnp.block([[first, jnp.zeros_like(first)], [across, second]])
