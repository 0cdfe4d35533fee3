"""Scores under unbounded decays, and their gradients: the harsh form of ../decay.py, for RWKV6 and RWKV7.

Tiles here have a row for each channel and a column for each token, so a warp holds whole histories of its channels.

Within a block of tokens, queries are decayed from its start and keys to its end. Joining two sibling blocks multiplies
the later one's queries and the earlier one's keys by the other block's decay. One tile X holds both just before the
join, and X' X holds that level's scores. The gradients undo the joins in reverse.

The lowest four levels lie within a group of 16 tokens. Groups take turns, so that their levels fit in registers.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import exp
from .blocks import GROUP, block_ones, block_zeros, flipped, load_block, times_flipped
from .columns import across, block_sums, column_index, distance, groups, is_later, paired, side_by_side
from .fragments import as_column, pack, row_index, unpack
from .products import wait, wgmma
from .tiles import Tile, publish, put, tr


class Pair(NamedTuple):
    """Queries and keys, with a row for each token."""

    R: Tile
    K: Tile
    W: gl.tuple  # log_w, as in decay.py
    u: gl.tensor  # for each channel, its weight on the diagonal: a token's score with itself is r' diag(u) k
    after: gl.tensor  # whether a query reads after its own token's decay


class Blocks(NamedTuple):
    """Decayed queries and keys, and the decay of each token's block. Or their gradients, the last in its logarithm."""

    q: gl.tensor
    k: gl.tensor
    decay: gl.tensor


class Level(NamedTuple):
    """What a join leaves for the gradients."""

    X: gl.tensor
    other: gl.tensor  # the decay of each token's sibling block


@gluon.jit
def _get(x: Tile, group: gl.tensor) -> gl.tensor:
    return unpack(load_block(tr(x), None, group), x.dtype)


@gluon.jit
def _join(b: Blocks, HALF: gl.constexpr) -> gl.tuple:
    later, other = is_later(b.q, HALF), across(b.decay, HALF)
    joined = Blocks(gl.where(later, b.q * other, b.q), gl.where(later, b.k, b.k * other), b.decay * other)
    return joined, Level(gl.where(later, b.q, b.k), other)


@gluon.jit
def _join_group(pair: Pair, group: gl.tensor) -> gl.tuple:
    """A group's r, its single tokens, its levels, and itself as one block."""
    r, log_w = _get(pair.R, group), _get(pair.W[0], group)
    if len(pair.W) > 1:
        log_w += _get(pair.W[1], group)
    w = exp(log_w)
    tokens = Blocks(r * gl.where(pair.after, w, 1.0), _get(pair.K, group), w)
    blocks, levels = tokens, ()
    for n in gl.static_range(4):
        blocks, level = _join(blocks, 1 << n)
        levels += (level,)
    return r, tokens, levels, blocks


@gluon.jit
def _pushed(queue: gl.tuple, x: gl.tensor) -> gl.tuple:
    """Registers cannot be indexed, so a loop over groups takes from the front of a queue and adds to its end."""
    return queue[1:] + (x,)


@gluon.jit
def join_chunk(pair: Pair) -> gl.tuple:
    """The queries and keys decayed over the chunk, the two levels above groups, and the scores within groups.

    All are packed. The scores are each warp's partial sum, from its own channels.
    """
    x, none = block_zeros(), pack(block_zeros())
    q, k, decay, partials = (x, x, x, x), (x, x, x, x), (x, x, x, x), (none, none, none, none)
    for group in tl.range(4, disable_licm=True):
        (levels, whole), partial = _join_group(pair, group)[2:], none
        for n in gl.static_range(4):
            partial |= paired(times_flipped(flipped(levels[n].X), flipped(levels[n].X)), 1 << n)
        q, k, decay = _pushed(q, whole.q), _pushed(k, whole.k), _pushed(decay, whole.decay)
        partials = _pushed(partials, partial)
    blocks, low = _join(Blocks(side_by_side(q), side_by_side(k), side_by_side(decay)), GROUP)
    blocks, high = _join(blocks, 2 * GROUP)
    queries, keys = pack(blocks.q), pack(blocks.k)
    return queries, keys, (Level(pack(low.X), low.other), Level(pack(high.X), high.other)), side_by_side(partials)


@gluon.jit
def scores(levels: gl.tuple, partials: gl.tensor, diagonal: gl.tensor, X: Tile, Y: Tile) -> gl.tensor:
    """A chunk's scores from `join_chunk`, packed, and mirrored in this diagonal. X and Y are scratch."""
    put(X, partials)
    put(Y, levels[0].X)
    publish()
    identity = paired(block_ones(), 0)
    near, middle = wait((wgmma(side_by_side((identity, identity, identity, identity)), X), wgmma(tr(Y), Y)))
    near = gl.where(row_index()[:, None] == column_index(near), diagonal[:, None], near)
    P = gl.where(distance(partials) < GROUP, pack(near), pack(middle))
    put(X, levels[1].X)
    publish()
    return gl.where(distance(P) < 2 * GROUP, P, pack(wait(wgmma(tr(X), X))))


@gluon.jit
def _part(d: Blocks, level: Level, dP: gl.base_value, HALF: gl.constexpr) -> Blocks:
    """The gradients before a join, from those after it. Within a group, dP is its block, mirrored in its diagonal."""
    later = is_later(d.q, HALF)
    dX = gl.where(later, d.q, d.k) * level.other
    X = level.X if HALF < GROUP else unpack(level.X)
    dlog_decay = d.decay + across(block_sums(X * dX, HALF), HALF)
    if HALF < GROUP:
        dX = times_flipped(X, paired(dP, HALF), dX)
    else:
        sources, totals, results = groups(level.X), groups(dX), ()
        for m in gl.static_range(4):
            total = totals[m]
            for n in gl.static_range(4):
                if (m ^ n) * GROUP // HALF == 1:
                    total = times_flipped(sources[n], load_block(dP if m > n else tr(dP), m, n), total)
            results += (total,)
        dX = side_by_side(results)
    return Blocks(gl.where(later, dX, d.q), gl.where(later, d.k, dX), dlog_decay)


@gluon.jit
def pair_gradients(pair: Pair, levels: gl.tuple, d: Blocks, dP: Tile) -> gl.tuple:
    """dr, dk, dlog_w and du. `d` is the gradient of the chunk as one block, and dP is lower triangular."""
    d = _part(_part(d, levels[1], dP, 2 * GROUP), levels[0], dP, GROUP)
    dr, dk, dlog_w, du = groups(d.q), groups(d.k), groups(d.decay), block_zeros()
    for group in tl.range(4, disable_licm=True):
        r, tokens, within = _join_group(pair, group)[:3]
        e, block = Blocks(dr[0], dk[0], dlog_w[0]), load_block(dP, group, group) | load_block(tr(dP), group, group)
        for n in gl.static_range(3, -1, -1):
            e = _part(e, within[n], block, 1 << n)
        diagonal = times_flipped(block_ones(), paired(block, 0))  # in every row
        dbonus = diagonal * as_column(pair.u, r)
        dr = _pushed(dr, e.q * gl.where(pair.after, tokens.decay, 1.0) + dbonus * tokens.k)
        dk = _pushed(dk, e.k + dbonus * r)
        dlog_w = _pushed(dlog_w, gl.where(pair.after, e.decay + tokens.q * e.q, e.decay))
        du += diagonal * r * tokens.k
    return side_by_side(dr), side_by_side(dk), side_by_side(dlog_w), gl.sum(du, 1)
