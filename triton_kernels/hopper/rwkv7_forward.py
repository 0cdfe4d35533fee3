"""RWKV7's forward pass on Hopper, for 16-bit heads up to 64 wide. ../rwkv_scan.py gives the formulas and letters.

One program is one warpgroup that walks one head through time. To save registers, the scores wait in tiles that are
needed only later: A B' in L, A K' in X, R B' in U and R K' in Inv. A harsh chunk decays the state before its update.
A mild one decays it after, since its K and B are k and b times exp(-G), with G the running sum of log_w.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .careful import AB, AK, RB, RK, fold, keep_low_parts, low, needs_care
from .copies import addresses, chunk_at, fetch, load_state, new_barrier, reclaim, send, store, store_state
from .decay import chunk_decay, is_harsh, log_w_tiles, split, start_running_sum
from .packing import Words, admit, carried, delete_masked, load_words, readers, up_to, writer_columns
from .parts import parts, put_all, put_parts, start_parts
from .relay import hand_over, take_over
from .rwkv7_operands import fine_scores, harsh_operands, mild_operands
from .sealing import seal
from .stash import allocate_stash
from .tiles import allocate, done, holding, load, more, product, publish, put, row_index, start, tiles, tr
from .triangular import invert


@gluon.jit
def put_causal(tiles: gl.tuple, found: gl.tuple, last: gl.tensor, words: Words | None) -> None:
    for n in gl.static_range(len(tiles)):
        put(tiles[n], up_to(found[n], last, words))


@gluon.jit
def rwkv7_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    outputs: gl.tuple,  # descriptors of the output and, for the backward pass, of each chunk's S, Inv and U
    packing_ptr: gl.tensor | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    arrays = addresses(inputs + outputs, "rwkv7_forward")
    r, log_w, k, v, a, b, out = arrays[:7]
    DTYPE: gl.constexpr = inputs[0].dtype
    first, stop = take_over(relay_ptr, chunks, False)
    state = load_state(first_ptr if relay_ptr is None else last_ptr)
    memory = allocate()
    allocate_stash()
    Wraw, W = log_w_tiles(memory, inputs[1].dtype, 0)
    raw = tiles(memory, 2, 4, DTYPE)
    V, K, B, S, Inv, L, X, U = tiles(memory, 6, 8)
    key_sources, key_tiles = (log_w, r, k, a, b), (Wraw,) + raw
    keys_ready, v_ready = new_barrier(), new_barrier()
    fetch(key_sources, key_tiles, chunk_at(first, H), keys_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, first, chunks, H)

    for chunk in tl.range(first, stop, disable_licm=True):  # `first` is even, as the barriers' phases need
        i, at, words = row_index(), chunk_at(chunk, H), None
        fetch((v,), (V,), at, v_ready, True)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk + 1, chunks, H)
        mbarrier.wait(keys_ready, chunk & 1)
        delete_masked(key_tiles, words)

        split(Wraw, W)
        harsh = is_harsh(W)
        reclaim(1)
        put(S, state)
        seal(W, raw[1:] + (holding(V, DTYPE),), (S,), raw[:1], v_ready, chunk & 1, words)
        if harsh:
            store_state(last_ptr, state)  # out of the way
            (ab, rk, rb, ak), operands = harsh_operands(W, raw, (B, K), 0)
            careful = needs_care(up_to(ab, i - 1, words))
            if careful:
                ab, rk, rb, ak = fine_scores((W,), (raw,), (B, K))
            reclaim()
            put_causal((L, X), (ab, ak), i - 1, words)
            put_causal((U, Inv), (rb, rk), i, words)
            for n in gl.static_range(4):
                put(tr((raw[0], B, raw[2], K)[n]), operands[n])
            publish()
            R, A, decay = load(raw[0]), load(raw[2]), chunk_decay(W)
            state = load_state(last_ptr)
            fetch(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < stop)
        else:
            G = start_running_sum(i, W)
            decay = chunk_decay(W)
            R, k_packed, A, b_packed = mild_operands(done((G,))[0], W, raw)
            put(K, k_packed)
            put(B, b_packed)
            publish()
            fetch(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < stop)
            reclaim()
            a_scores = done((start(A, tr(B)), start(A, tr(K))))
            put_causal((L, X), a_scores, i - 1, words)
            careful = needs_care(load(L))
            keep_low_parts(careful, (AB, AK), a_scores)
            r_scores = done((start(R, tr(B)), start(R, tr(K))))
            put_causal((U, Inv), r_scores, i, words)
            keep_low_parts(careful, (RB, RK), r_scores)
        publish()
        state = carried(state * gl.where(harsh, decay, 1.0)[:, None], words)

        mbarrier.wait(v_ready, chunk & 1)
        admit((V,), DTYPE, words)
        x, y = more(X, V, start(readers(A, words), S)), more(Inv, V, start(readers(R, words), S))
        x, y, state = done((x, y, more(writer_columns(tr(K), words), V, state)))
        rb = load(U)
        if careful:  # K and V are dead, and take low parts
            x, y = done((more(up_to(low(AK), i - 1, words), V, x), more(up_to(low(RK), i, words), V, y)))
            put(K, up_to(low(AB), i - 1, words))
            put_all((U, X), parts(x, 2))
            inverse = invert((L, K), (Inv, V), i)
            fold(Inv, inverse, i)
            put_parts((U, X), done((start_parts(inverse, (U, X)),))[0])
            y = more(up_to(low(RB), i, words), U, more(rb, X, y))
            y, state = done((y, more(writer_columns(tr(B), words), X, state)))
        else:
            put(X, x)
            (high,) = invert((L,), (Inv,), i)
            put(Inv, high)
            put(U, product(high, X))
            publish()
        y, state = more(rb, U, y), more(writer_columns(tr(B), words), U, state)
        if len(outputs) > 1:
            store(arrays[7:], (S, Inv, U), at)
        y, state = done((y, state))
        send(out, at, holding(L, DTYPE), y)
        state *= gl.where(harsh, 1.0, decay)[:, None]

    reclaim()
    store_state(last_ptr, state)
    hand_over(relay_ptr)
