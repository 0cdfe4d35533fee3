"""RWKV7's forward pass on Hopper, for bf16 and K = V = 64. ../rwkv7.py gives the formulas and their letters.

One program is one warpgroup that walks one head through time. It stays within 14 tiles of shared memory, so
that two programs share a multiprocessor and hide each other's waits. The state is held transposed, [V, K],
so that decay scales its columns.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..decay import is_query, sibling
from ..packing import reads_state, writes_state
from .decay import LOG2E, get_parts, level_factor, log2_decay, log2_running_and_total, own_factor, parts, prepare
from .packing import delete_masked, has_resets, load_words, up_to
from .tiles import (
    SIZE,
    Tile,
    band,
    column_index,
    done,
    drain,
    fetch,
    get,
    keep_rows,
    left,
    more,
    new_barrier,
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
def state_pointers(state_ptr: gl.tensor):
    return state_ptr + gl.program_id(0).to(gl.int64) * (SIZE * SIZE) + (column_index() * SIZE + row_index())


@gluon.jit
def harsh_scores(raw: gl.tuple, W: gl.tuple, P: Tile, Q: Tile, i: gl.tensor, TRANSPOSED: gl.constexpr):
    """A B', A K', R B' and R K', or their transposes, level by level. Valid in the causal triangle only."""
    Rraw, Kraw, Araw, Braw = raw
    ab, ak, rb, rk = left(zeros()), left(zeros()), left(zeros()), left(zeros())
    for level in tl.range(7, disable_licm=True):
        half = SIZE // 2 >> level
        factor = level_factor(W, i, half, is_query(i, half))
        B, K, A = get(Braw) * factor, get(Kraw) * factor, get(Araw) * factor
        R = get(Rraw) * factor * own_factor(W, half)
        put(P, A if TRANSPOSED else B)
        put(Q, R if TRANSPOSED else K)
        x, y = left(B if TRANSPOSED else A), left(K if TRANSPOSED else R)
        publish()
        low, high = sibling(i, half)
        xp, xq, _ = done((start(x, tr(P)), start(x, tr(Q)), x))
        xp, xq = band(xp, low, high), band(xq, low, high)
        yp, yq, _ = done((start(y, tr(P)), start(y, tr(Q)), y))
        yp, yq = band(yp, low, high), band(yq, low, high)
        ab += xp
        ak += yp if TRANSPOSED else xq
        rb += xq if TRANSPOSED else yp
        rk += yq
    return ab, ak, rb, rk


@gluon.jit
def absorb(
    scores: gl.tuple, A: gl.tensor, R: gl.tensor, state: gl.tensor, tiles: gl.tuple, word: gl.tensor | None,
    flags: gl.tensor | None,
):  # fmt: skip
    """All that does not depend on U. Returns the output and the state so far, and leaves U = Inv X to solve."""
    ab, ak, rb, rk = scores
    V, K, B, St, L, X = tiles
    put(L, ab)
    if word is not None:
        last_column = gl.where(reads_state(word), SIZE, -1)
        A, R = band(A, None, last_column), band(R, None, last_column)
        if has_resets(flags):
            keep_rows((B, K), writes_state(word, SIZE))
            state = zeros()
    delete_masked((V,), word, flags)
    x, y = more(ak, V, start(A, tr(St))), more(rk, V, start(R, tr(St)))
    x, y, state, _, _, _, _ = done((x, y, more(tr(V), K, state), A, R, ak, rk))
    put(X, x)
    put(K, rb)
    return y, state


@gluon.jit
def invert(L: Tile, Inv: Tile, i: gl.tensor):
    """Leave (I - L)^-1 in Inv, by doubling the inverted diagonal blocks."""
    j = column_index()
    inverse = gl.where(i == j, 1.0, gl.where(i ^ 1 == j, get(L), 0.0))
    for level in gl.static_range(1, 6):
        put(Inv, inverse)
        publish()
        low, high = sibling(i, 1 << level)
        coupling = band(product(left(inverse), L), low, high)
        inverse = done((more(coupling, Inv, inverse), coupling))[0]
    put(Inv, inverse)
    publish()


@gluon.jit
def rwkv7_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    packing_ptr: gl.tensor | None,
    state_ptr: gl.tensor,  # initial on entry, final on exit
    out: tma.tensor_descriptor,
    saved: gl.tuple | None,  # descriptors of each chunk's S', Inv and U, for the backward pass
    chunks: gl.tensor,
    zero: gl.tensor,  # mixed into the row index, so that masks are recomputed rather than held in registers
    H: gl.constexpr,
):
    r, log_w, k, v, a, b = inputs
    row, column = gl.program_id(0) // H, gl.program_id(0) % H * SIZE
    state = gl.load(state_pointers(state_ptr))
    Wraw, Rraw, Kraw, Araw, Braw = tile(log_w.dtype), tile(), tile(), tile(), tile()
    V, K, B, St, Inv, L, X, U = tile(), tile(), tile(), tile(), tile(), tile(), tile(), tile()
    W, sources, raw = parts(Wraw), (log_w, r, k, a, b), (Wraw, Rraw, Kraw, Araw, Braw)
    raw_ready, v_ready = new_barrier(), new_barrier()
    fetch(sources, raw, (row, 0, column), raw_ready, True)
    if packing_ptr is not None:
        packing_ptr += row.to(gl.int64) * chunks * SIZE
        coming = load_words(packing_ptr, 0, chunks)

    for chunk in tl.range(chunks, disable_licm=True):
        i, at = row_index() + zero * chunk, (row, chunk * SIZE, column)
        word, flags = None, None
        if packing_ptr is not None:
            word, flags = coming
            coming = load_words(packing_ptr, chunk + 1, chunks)
        gl.barrier()
        fetch((v,), (V,), at, v_ready, True)
        mbarrier.wait(raw_ready, chunk & 1)
        delete_masked(raw, word, flags)

        if prepare(Wraw, W):
            ab, ak, rb, rk = harsh_scores(raw[1:], W, B, K, i, False)
            ab, ak, rb, rk = up_to(ab, i - 1, word), up_to(ak, i - 1, word), up_to(rb, i, word), up_to(rk, i, word)
            factor = level_factor(W, i, SIZE, False)
            put(B, get(Braw) * factor)
            put(K, get(Kraw) * factor)
            factor = level_factor(W, i, SIZE, True)
            A, R = left(get(Araw) * factor), left(get(Rraw) * factor * own_factor(W, SIZE))
            reclaim()
            put(St, state)
            state *= gl.exp2(log2_decay(W, None, None))
            decay_after = zeros() + 1.0
            publish()
            fetch(sources, raw, (row, at[1] + SIZE, column), raw_ready, chunk + 1 < chunks)
            mbarrier.wait(v_ready, chunk & 1)
            y, state = absorb((ab, ak, rb, rk), A, R, state, (V, K, B, St, L, X), word, flags)
        else:
            G, total = log2_running_and_total(W, i)
            decay_after, growth = gl.exp2(total), gl.exp2(-G)
            put(B, get(Braw) * growth)
            put(K, get(Kraw) * growth)
            A, R = left(get(Araw) * gl.exp2(G - get_parts(W) * LOG2E)), left(get(Rraw) * gl.exp2(G))
            reclaim()
            put(St, state)
            publish()
            fetch(sources, raw, (row, at[1] + SIZE, column), raw_ready, chunk + 1 < chunks)
            scores = done((start(A, tr(B)), start(A, tr(K))))
            ab, ak = up_to(scores[0], i - 1, word), up_to(scores[1], i - 1, word)
            scores = done((start(R, tr(B)), start(R, tr(K))))
            rb, rk = up_to(scores[0], i, word), up_to(scores[1], i, word)
            mbarrier.wait(v_ready, chunk & 1)
            y, state = absorb((ab, ak, rb, rk), A, R, state, (V, K, B, St, L, X), word, flags)

        invert(L, Inv, i)
        put(U, product(Inv, X))
        publish()
        if saved is not None:
            for n in gl.static_range(3):
                tma.async_store(saved[n], at, (St, Inv, U)[n])
        y, state = done((more(K, U, y), more(tr(U), B, state)))
        send(out, at, L, y)
        state *= decay_after

    drain((Wraw, Rraw, Kraw, Araw, Braw, V, K, B, St, Inv, L, X, U))
    gl.store(state_pointers(state_ptr), state)
