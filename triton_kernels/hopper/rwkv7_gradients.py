"""The steps of RWKV7's backward pass on Hopper. docs/algorithm.md gives the formulas.

Each gradient leaves through a tile that is dead by then.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import LOG2E
from . import tma
from .careful import AK, RB, RK, low, unfolded_transpose
from .decay import start_running_sum
from .descriptors import either
from .fragments import COLUMNS, TWO_ONES, filled, materialize, pack, unpack, zeros
from .levels import Blocks, join_chunk, pair_gradients
from .masks import each, on_from, reader_columns, readers, up_to, writer_columns, writers
from .packing import Words
from .parts import low_part, put_parts, start_parts
from .products import wait, wgmma, wgmma_sum
from .rwkv7_operands import harsh_pair
from .stash import stash, stashed
from .tiles import Operand, Tile, as_dtype, get, load, publish, put, select, tr


class Keys(NamedTuple):
    """The tiles of one block of K. The decayed operands take the places of the raw ones."""

    W: gl.tuple
    raw: gl.tuple  # r, k, a, b
    R: Tile
    K: Tile
    A: Tile
    B: Tile
    S: gl.tuple  # a tile for each block of V, as in `Values`
    D: gl.tuple


class Values(NamedTuple):
    """A tile of each for each block of V, and two for the whole head."""

    V: gl.tuple
    U: gl.tuple
    dO: gl.tuple
    dX: gl.tuple
    Inv: Tile
    Spare: Tile


@gluon.jit
def solve(
    v: Values,
    N: gl.constexpr,
    K: gl.tuple,
    B: gl.tuple,
    D: gl.tuple,
    scores: gl.tuple,
    careful: gl.tensor,
    i: gl.tensor,
    words: Words | None,
) -> gl.tensor:
    """For block N of V, leave dX in its tile and start dV.

    K, B and D have each block of K. `scores` are B R', K R' and K A'.
    """
    rb, rk, ak = scores
    dU = wgmma(on_from(rb, i, words), v.dO[N], wgmma_sum(each(writers, B, words), D))
    dV = wgmma(on_from(rk, i, words), v.dO[N], wgmma_sum(each(writers, K, words), D))
    if careful:
        dU, dV = wait((wgmma(on_from(low(RB), i, words), v.dO[N], dU), wgmma(on_from(low(RK), i, words), v.dO[N], dV)))
        both = v.dX[N], v.Spare
        put_parts(both, dU)
        put_parts(both, wait(start_parts(unfolded_transpose(v.Inv, i), both)))
        dV = wgmma(on_from(low(AK), i + 1, words), v.dX[N], wgmma(on_from(ak, i + 1, words), v.Spare, dV))
        dV = wait(dV)
    else:
        put(v.Spare, wait(dU, len(D) + 1))
        publish()
        dX, dV = wait((wgmma(tr(v.Inv), v.Spare), dV))
        put(v.dX[N], dX)
        publish()
    return wgmma(on_from(ak, i + 1, words), v.dX[N], dV)


@gluon.jit
def start_dstate(
    dstate: gl.tensor, R: Operand, A: Operand, v: Values, N: gl.constexpr, words: Words | None
) -> gl.tensor:
    """dS from D, for block N of V. R and A are transposed."""
    return wgmma(reader_columns(A, words), v.dX[N], wgmma(reader_columns(R, words), v.dO[N], dstate))


@gluon.jit
def start_scores(y: gl.tuple, p1: gl.tuple, p2: gl.tuple) -> gl.tuple:
    return wgmma_sum(y, p1, True), wgmma_sum(y, p2, True)


@gluon.jit
def _start_key_gradient(
    k: Keys, y: gl.tuple, scores: gl.tuple, careful: gl.tensor, i: gl.tensor, words: Words | None
) -> gl.tensor:
    """dK from y = V, or dB from y = U, and the scores y dO' and y dX'."""
    (m1, m2), total = wait(scores), zeros()
    if careful:
        total = wgmma(on_from(low_part(m1), i, words), k.R)
        total = wait(wgmma(on_from(low_part(m2), i + 1, words), k.A, total))
    m1, m2 = on_from(m1, i, words), on_from(m2, i + 1, words)
    return wgmma(m2, k.A, wgmma(m1, k.R, wgmma_sum(each(writers, y, words), k.D, True, total)))


@gluon.jit
def _start_query_gradient(
    k: Keys, y: gl.tuple, scores: gl.tuple, careful: gl.tensor, last: gl.tensor, words: Words | None
) -> gl.tensor:
    """dR from y = dO, or dA from y = dX, and the scores y V' and y U'."""
    (m1, m2), total = wait(scores), zeros()
    if careful:
        total = wgmma(up_to(low_part(m1), last, words), k.K)
        total = wait(wgmma(up_to(low_part(m2), last, words), k.B, total))
    m1, m2 = up_to(m1, last, words), up_to(m2, last, words)
    return wgmma(m2, k.B, wgmma(m1, k.K, wgmma_sum(each(readers, y, words), k.S, True, total)))


@gluon.jit
def mild_gradients(
    k: Keys,
    v: Values,
    Late: Tile,  # dead once dA is known
    Entering: gl.shared_memory_descriptor,  # what the incoming state adds to dlog_w
    next_scores: gl.tuple,  # V dO' and V dX', started
    prefetches: gl.tuple,
    loads: gl.tuple,  # to start once the inputs have been read
    outputs: gl.tuple,
    at: gl.tuple,
    careful: gl.tensor,
    i: gl.tensor,
    words: Words | None,
) -> gl.tensor:
    """Send dr, dk, da and db, and return dlog_w.

    While one gradient is scaled and sent, the tensor cores form the next one's scores.
    """
    DTYPE: gl.constexpr = k.raw[0].dtype
    dr, dk, da, db = outputs
    dK = _start_key_gradient(k, v.V, next_scores, careful, i, words)
    dK, G = wait((dK, start_running_sum(i, k.W)))  # G is recomputed, to save 32 registers
    next_scores = start_scores(v.U, v.dO, v.dX)
    growth = gl.exp2(G * -LOG2E)
    dG = materialize(get(k.K) * dK)
    tma.put_and_store(dk, at, as_dtype(v.Spare, DTYPE), dK * growth)
    tma.prefetch_all(prefetches)  # they must last in the cache until the load: prefetching any earlier measured slower
    dB = wait(_start_key_gradient(k, v.U, next_scores, careful, i, words))
    next_scores = start_scores(v.dO, v.V, v.U)
    dG = materialize(dG + get(k.B) * dB)
    tma.put_and_store(db, at, as_dtype(k.D[0], DTYPE), dB * growth)
    dR = _start_query_gradient(k, v.dO, next_scores, careful, i, words)
    dR, G = wait((dR, start_running_sum(i, k.W)))
    G *= LOG2E
    dG = materialize(dG - get(k.R) * dR)
    tma.wait_for_stores(1)
    tma.put_and_store(dr, at, as_dtype(v.Spare, DTYPE), dR * gl.exp2(G))
    next_scores = start_scores(v.dX, v.V, v.U)
    dA = _start_query_gradient(k, v.dX, next_scores, careful, i - 1, words)
    dA, G = wait((dA, start_running_sum(i - 1, k.W)))
    a_packed = load(k.A)
    tma.load_all(loads)
    own = unpack(a_packed) * dA
    tma.put_and_store(da, at, as_dtype(Late, DTYPE), dA * gl.exp2(G * LOG2E))

    # The terms of dG nearly cancel, so it is summed as a high and a low bf16 part.
    tma.wait_for_stores(1)
    put_parts((k.D[0], v.Spare), dG - own)
    selector = up_to(filled(TWO_ONES), i - 1, words)
    dW = readers(Entering.load(COLUMNS)[None, :] + zeros(), words) - own
    return wait(wgmma(selector, v.Spare, wgmma(selector, k.D[0], dW)))


@gluon.jit
def _select(first: gl.tensor, x: gl.tuple, y: gl.tuple) -> gl.tuple:
    chosen = ()
    for n in gl.static_range(len(x)):
        chosen += (select(first, x[n], y[n]),)
    return chosen


@gluon.jit
def harsh_gradients(
    k: Keys,
    v: Values,
    through: gl.tensor,
    outputs: gl.tuple,
    at: gl.tuple,
    careful: gl.tensor,
    i: gl.tensor,
    words: Words | None,
) -> gl.tensor:
    """Send dr, dk, da and db from the raw tiles, and return dlog_w, transposed.

    `through` is what every token's decay gains from the state that passes through.
    """
    (dr, dk, da, db), dW = outputs, through[:, None] + zeros()
    staging = as_dtype(v.Inv, k.raw[0].dtype), as_dtype(v.Spare, k.raw[0].dtype)
    # The pairs r k and a b take the states' terms, and r b and a k follow. A careful chunk then takes all four again,
    # for the scores' low parts. Its terms cancel, so each gradient's sum waits in the stash in float32.
    for n in tl.range(gl.where(careful, 8, 4), disable_licm=True):
        is_r, is_k = n % 2 == 0, n % 4 % 3 == 0
        pair, y, z = harsh_pair(k.W, k.raw, is_r, is_k), _select(is_r, v.dO, v.dX), _select(is_k, v.V, v.U)
        levels = join_chunk(pair)[2]
        tma.wait_for_stores()
        dP = wait(wgmma_sum(y, z, True))
        if n >= 4:
            dP -= unpack(pack(dP))
        put(v.Spare, up_to(dP, i - n % 2, words))
        publish()
        dqueries, dkeys = zeros(), zeros()
        if n < 2:
            dqueries, dkeys = wait((wgmma_sum(k.S, y, True), wgmma_sum(k.D, z, True)))
        whole = Blocks(reader_columns(dqueries, words), writer_columns(dkeys, words), zeros())
        dqueries, dkeys, dlog_w = pair_gradients(pair, levels, whole, v.Spare)[:3]
        dW += dlog_w
        if careful:
            query_slot, key_slot = n % 2, gl.where(is_k, 2, 3)
            if n >= 2:
                dqueries, dkeys = dqueries + stashed(query_slot, False), dkeys + stashed(key_slot, False)
            stash(query_slot, dqueries)
            stash(key_slot, dkeys)
        if ~careful | (n >= 6):
            gl.barrier()
            put(tr(staging[0]), dqueries)
            put(tr(staging[1]), dkeys)
            publish()
            targets = either(is_r, dr, da), either(is_k, dk, db)
            if careful | (n < 2):
                tma.store(targets, staging, at)
            else:
                tma.add(targets, staging, at)
    tma.wait_for_stores()
    return dW


@gluon.jit
def transposed(x: gl.tensor, scratch: Tile) -> gl.tensor:
    put(tr(scratch), x)
    publish()
    return get(scratch)
