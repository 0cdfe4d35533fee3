"""`cu_seqlens`: packed documents that each have a first and a last state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlin import sharding
from jaxlin.kernels.plans import Arrays
from jaxlin.kernels.recurrences import Recurrence
from jaxlin.packing import Packing, unmasked_before

PIECE = 64  # places: a whole number of every kernel's chunks

type Backend = Callable[..., tuple[Any, jax.Array]]


class Places(NamedTuple):
    """The packing of kernels/documents.py."""

    resets: jax.Array
    mask: jax.Array
    tokens: jax.Array
    borders: jax.Array


def masked(options: dict[str, jax.Array], T: int) -> dict[str, jax.Array]:
    """An op's options, with the tokens that are in no document of `cu_seqlens` masked."""
    if "cu_seqlens" not in options:
        return options
    borders = _settled(options["cu_seqlens"], T)
    t = jax.lax.broadcast_to_rank(_range(T), borders.ndim)
    return options | {"mask": (borders[..., :1] <= t) & (t < borders[..., -1:]) & options.get("mask", True)}


def places(cu_seqlens: jax.Array, mask: jax.Array, size: int = PIECE) -> Places:
    """Each document starts a *piece* of so many places. The first and the last take the padding."""

    def row(borders: jax.Array, mask: jax.Array) -> Places:
        T, inner = len(mask), borders[1:-1]
        begins, ends = jnp.pad(inner, (1, 0)), jnp.pad(inner, (0, 1), constant_values=T)
        pieces = jnp.maximum(-((begins - ends) // size), 1)
        starts = size * (jnp.cumsum(pieces) - pieces)
        piece = size * _range(T // size + len(ends))  # a document fills all of its own but the last
        document = _last_up_to(starts, piece)
        tokens = (piece + (begins - starts)[document])[:, None] + _range(size)[None]
        tokens = jnp.where(tokens < ends[document, None], tokens, -1).ravel()
        table = sharding.stack([starts, starts + ends - begins, ends, jnp.full_like(ends, T)], -1)
        return Places(jnp.zeros_like(tokens, bool), (tokens >= 0) & mask[tokens], tokens, table)

    found = _on_rows(row, _settled(cu_seqlens, mask.shape[-1]), mask)
    return jax.lax.optimization_barrier(found)  # XLA would spend seconds on folding whatever is constant


def scan(
    backend: Backend, declared: Recurrence, inputs: Arrays, states: jax.Array, packing: Packing | None
) -> tuple[jax.Array, jax.Array]:
    """A back end in JAX on each document: on the pieces in turn, with the state swapped where a document starts."""
    if packing is None or packing.cu_seqlens is None:
        return backend(inputs, states, packing)
    lead, T = packing.mask.ndim - 1, packing.mask.shape[-1]
    size = min(PIECE, T)
    _, mask, tokens, borders = places(packing.cu_seqlens, packing.mask, size)

    def ways(borders: jax.Array) -> tuple[jax.Array, ...]:
        """Each piece's document and whether that starts there, each token's place, and each document's last piece."""
        (starts, stops, ends, _), piece, t = borders.T, size * _range(tokens.shape[-1] // size), _range(T)
        document, own = _last_up_to(starts, piece), _last_up_to(ends - stops + starts, t)
        return document, piece == starts[document], t + (stops - ends)[own], jnp.maximum(stops - 1, starts) // size

    def in_pieces(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:lead], -1, size, *x.shape[lead + 1 :]), lead, 0)

    def step(state: jax.Array, piece: Any) -> tuple[jax.Array, Any]:
        sequences, mask, first, starts = piece
        state = jnp.where(jnp.expand_dims(starts, range(lead, state.ndim)), first, state)
        out, state = backend({**inputs, **sequences}, state, Packing(jnp.zeros_like(mask), mask))
        return state, (out, state)

    document, starts, place, last = _on_rows(ways, borders, lead=lead)
    pieces = jax.tree.map(in_pieces, ({name: _taken(inputs[name], tokens) for name in declared.sequences}, mask))
    firsts = jnp.moveaxis(_taken(states, document), lead, 0)
    found = jax.lax.scan(step, firsts[0], (*pieces, firsts, jnp.moveaxis(starts, lead, 0)))[1]
    outs, ends = (jnp.moveaxis(x, 0, lead) for x in found)
    return _taken(jax.lax.collapse(outs, lead, lead + 2), place), _taken(ends, last)


def shift(
    backend: Backend, has_state: bool, inputs: Arrays, states: jax.Array, packing: Packing | None
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The token shift of each document. Its first token is a reset, and then gains the state's share."""
    if packing is None or packing.cu_seqlens is None:
        return backend(inputs, states, packing)
    x, mask, T = inputs["x"], packing.mask, packing.mask.shape[-1]

    def ends(borders: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        """Each document's first and last unmasked token, or T, and the resets."""
        after = jax.lax.cummin(jnp.where(mask, _range(T), T), reverse=True)
        first, last = after.at[borders[:-1]].get(mode="fill", fill_value=T), unmasked_before(mask)[borders[1:]]
        first, last = (jnp.where(first < borders[1:], t, T) for t in (first, last))
        return first, last, (first[:, None] == _range(T)[None]).any(0)

    def add(rows: jax.Array, y: jax.Array, values: jax.Array) -> jax.Array:
        return y.at[rows, 0].add(values.astype(y.dtype), mode="drop")

    first, last, resets = _on_rows(ends, _settled(packing.cu_seqlens, T), mask)
    mixed, _ = backend(inputs, jnp.zeros_like(states[..., 0, :]), Packing(resets, mask))
    seen = (first < T)[..., None]
    if has_state and "delta" not in inputs:
        shares = (jnp.where(seen, states, 0) * mix[..., None, :] for mix in jnp.unstack(inputs["mix"], axis=-2))
        mixed = tuple(_on_rows(add, first, y, share) for y, share in zip(mixed, shares, strict=True))
    return mixed, jnp.where(seen, _taken(x, last)[..., 0, :].astype(states.dtype), states)


def counts(cu_seqlens: jax.Array, mask: jax.Array, before: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many unmasked tokens a document has up to and with each token, and in all. It had so many `before`."""

    def row(borders: jax.Array, mask: jax.Array, before: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = jnp.pad(jnp.cumsum(mask, dtype=before.dtype), (1, 0))
        offsets, own = before - total[borders[:-1]], _last_up_to(borders[:-1], _range(len(mask)))
        return total[1:] + offsets[own], total[borders[1:]] + offsets

    return _on_rows(row, _settled(cu_seqlens, mask.shape[-1]), mask, before)


def _settled(cu_seqlens: jax.Array, T: int) -> jax.Array:
    """Borders that rise from 0 to at most T. Only traced ones can need this."""
    inside = jnp.clip(cu_seqlens, 0, min(T, jnp.iinfo(cu_seqlens.dtype).max))
    return jax.lax.cummax(inside.astype(jnp.int32), cu_seqlens.ndim - 1)


def _range(n: int) -> jax.Array:
    return jnp.arange(n, dtype=jnp.int32)


def _last_up_to(rising: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.searchsorted(rising, x, "right", method="scan_unrolled") - 1


def _taken(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Along the axis after the leading ones, with zeros outside it."""
    axis, zero = indices.ndim - 1, x.dtype.type(0).item()
    indices = jnp.expand_dims(indices, range(axis + 1, x.ndim))
    return jnp.take_along_axis(x, indices, axis, mode="fill", fill_value=zero, wrap_negative_indices=False)


def _on_rows(function: Callable[..., Any], *arrays: jax.Array, lead: int | None = None) -> Any:
    """Mapped over so many leading axes: by default, all but the last of the first array."""
    axes = range(arrays[0].ndim - 1 if lead is None else lead)
    return functools.reduce(lambda f, _: jax.vmap(f), axes, function)(*arrays)
