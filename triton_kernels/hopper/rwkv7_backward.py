"""RWKV7's backward pass on Hopper: the forward kernel's walk in reverse, with all six gradients fused in.

Tiles travel in three groups: `keys` = (R, K, A, B), `values` = (V, U, dO, Inv, St) and `work` = (Dt, dX, Spare).
Each gradient leaves through a tile that is dead by then.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..decay import beside, is_query, sibling
from ..packing import document
from .decay import (
    LOG2E,
    get_parts,
    level_factor,
    log2_decay,
    log2_running_and_total,
    own_factor,
    parts,
    prepare,
    put_parts,
    start_sums,
)
from .packing import delete_masked, has_resets, load_words, on_from, present, readers, up_to, writers
from .rwkv7_forward import harsh_scores, state_pointers
from .tiles import (
    COLUMNS,
    SIZE,
    Tile,
    band,
    column_index,
    done,
    drain,
    fetch,
    get,
    left,
    more,
    new_barrier,
    ones,
    product,
    publish,
    put,
    reclaim,
    row_index,
    send,
    start,
    tile,
    tr,
    zeros,
)


@gluon.jit
def solve(scores: gl.tuple, dU: gl.tensor, dV: gl.tensor, values: gl.tuple, work: gl.tuple):
    """From the state's share of dU and dV, leave dX in its tile and return dV but for its last term."""
    rb, rk = scores
    _, _, dO, Inv, _ = values
    _, dX, Spare = work
    dU, dV, _, _ = done((more(rb, dO, dU), more(rk, dO, dV), rb, rk))
    put(Spare, dU)
    publish()
    put(dX, product(tr(Inv), Spare))
    publish()
    return dV


@gluon.jit
def accumulate(z: gl.tensor, m1: gl.tensor, q1: Tile, m2: gl.tensor, q2: Tile):
    return done((more(m2, q2, more(m1, q1, z)), m1, m2))[0]


@gluon.jit
def key_gradient(y: Tile, keys: gl.tuple, values: gl.tuple, work: gl.tuple, i: gl.tensor, word: gl.tensor | None):
    """dK from y = V, or dB from y = U, in a mild chunk."""
    m1, m2, z = done((start(y, tr(values[2])), start(y, tr(work[1])), start(y, work[0])))
    return accumulate(writers(z, word), on_from(m1, i, word), keys[0], on_from(m2, i + 1, word), keys[2])


@gluon.jit
def query_terms(y: Tile, values: gl.tuple, last: gl.tensor, word: gl.tensor | None):
    """The operands of dR from y = dO, or of dA from y = dX, in a mild chunk."""
    V, U, _, _, St = values
    m1, m2, z = done((start(y, tr(V)), start(y, tr(U)), start(y, St)))
    return readers(z, word), up_to(m1, last, word), up_to(m2, last, word)


@gluon.jit
def harsh_gradient(
    n: gl.tensor, dW: gl.tensor, W: gl.tuple, keys: gl.tuple, values: gl.tuple, work: gl.tuple, i: gl.tensor,
    word: gl.tensor | None,
):  # fmt: skip
    """dk, db, dr or da, for n = 0 to 3, and dW with its share added. One loop serves all, to compile sooner."""
    R, K, A, B = keys
    V, U, dO, Q, St = values
    Dt, dX, P = work
    first, last = (i * 0 - 1, i * 0 + SIZE - 1) if word is None else document(word)
    is_key, is_r = n < 2, n == 2
    if is_key:
        x, y, state, p1, p2, q1, q2 = K, V, Dt, dO, dX, R, A
        low1, low2, high, has_state = i, i + 1, last, last == SIZE - 1
    else:
        x, y, state, p1, p2, q1, q2 = R, dO, St, V, U, K, B
        low1, low2, high, has_state = first, first, i - (n - 2), first < 0
    if n == 1:
        x, y = B, U
    if n == 3:
        x, y = A, dX
    m1, m2, z = done((start(y, tr(p1)), start(y, tr(p2)), start(y, state)))
    m1, m2, z = band(m1, low1, high), band(m2, low2, high), gl.where(has_state, z, 0.0)

    gradient = zeros()
    reclaim()
    for level in tl.range(8, disable_licm=True):  # the state's level comes first, and has no pairs
        half = SIZE >> level
        factor = level_factor(W, i, half, is_query(i + gl.where(is_key, 0, SIZE), half))
        r_factor = factor * own_factor(W, half)
        put(P, get(q1) * gl.where(is_key, r_factor, factor))
        put(Q, get(q2) * factor)
        factor = gl.where(is_r, r_factor, factor)
        publish()
        pairs = sibling(i, half)
        z = accumulate(z, band(m1, *pairs), P, band(m2, *pairs), Q) * factor
        gradient += z
        put(P, z * get(x))
        publish()
        spanned = beside(i, half, is_key)
        selector = ones(gl.where(is_r & (half > 0), i, spanned[0]), spanned[1])
        dW = done((more(selector, P, dW), selector))[0]
        z = zeros()
    return gradient, dW


@gluon.jit
def harsh_chunk(
    dstate: gl.tensor, W: gl.tuple, keys: gl.tuple, values: gl.tuple, work: gl.tuple, outputs: gl.tuple,
    at: gl.tuple, i: gl.tensor, word: gl.tensor | None, flags: gl.tensor | None,
):  # fmt: skip
    R, K, A, B = keys
    V, U, dO, Inv, St = values
    Dt, dX, Spare = work
    dr, _, dk, dv, da, db = outputs
    reclaim()
    put(Dt, dstate)
    _, ak, rb, rk = harsh_scores(keys, W, dX, Spare, i, True)
    factor = writers(level_factor(W, i, SIZE, False), word)
    dU, dV = product(left(get(B) * factor), tr(Dt)), product(left(get(K) * factor), tr(Dt))
    dV = solve((on_from(rb, i, word), on_from(rk, i, word)), dU, dV, values, work)

    dstate = gl.where(has_resets(flags), 0.0, dstate * gl.exp2(log2_decay(W, None, None)))
    dW = readers(zeros() + gl.sum(get(St) * dstate, 0)[None, :], word)
    factor = readers(level_factor(W, i, SIZE, True), word)
    put(Inv, get(A) * factor)
    put(Spare, get(R) * factor * own_factor(W, SIZE))
    publish()
    ak = on_from(ak, i + 1, word)
    dstate, dV, _ = done((more(tr(dX), Inv, more(tr(dO), Spare, dstate)), more(ak, dX, dV), ak))
    send(dv, at, Spare, dV)

    for n in tl.range(4, disable_licm=True):
        gradient, dW = harsh_gradient(n, dW, W, keys, values, work, i, word)
        put(Spare, gradient)
        publish()
        for m in gl.static_range(4):
            if n == m:
                tma.async_store((dk, db, dr, da)[m], at, Spare)
    reclaim()
    return dstate, dW


@gluon.jit
def rwkv7_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    packing_ptr: gl.tensor | None,
    saved: gl.tuple,  # descriptors of each chunk's S', Inv and U
    dout: tma.tensor_descriptor,
    dstate_ptr: gl.tensor,  # of the final state on entry, of the initial state on exit
    outputs: gl.tuple,  # descriptors of the inputs' gradients
    chunks: gl.tensor,
    zero: gl.tensor,  # as in the forward kernel
    H: gl.constexpr,
):
    r, log_w, k, v, a, b = inputs
    dr, dlog_w, dk, dv, da, db = outputs
    dstate = gl.load(state_pointers(dstate_ptr))
    row, column = gl.program_id(0) // H, gl.program_id(0) % H * SIZE
    Wraw, R, K, A, B = tile(log_w.dtype), tile(), tile(), tile(), tile()
    V, U, dO, Inv, St = tile(), tile(), tile(), tile(), tile()
    dWout, dX = tile(log_w.dtype), tile()
    Dt, Spare = parts(dWout) if log_w.dtype == gl.float32 else (tile(), dWout)
    Entering = gl.allocate_shared_memory(gl.float32, [SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    W, keys, values, work = parts(Wraw), (R, K, A, B), (V, U, dO, Inv, St), (Dt, dX, Spare)
    key_sources, key_tiles = (log_w, r, k, a, b), (Wraw, R, K, A, B)
    value_sources = (v, saved[2], dout, saved[1], saved[0])
    ready = new_barrier(2)
    fetch(key_sources, key_tiles, (row, (chunks - 1) * SIZE, column), ready, True)
    fetch(value_sources, values, (row, (chunks - 1) * SIZE, column), ready, True)
    if packing_ptr is not None:
        packing_ptr += row.to(gl.int64) * chunks * SIZE
        coming = load_words(packing_ptr, chunks - 1, chunks)

    for step in tl.range(chunks, disable_licm=True):
        chunk, z = chunks - 1 - step, zero * step
        i, at, earlier = row_index() + z, (row, chunk * SIZE, column), (row, (chunk - 1) * SIZE, column)
        word, flags = None, None
        if packing_ptr is not None:
            word, flags = coming
            coming = load_words(packing_ptr, chunk - 1, chunks)
        mbarrier.wait(ready, step & 1)
        delete_masked((Wraw, R, K, A, B, V, dO), word, flags)

        if prepare(Wraw, W):
            dstate, dW = harsh_chunk(dstate, W, keys, values, work, outputs, at, i, word, flags)
            fetch(key_sources, key_tiles, earlier, ready, chunk > 0)
            fetch(value_sources, values, earlier, ready, chunk > 0)
        else:
            G, total = log2_running_and_total(W, i)
            dstate *= gl.exp2(total)
            growth = gl.exp2(-G)
            put(B, get(B) * growth)
            put(K, get(K) * growth)
            put(R, get(R) * gl.exp2(G))
            put(A, get(A) * gl.exp2(G - get_parts(W) * LOG2E))
            reclaim()
            put(Dt, dstate)
            publish()

            rb, rk, ak = done((start(B, tr(R)), start(K, tr(R)), start(K, tr(A))))
            dU, dV = start(B, tr(Dt)), start(K, tr(Dt))
            rb, rk, ak = on_from(rb, i, word), on_from(rk, i, word), on_from(ak, i + 1, word)
            dU, dV = done((dU, dV))
            dV = solve((rb, rk), writers(dU, word), writers(dV, word), values, work)
            reading = R, A
            if has_resets(flags):
                put(Spare, readers(get(R), word))
                put(Inv, readers(get(A), word))
                publish()
                reading, dstate = (Spare, Inv), zeros()
            dstate, dV, _ = done((more(tr(dX), reading[1], more(tr(dO), reading[0], dstate)), more(ak, dX, dV), ak))
            send(dv, at, Inv, dV)
            Entering.store(gl.sum(get(St) * dstate, 0))

            # G is recomputed for each pair of gradients, to save 32 registers.
            dK = key_gradient(V, keys, values, work, i + z, word)
            dG = gl.fma(get(K), dK, z.to(gl.float32))  # a plain product is deferred, which keeps dK alive
            growth = gl.exp2(-log2_decay(W, None, i + z * 2))
            send(dk, at, Spare, dK * growth)
            dB = key_gradient(U, keys, values, work, i + z * 3, word)
            dG += get(B) * dB
            send(db, at, Dt, dB * growth)

            dR, m1, m2 = query_terms(dO, values, i + z * 4, word)
            dR = accumulate(dR, m1, K, m2, B)
            dG -= get(R) * dR
            G = log2_decay(W, None, i + z * 5)
            reclaim()
            send(dr, at, Spare, dR * gl.exp2(G))
            dA, m1, m2 = query_terms(dX, values, i - 1 + z * 6, word)
            fetch(value_sources, values, earlier, ready, chunk > 0)
            dA = accumulate(dA, m1, K, m2, B)
            own = get(A) * dA
            reclaim()
            send(da, at, dX, dA * gl.exp2(G - get_parts(W) * LOG2E))
            fetch(key_sources, key_tiles, earlier, ready, chunk > 0)

            # The terms of dG nearly cancel, so it is summed as a high and a low bf16 part.
            put_parts((Dt, Spare), dG - own)
            selector = up_to((zeros() + 1.0).to(gl.bfloat16), i - 1 + z * 7, word)
            dW = readers(Entering.load(COLUMNS)[None, :], word) - own
            dW = done((more(selector, Spare, more(selector, Dt, dW)), selector))[0]
        send(dlog_w, at, dWout, present(dW, word))

    drain((Wraw, R, K, A, B, V, U, dO, Inv, St, dWout, dX))
    gl.store(state_pointers(dstate_ptr), dstate)
