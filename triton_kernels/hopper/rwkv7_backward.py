"""RWKV7's backward pass on Hopper: the forward kernel's walk in reverse, with all six gradients fused in.

../rwkv7.py and ../rwkv7_gradients.py give the formulas. Each gradient leaves through a tile that is dead by then.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..decay import LOG2E, beside, is_query, sibling
from ..packing import document
from .copies import addresses, chunk_at, fetch, load_state, new_barrier, prefetch, reclaim, send, store_state
from .decay import chunk_decay, get_parts, level_factor, log_w_tiles, own_factor, prepare, put_parts, start_sums
from .packing import Words, carried, delete_masked, load_words, on_from, present, readers, tr_readers, up_to, writers
from .rwkv7_forward import harsh_scores, mild_operands
from .tiles import (
    COLUMNS,
    SIZE,
    TWO_ONES,
    Tile,
    allocate,
    band,
    done,
    filled,
    get,
    load,
    more,
    now,
    ones,
    pack,
    publish,
    put,
    row_index,
    rows_where,
    start,
    tile,
    tiles,
    tr,
    unpack,
    zeros,
)


class Tiles(NamedTuple):
    W: gl.tuple
    R: Tile
    K: Tile
    A: Tile
    B: Tile
    V: Tile
    U: Tile
    dO: Tile
    Inv: Tile
    S: Tile
    D: Tile
    dX: Tile
    Spare: Tile
    Entering: gl.shared_memory_descriptor  # a vector: what the incoming state adds to dlog_w


@gluon.jit
def solve(t: Tiles, K: gl.tensor, B: gl.tensor, scores: gl.tuple, i: gl.tensor, words: Words | None) -> gl.tensor:
    """Leave dX in its tile, and start dV. `scores` are B R', K R' and K A'."""
    rb, rk, ak = scores
    dU = more(on_from(rb, i, words), t.dO, start(writers(B, words), t.D))
    dV = more(on_from(rk, i, words), t.dO, start(writers(K, words), t.D))
    put(t.Spare, done((dU,), 2)[0])
    publish()
    dX, dV = done((start(tr(t.Inv), t.Spare), dV))
    put(t.dX, dX)
    publish()
    return more(on_from(ak, i + 1, words), t.dX, dV)


@gluon.jit
def start_scores(y: Tile, p1: Tile, p2: Tile) -> gl.tuple:
    return start(y, tr(p1)), start(y, tr(p2))


@gluon.jit
def start_key_gradient(t: Tiles, y: Tile, scores: gl.tuple, i: gl.tensor, words: Words | None) -> gl.tensor:
    """dK from y = V, or dB from y = U, and the scores y dO' and y dX'."""
    m1, m2 = done(scores)
    m1, m2 = on_from(m1, i, words), on_from(m2, i + 1, words)
    return more(m2, t.A, more(m1, t.R, start(writers(y, words), tr(t.D))))


@gluon.jit
def start_query_gradient(t: Tiles, y: Tile, scores: gl.tuple, last: gl.tensor, words: Words | None) -> gl.tensor:
    """dR from y = dO, or dA from y = dX, and the scores y V' and y U'."""
    m1, m2 = done(scores)
    m1, m2 = up_to(m1, last, words), up_to(m2, last, words)
    return more(m2, t.B, more(m1, t.K, start(readers(y, words), tr(t.S))))


@gluon.jit
def harsh_gradient(t: Tiles, n: gl.tensor, dW: gl.tensor, i: gl.tensor, words: Words | None) -> gl.tuple:
    """dk, db, dr or da, for n = 0 to 3, and dW with its share added. One loop serves all, to compile sooner."""
    first, last = (i * 0 - 1, i * 0 + SIZE - 1) if words is None else document(words.rows)
    is_key, is_r = n < 2, n == 2
    if is_key:
        x, y, state, p1, p2, q1, q2 = t.K, t.V, t.D, t.dO, t.dX, t.R, t.A
        low1, low2, high, has_state = i, i + 1, last, last == SIZE - 1
    else:
        x, y, state, p1, p2, q1, q2 = t.R, t.dO, t.S, t.V, t.U, t.K, t.B
        low1, low2, high, has_state = first, first, i - (n - 2), first < 0
    if n == 1:
        x, y = t.B, t.U
    if n == 3:
        x, y = t.A, t.dX
    m1, m2 = done(start_scores(y, p1, p2))
    m1, m2 = band(m1, low1, high), band(m2, low2, high)

    gradient, P, Q = zeros(), t.Spare, t.Inv
    reclaim()
    for level in tl.range(8, disable_licm=True):  # the state's level comes first, and has no pairs
        half = SIZE >> level
        factor = level_factor(t.W, i, half, is_query(i + gl.where(is_key, 0, SIZE), half))
        put(Q, get(q2) * factor)
        r_factor = factor * own_factor(t.W, half)
        put(P, get(q1) * gl.where(is_key, r_factor, factor))
        factor = gl.where(is_r, r_factor, factor)
        publish()
        z, pairs = start(rows_where(has_state & (level == 0), load(y)), tr(state)), sibling(i, half)
        z = done((more(band(m2, *pairs), Q, more(band(m1, *pairs), P, z)),))[0] * factor
        gradient += z
        put(P, z * get(x))
        publish()
        spanned = beside(i, half, is_key)
        dW = done((more(ones(gl.where(is_r & (half > 0), i, spanned[0]), spanned[1]), P, dW),))[0]
    return gradient, dW


@gluon.jit
def harsh_chunk(
    t: Tiles, dstate: gl.tensor, outputs: gl.tuple, at: gl.tuple, i: gl.tensor, words: Words | None
) -> gl.tuple:
    dr, _, dk, dv, da, db = outputs
    reclaim()
    put(t.D, dstate)
    scores = harsh_scores(t.W, (t.R, t.K, t.A, t.B), t.dX, t.Spare, i, True)
    factor = level_factor(t.W, i, SIZE, False)
    dV = solve(t, pack(get(t.K) * factor), pack(get(t.B) * factor), (scores[2], scores[3], scores[1]), i, words)
    dV = pack(done((dV,))[0])

    dstate *= carried(chunk_decay(t.W), words)[:, None]
    t.Entering.store(gl.sum(get(t.S) * dstate, 1))
    factor = readers(level_factor(t.W, i, SIZE, True), words)
    put(t.Inv, get(t.A) * factor)
    put(t.Spare, get(t.R) * factor * own_factor(t.W, SIZE))
    publish()
    dstate = done((more(tr(t.Inv), t.dX, more(tr(t.Spare), t.dO, dstate)),))[0]
    send(dv, at, t.Spare, dV)

    dW = zeros() + t.Entering.load(COLUMNS)[None, :]
    for n in tl.range(4, disable_licm=True):
        gradient, dW = harsh_gradient(t, n, dW, i, words)
        send(gl.where(n < 2, gl.where(n == 0, dk, db), gl.where(n == 2, dr, da)), at, t.Spare, gradient)
    reclaim()
    return dstate, dW


@gluon.jit
def rwkv7_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S, Inv and U
    gradients: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptr: gl.tensor | None,
    dfinal_ptr: gl.tensor | None,
    dinitial_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    arrays = addresses(inputs + residuals + gradients, "rwkv7_backward")
    (r, log_w, k, v, a, b), outputs = arrays[:6], arrays[10:]
    dr, dlog_w, dk, dv, da, db = outputs
    dstate = load_state(dfinal_ptr)
    memory = allocate()
    Wraw, W = log_w_tiles(memory, inputs[1].dtype)
    D, Spare, dX, R, K, A, B, V, U, dO, Inv, S = tiles(memory, 2, 12)
    dWout = tile(memory, 2, gl.float32) if inputs[1].dtype == gl.float32 else Spare
    Entering = gl.allocate_shared_memory(gl.float32, [SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    t = Tiles(W, R, K, A, B, V, U, dO, Inv, S, D, dX, Spare, Entering)
    key_sources, key_tiles, keys_ready = (log_w, r, k, a, b), (Wraw, R, K, A, B), new_barrier()
    value_sources, value_tiles, values_ready = (v,) + arrays[6:10], (V, dO, S, Inv, U), new_barrier()
    fetch(key_sources, key_tiles, chunk_at(chunks - 1, H), keys_ready, True)
    fetch(value_sources, value_tiles, chunk_at(chunks - 1, H), values_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, chunks - 1, chunks, H)

    for step in tl.range(chunks, disable_licm=True):
        chunk, words = chunks - 1 - step, None
        i, at, earlier = row_index(), chunk_at(chunk, H), chunk_at(chunk - 1, H)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)

        if prepare(Wraw, t.W):
            mbarrier.wait(values_ready, step & 1)
            delete_masked((V, dO), words)
            dstate, dW = harsh_chunk(t, dstate, outputs, at, i, words)
            fetch(key_sources, key_tiles, earlier, keys_ready, chunk > 0)
            fetch(value_sources, value_tiles, earlier, values_ready, chunk > 0)
        else:
            G = start_sums(None, i, t.W)
            dstate *= chunk_decay(t.W)[:, None]
            operands = mild_operands(done((G,))[0], t.W, (R, K, A, B))
            for n in gl.static_range(4):
                put((R, K, A, B)[n], operands[n])
            reclaim()
            put(D, dstate)
            publish()
            _, k_packed, _, b_packed = operands
            rb, rk, ak = done((start(b_packed, tr(R)), start(k_packed, tr(R)), start(k_packed, tr(A))))
            scores = pack(rb), pack(rk), pack(ak)
            dstate = carried(dstate, words)
            mbarrier.wait(values_ready, step & 1)
            delete_masked((V, dO), words)
            dV = solve(t, k_packed, b_packed, scores, i, words)
            dV, dstate = done((dV, more(tr_readers(A, words), dX, more(tr_readers(R, words), dO, dstate))))

            # While one gradient is scaled and sent, the tensor cores form the next one's scores.
            coming_scores = start_scores(V, dO, dX)
            send(dv, at, Inv, dV)
            Entering.store(gl.sum(get(S) * dstate, 1))
            dK = start_key_gradient(t, V, coming_scores, i, words)
            dK, G = done((dK, start_sums(None, i, t.W)))  # G is recomputed, to save 32 registers
            coming_scores = start_scores(U, dO, dX)
            growth = gl.exp2(G * -LOG2E)
            dG = now(get(K) * dK)
            send(dk, at, Spare, dK * growth)
            # Into L2, where they must last until the fetch: prefetching any earlier measured slower.
            prefetch(key_sources + value_sources, key_tiles + value_tiles, earlier, chunk > 0)
            dB = done((start_key_gradient(t, U, coming_scores, i, words),))[0]
            coming_scores = start_scores(dO, V, U)
            dG = now(dG + get(B) * dB)
            send(db, at, D, dB * growth)
            dR = start_query_gradient(t, dO, coming_scores, i, words)
            dR, G = done((dR, start_sums(None, i, t.W)))
            coming_scores = start_scores(dX, V, U)
            G *= LOG2E
            dG = now(dG - get(R) * dR)
            reclaim(1)
            send(dr, at, Spare, dR * gl.exp2(G))
            dA = start_query_gradient(t, dX, coming_scores, i - 1, words)
            factor, a_packed = now(gl.exp2(G - get_parts(t.W) * LOG2E)), load(A)
            dA = done((dA,))[0]
            fetch(key_sources, key_tiles, earlier, keys_ready, chunk > 0)
            fetch(value_sources, value_tiles, earlier, values_ready, chunk > 0)
            own = unpack(a_packed) * dA
            send(da, at, dX, dA * factor)

            # The terms of dG nearly cancel, so it is summed as a high and a low bf16 part.
            reclaim(1)
            put_parts((D, Spare), dG - own)
            selector = up_to(filled(TWO_ONES), i - 1, words)
            dW = readers(Entering.load(COLUMNS)[None, :] + zeros(), words) - own
            dW = done((more(selector, Spare, more(selector, D, dW)),))[0]
        send(dlog_w, at, dWout, present(dW, words))

    reclaim()
    store_state(dinitial_ptr, dstate)
