"""RWKV7's backward pass on Hopper: the forward kernel's walk in reverse, with all six gradients fused in.

../rwkv7.py and ../rwkv7_gradients.py give the formulas. Each gradient leaves through a tile that is dead by then.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..decay import LOG2E
from ..stretches import stretch
from .copies import (
    add,
    addresses,
    chunk_at,
    fetch,
    load_state,
    new_barrier,
    prefetch,
    reclaim,
    send,
    store,
    store_state,
)
from .decay import chunk_decay, is_harsh, log_w_tiles, put_parts, split, start_running_sum
from .levels import Blocks, gradients, join_chunk
from .packing import (
    Words,
    carried,
    delete_masked,
    load_words,
    on_from,
    present,
    reader_columns,
    readers,
    up_to,
    writer_columns,
    writers,
)
from .rwkv7_forward import harsh_operands, harsh_pair, mild_operands
from .tiles import (
    COLUMNS,
    SIZE,
    TWO_ONES,
    Tile,
    allocate,
    allocate_vector,
    done,
    either,
    filled,
    get,
    load,
    more,
    now,
    pack,
    product,
    publish,
    put,
    row_index,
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
def harsh_chunk(
    t: Tiles, dstate_ptr: gl.tensor, outputs: gl.tuple, at: gl.tuple, i: gl.tensor, words: Words | None
) -> gl.tuple:
    """Send all gradients but dlog_w. Return dlog_w, transposed. dS waits in global memory, out of the way."""
    (dr, _, dk, dv, da, db), raw = outputs, (t.R, t.K, t.A, t.B)
    (rk, rb, ak), (R, B, A, K) = harsh_operands(t.W, raw, (t.dX, t.Spare), 1)
    put(tr(t.dX), K)
    put(tr(t.Spare), B)
    publish()
    dstate = load_state(dstate_ptr) * carried(chunk_decay(t.W), words)[:, None]
    dW = gl.sum(get(t.S) * dstate, 1)[:, None] + zeros()
    dV = solve(t, load(t.dX), load(t.Spare), (rb, rk, ak), i, words)
    dV, dstate = done((dV, more(reader_columns(A, words), t.dX, more(reader_columns(R, words), t.dO, dstate))))
    store_state(dstate_ptr, dstate)
    send(dv, at, t.Inv, dV)

    # The pairs r k and a b take the states' terms. The pairs r b and a k add to what those have sent.
    for n in tl.range(4, disable_licm=True):
        is_r, is_k = n % 2 == 0, n % 3 == 0
        pair, y, z = harsh_pair(t.W, raw, is_r, is_k), either(is_r, t.dO, t.dX), either(is_k, t.V, t.U)
        levels = join_chunk(pair)[2]
        reclaim()
        put(t.Spare, up_to(product(y, tr(z)), i - n % 2, words))
        publish()
        dqueries, dkeys = zeros(), zeros()
        if n < 2:
            dqueries, dkeys = done((start(t.S, tr(y)), start(t.D, tr(z))))
        whole = Blocks(reader_columns(dqueries, words), writer_columns(dkeys, words), zeros())
        dqueries, dkeys, share = gradients(pair, levels, whole, t.Spare)[:3]
        dW += share
        gl.barrier()
        put(tr(t.Inv), dqueries)
        put(tr(t.Spare), dkeys)
        publish()
        targets = gl.where(is_r, dr, da), gl.where(is_k, dk, db)
        if n < 2:
            store(targets, (t.Inv, t.Spare), at)
        else:
            add(targets, (t.Inv, t.Spare), at)
    reclaim()
    return dW


@gluon.jit
def rwkv7_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S, Inv and U
    results: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptr: gl.tensor | None,
    dfinal_ptr: gl.tensor | None,
    dinitial_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    arrays = addresses(inputs + residuals + results, "rwkv7_backward")
    (r, log_w, k, v, a, b), outputs = arrays[:6], arrays[10:]
    dr, dlog_w, dk, dv, da, db = outputs
    dstate = load_state(dfinal_ptr)
    memory = allocate()
    Wraw, W = log_w_tiles(memory, inputs[1].dtype, 0)
    D, Spare, dX, R, K, A, B, V, U, dO, Inv, S = tiles(memory, 2, 12)
    dWout = tile(memory, 2, gl.float32) if inputs[1].dtype == gl.float32 else Spare
    Entering = allocate_vector()  # what the incoming state adds to dlog_w
    t = Tiles(W, R, K, A, B, V, U, dO, Inv, S, D, dX, Spare)
    key_sources, key_tiles, keys_ready = (log_w, r, k, a, b), (Wraw, R, K, A, B), new_barrier()
    value_sources, value_tiles, values_ready = (v,) + arrays[6:10], (V, dO, S, Inv, U), new_barrier()
    first, stop = stretch(chunks, SIZE)
    fetch(key_sources, key_tiles, chunk_at(stop - 1, H), keys_ready, True)
    fetch(value_sources, value_tiles, chunk_at(stop - 1, H), values_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, stop - 1, chunks, H)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, words = stop - 1 - step, None
        i, at, earlier = row_index(), chunk_at(chunk, H), chunk_at(chunk - 1, H)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)

        split(Wraw, W)
        if is_harsh(W):
            mbarrier.wait(values_ready, step & 1)
            delete_masked((V, dO), words)
            reclaim()
            put(D, dstate)
            store_state(dinitial_ptr, dstate)
            dW = harsh_chunk(t, dinitial_ptr, outputs, at, i, words)
            dstate = load_state(dinitial_ptr)
            fetch(key_sources, key_tiles, earlier, keys_ready, chunk > first)
            fetch(value_sources, value_tiles, earlier, values_ready, chunk > first)
            put(tr(dWout), dW)
            publish()
            dW = get(dWout)
        else:
            G = start_running_sum(i, t.W)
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
            dV, dstate = done(
                (dV, more(reader_columns(tr(A), words), dX, more(reader_columns(tr(R), words), dO, dstate)))
            )

            # While one gradient is scaled and sent, the tensor cores form the next one's scores.
            coming_scores = start_scores(V, dO, dX)
            send(dv, at, Inv, dV)
            Entering.store(gl.sum(get(S) * dstate, 1))
            dK = start_key_gradient(t, V, coming_scores, i, words)
            dK, G = done((dK, start_running_sum(i, t.W)))  # G is recomputed, to save 32 registers
            coming_scores = start_scores(U, dO, dX)
            growth = gl.exp2(G * -LOG2E)
            dG = now(get(K) * dK)
            send(dk, at, Spare, dK * growth)
            # Into L2, where they must last until the fetch: prefetching any earlier measured slower.
            prefetch(key_sources + value_sources, key_tiles + value_tiles, earlier, chunk > first)
            dB = done((start_key_gradient(t, U, coming_scores, i, words),))[0]
            coming_scores = start_scores(dO, V, U)
            dG = now(dG + get(B) * dB)
            send(db, at, D, dB * growth)
            dR = start_query_gradient(t, dO, coming_scores, i, words)
            dR, G = done((dR, start_running_sum(i, t.W)))
            G *= LOG2E
            dG = now(dG - get(R) * dR)
            reclaim(1)
            send(dr, at, Spare, dR * gl.exp2(G))
            coming_scores = start_scores(dX, V, U)
            dA = start_query_gradient(t, dX, coming_scores, i - 1, words)
            dA, G = done((dA, start_running_sum(i - 1, t.W)))
            a_packed = load(A)
            fetch(key_sources, key_tiles, earlier, keys_ready, chunk > first)
            fetch(value_sources, value_tiles, earlier, values_ready, chunk > first)
            own = unpack(a_packed) * dA
            send(da, at, dX, dA * gl.exp2(G * LOG2E))

            # The terms of dG nearly cancel, so it is summed as a high and a low bf16 part.
            reclaim(1)
            put_parts((D, Spare), dG - own)
            selector = up_to(filled(TWO_ONES), i - 1, words)
            dW = readers(Entering.load(COLUMNS)[None, :] + zeros(), words) - own
            dW = done((more(selector, Spare, more(selector, D, dW)),))[0]
        send(dlog_w, at, dWout, present(dW, words))

    reclaim()
    store_state(dinitial_ptr, dstate)
