"""RWKV7's forward pass on Hopper, for bf16 and K = V = 64. ../rwkv7.py gives the formulas and their letters.

One program is one warpgroup that walks one head through time. To save registers, the scores wait in tiles that are
needed only later: A B' in L, A K' in X, R B' in U and R K' in Inv. As in the portable kernel, a harsh chunk decays
the state before its update, and a mild one after.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..decay import LOG2E, is_query, sibling
from .copies import addresses, chunk_at, fetch, load_state, new_barrier, reclaim, send, store, store_state
from .decay import chunk_decay, get_parts, level_factor, log_w_tiles, own_factor, prepare, start_sums
from .packing import Words, carried, delete_masked, load_words, readers, tr_writers, up_to
from .tiles import (
    SIZE,
    Tile,
    allocate,
    band,
    done,
    filled,
    get,
    load,
    more,
    pack,
    product,
    publish,
    put,
    row_index,
    start,
    tiles,
    tr,
)
from .triangular import invert


@gluon.jit
def mild_operands(G: gl.tensor, W: gl.tuple, raw: gl.tuple) -> gl.tuple:
    """R, K, A and B, packed, from the running sum of log_w."""
    r, k, a, b = raw
    G *= LOG2E
    growth = gl.exp2(-G)
    B, K = pack(get(b) * growth), pack(get(k) * growth)
    return pack(get(r) * gl.exp2(G)), K, pack(get(a) * gl.exp2(G - get_parts(W) * LOG2E)), B


@gluon.jit
def harsh_scores(W: gl.tuple, raw: gl.tuple, P: Tile, Q: Tile, i: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    """A B', A K', R B' and R K', or their transposes, level by level through P and Q. Valid where causal."""
    r, k, a, b = raw
    ab, ak, rb, rk = filled(0), filled(0), filled(0), filled(0)
    for level in tl.range(7, disable_licm=True):
        half = SIZE // 2 >> level
        factor = level_factor(W, i, half, is_query(i, half))
        B, K, A = pack(get(b) * factor), pack(get(k) * factor), pack(get(a) * factor)
        R = pack(get(r) * factor * own_factor(W, half))
        put(P, A if TRANSPOSED else B)
        put(Q, R if TRANSPOSED else K)
        publish()
        x, y = (B, K) if TRANSPOSED else (A, R)
        low, high = sibling(i, half)
        xp, xq = done((start(x, tr(P)), start(x, tr(Q))))
        xp, xq = band(xp, low, high), band(xq, low, high)
        yp, yq = done((start(y, tr(P)), start(y, tr(Q))))
        yp, yq = band(yp, low, high), band(yq, low, high)
        ab |= xp
        ak |= yp if TRANSPOSED else xq
        rb |= xq if TRANSPOSED else yp
        rk |= yq
    return ab, ak, rb, rk


@gluon.jit
def put_causal(tiles: gl.tuple, scores: gl.tuple, last: gl.tensor, words: Words | None) -> None:
    for n in gl.static_range(len(tiles)):
        put(tiles[n], up_to(scores[n], last, words))


@gluon.jit
def rwkv7_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    outputs: gl.tuple,  # descriptors of the output and, for the backward pass, of each chunk's S, Inv and U
    packing_ptr: gl.tensor | None,
    initial_ptr: gl.tensor | None,
    final_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    arrays = addresses(inputs + outputs, "rwkv7_forward")
    r, log_w, k, v, a, b, out = arrays[:7]
    state = load_state(initial_ptr)
    memory = allocate()
    Wraw, W = log_w_tiles(memory, inputs[1].dtype)
    raw = tiles(memory, 2, 4)
    V, K, B, S, Inv, L, X, U = tiles(memory, 6, 8)
    key_sources, key_tiles = (log_w, r, k, a, b), (Wraw,) + raw
    keys_ready, v_ready = new_barrier(), new_barrier()
    fetch(key_sources, key_tiles, chunk_at(0, H), keys_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, 0, chunks, H)

    for chunk in tl.range(chunks, disable_licm=True):
        i, at, words = row_index(), chunk_at(chunk, H), None
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk + 1, chunks, H)
        fetch((v,), (V,), at, v_ready, True)
        mbarrier.wait(keys_ready, chunk & 1)
        delete_masked(key_tiles, words)

        harsh = prepare(Wraw, W)
        reclaim(1)
        put(S, state)
        if harsh:
            scores = harsh_scores(W, raw, B, K, i, False)
            reclaim()
            put_causal((L, X), scores[:2], i - 1, words)
            put_causal((U, Inv), scores[2:], i, words)
            decay, factor = chunk_decay(W), level_factor(W, i, SIZE, False)
            put(K, get(raw[1]) * factor)
            put(B, get(raw[3]) * factor)
            factor = level_factor(W, i, SIZE, True)
            R, A = pack(get(raw[0]) * factor * own_factor(W, SIZE)), pack(get(raw[2]) * factor)
            fetch(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < chunks)
        else:
            G = start_sums(None, i, W)
            decay = chunk_decay(W)
            R, k_packed, A, b_packed = mild_operands(done((G,))[0], W, raw)
            put(K, k_packed)
            put(B, b_packed)
            publish()
            fetch(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < chunks)
            reclaim()
            put_causal((L, X), done((start(A, tr(B)), start(A, tr(K)))), i - 1, words)
            put_causal((U, Inv), done((start(R, tr(B)), start(R, tr(K)))), i, words)
        publish()
        state *= carried(gl.where(harsh, decay, 1.0), words)[:, None]

        mbarrier.wait(v_ready, chunk & 1)
        delete_masked((V,), words)
        x, y = more(X, V, start(readers(A, words), S)), more(Inv, V, start(readers(R, words), S))
        x, y, state = done((x, y, more(tr_writers(K, words), V, state)))
        put(X, x)
        rb = load(U)
        put(U, product(invert(L, Inv, i), X))
        publish()
        y, state = more(rb, U, y), more(tr_writers(B, words), U, state)
        if len(outputs) > 1:
            store(arrays[7:], (S, Inv, U), at)
        y, state = done((y, state))
        send(out, at, L, y)
        state *= gl.where(harsh, 1.0, decay)[:, None]

    reclaim()
    store_state(final_ptr, state)
