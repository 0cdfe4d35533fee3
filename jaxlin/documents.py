"""`cu_seqlens`: packed documents that each have a first and a last state.

Each document moves to the start of a *piece* of tokens, so that no piece holds two. A scan then gives the pieces to a
back end in turn, and swaps the state where a document starts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin.kernels.plans import Arrays
from jaxlin.packing import Packing
from jaxlin.sharding import vary_like

PIECE = 64  # tokens: a chunk of the kernels


def settled(cu_seqlens: jax.Array, T: int) -> jax.Array:
    """Borders that rise from 0 to at most T. Only traced ones can need this."""
    inside = jnp.clip(cu_seqlens, 0, min(T, jnp.iinfo(cu_seqlens.dtype).max))
    return jax.lax.cummax(inside.astype(jnp.int32), cu_seqlens.ndim - 1)


def covered(cu_seqlens: jax.Array, T: int) -> jax.Array:
    """bool [..., T]: the tokens that are in a document."""
    borders = settled(cu_seqlens, T)
    t = jax.lax.broadcast_to_rank(jnp.arange(T), borders.ndim)
    return (borders[..., :1] <= t) & (t < borders[..., -1:])


def each(
    backend: Callable[..., tuple[Any, jax.Array]],
    sequences: Arrays,
    others: Arrays,
    states: jax.Array,
    cu_seqlens: jax.Array,
    packing: Packing | None,
) -> tuple[Any, jax.Array]:
    """`backend(sequences | others, state, packing)` for each document. The states are [..., N, ...]."""
    lead = cu_seqlens.ndim - 1
    T, N = next(iter(sequences.values())).shape[lead], cu_seqlens.shape[-1] - 1
    size = min(PIECE, T)
    count = T // size + N  # pieces: a document fills all of its own but the last, and has at least one
    layout = functools.partial(_layout, T=T, size=size, count=count)
    for _ in range(lead):
        layout = jax.vmap(layout)
    source, place, document, starts, last = layout(settled(cu_seqlens, T))

    def taken(x: jax.Array, indices: jax.Array) -> jax.Array:
        """Along the axis after the leading ones, with zeros past its end."""
        indices = jnp.expand_dims(indices, range(lead + 1, x.ndim))
        return jnp.take_along_axis(x, indices, lead, mode="fill", fill_value=x.dtype.type(0).item())

    def in_pieces(x: jax.Array) -> jax.Array:
        x = taken(x, source)
        return jnp.moveaxis(x.reshape(*x.shape[:lead], count, size, *x.shape[lead + 1 :]), lead, 0)

    def step(state: jax.Array, piece: Any) -> tuple[jax.Array, Any]:
        tokens, mask, first, starts = piece
        state = jnp.where(jnp.expand_dims(starts, range(lead, state.ndim)), first, state)
        out, state = backend({**others, **tokens}, state, Packing(jnp.zeros_like(mask), mask))
        return state, (out, state)

    mask = vary_like(jnp.ones_like(place, bool) if packing is None else packing.mask, states)
    firsts, starts = jnp.moveaxis(taken(states, document), lead, 0), jnp.moveaxis(starts, lead, 0)
    found = jax.lax.scan(step, firsts[0], (*jax.tree.map(in_pieces, (sequences, mask)), firsts, starts))[1]
    outs, ends = jax.tree.map(lambda x: jnp.moveaxis(x, 0, lead), found)
    return jax.tree.map(lambda x: taken(jax.lax.collapse(x, lead, lead + 2), place), outs), taken(ends, last)


def _layout(borders: jax.Array, T: int, size: int, count: int) -> tuple[jax.Array, ...]:
    """Each place's token and each token's place, or one past the end. Then each piece's document, whether it starts
    there, and each document's last piece.
    """
    lengths, t = jnp.diff(borders), jnp.arange(T)
    pieces = jnp.maximum(-(-lengths // size), 1)
    ends = jnp.cumsum(pieces)
    first = ends - pieces
    document = jnp.searchsorted(first, jnp.arange(count), "right") - 1
    offset = (jnp.arange(count) - first[document])[:, None] * size + jnp.arange(size)[None]
    source = jnp.where(offset < lengths[document, None], borders[document, None] + offset, T)
    own = jnp.clip(jnp.searchsorted(borders, t, "right") - 1, 0, len(lengths) - 1)
    place = jnp.where(covered(borders, T), first[own] * size + t - borders[own], count * size)
    return source.ravel(), place, document, offset[:, 0] == 0, ends - 1
