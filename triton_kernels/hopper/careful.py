"""The careful chunks of ../careful.py on Hopper. The low parts of scores and keys wait in the stash, unmasked."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..careful import MOST_COUPLING, SIGNED_WEIGHT
from ..decay import block, exp, floored, levels
from . import ptx
from .columns import column_index
from .decay import start_running_sum, start_span_sum
from .fragments import SIZE, TWO_ONES, any_row, band, filled, pack, row_index, row_sums
from .levels import Pair
from .masks import writer_columns
from .packing import Words
from .parts import low_part, put_parts, start_parts
from .products import wait
from .stash import stash, stashed
from .tiles import Tile, get, load, publish, put, tr

AB, RK, RB, AK = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2), gl.constexpr(3)  # the scores' slots
KEYS = gl.constexpr(4)  # the first of the keys' slots: K's and B's, for each block of K


@gluon.jit
def needs_care(ab: gl.tensor) -> gl.tensor:
    """From the masked scores, packed. A barrier too."""
    weights = gl.inline_asm(ptx.coupling_weights, ("=&r", "r"), [ab], ab.type, is_pure=True)
    signed = row_sums(ab)
    signed = gl.inline_asm(ptx.warp_sum, ("=f", "f"), [signed], signed.type)
    return any_row(row_sums(weights) + SIGNED_WEIGHT * gl.abs(signed) > MOST_COUPLING)


@gluon.jit
def was_careful(Inv: Tile) -> gl.tensor:
    return gl.inline_asm(ptx.first_element(), "=r,r,r", [Inv.memory, Inv.index], gl.int32) == 0


@gluon.jit
def keep_low_parts(careful: gl.tensor, slots: gl.tuple, scores: gl.tuple) -> None:
    if careful:
        for n in gl.static_range(len(slots)):
            stash(slots[n], low_part(scores[n]))


@gluon.jit
def keep_low_keys(W: gl.tuple, raw: gl.tuple, rounded: gl.tuple, HARSH: gl.constexpr, BLOCK: gl.constexpr = 0) -> None:
    """The low parts of K and B, from the tiles of k and b and of their `rounded` parts. A barrier too."""
    i = row_index()
    factor = exp(wait(start_span_sum(i + 1, 0 * i + SIZE - 1, W)) if HARSH else -wait(start_running_sum(i, W)))
    for n in gl.static_range(2):
        stash(KEYS + 2 * BLOCK + n, pack(get(raw[n]) * factor - get(rounded[n])))
    gl.barrier()


@gluon.jit
def put_low_key(tile: Tile, slot: gl.constexpr, words: Words | None) -> gl.base_value:
    """By way of this tile, the transpose of K's or B's low part, as an operand of the state's update."""
    put(tile, low(slot))
    publish()
    return writer_columns(tr(tile), words)


@gluon.jit
def low(slot: gl.tensor) -> gl.tensor:
    return stashed(slot, True)


@gluon.jit
def fold(Inv: Tile, inverse: gl.tuple, i: gl.tensor) -> None:
    """Put the inverse's two parts in one tile."""
    put(tr(Inv), inverse[1])
    gl.barrier()
    put(Inv, load(Inv) | band(inverse[0], None, i - 1))


@gluon.jit
def unfolded_transpose(Inv: Tile, i: gl.tensor) -> gl.tuple:
    """The two parts of Inv'."""
    return band(load(tr(Inv)), i + 1, None) | band(filled(TWO_ONES), i, i), band(load(Inv), i + 1, None)


@gluon.jit
def add_fine_scores(P: gl.tensor, pair: Pair, scratch: gl.tuple) -> gl.tensor:
    """P, plus the mirrored scores of levels.py from operands in two parts.

    There each level rounds a token anew, so the scores are those of no recurrence, and Inv would magnify the gap.
    """
    i = row_index()
    put(pair.W[0], floored(get(pair.W[0])))
    publish()
    P += gl.where(i[:, None] == column_index(P), gl.sum(get(pair.R) * get(pair.K), 1)[:, None], 0.0)
    for level in tl.range(levels(SIZE), disable_licm=True):
        (first, last), query = block(i, 1 << level), i >> level & 1 == 1
        span = gl.where(query, first, i + 1), gl.where(query, gl.where(pair.after, i, i - 1), last)
        decay = exp(wait(start_span_sum(*span, pair.W)))
        put_parts(scratch, gl.where(query[:, None], get(pair.R), get(pair.K)) * decay)
        found = wait(start_parts(scratch, (tr(scratch[0]), tr(scratch[1]))))
        P += gl.where((i[:, None] ^ column_index(P)) >> level == 1, found, 0.0)
    return P
