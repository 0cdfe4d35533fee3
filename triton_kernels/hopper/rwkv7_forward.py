"""RWKV7's forward pass on Hopper, for 16-bit heads up to 64 wide. ../rwkv_scan.py gives the formulas and letters.

One program is one warpgroup that walks one head through time. To save registers, the scores wait in tiles that are
needed only later: A B' in L, A K' in X, R B' in U and R K' in Inv. A harsh chunk decays the state before its update.
A mild one decays it after, since its K and B are k and b times exp(-G), with G the running sum of log_w.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..decay import LOG2E
from .copies import addresses, chunk_at, fetch, load_state, new_barrier, reclaim, send, store, store_state
from .decay import chunk_decay, get_parts, is_harsh, log_w_tiles, split, start_running_sum
from .levels import Pair, join_chunk, scores
from .packing import Words, admit, carried, delete_masked, load_words, readers, up_to, writer_columns
from .relay import hand_over, take_over
from .tiles import (
    ROWS,
    SIZE,
    allocate,
    done,
    either,
    filled,
    get,
    holding,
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
def harsh_pair(W: gl.tuple, raw: gl.tuple, is_r: gl.tensor, is_k: gl.tensor) -> Pair:
    """r or a, with k or b."""
    r, k, a, b = raw
    return Pair(either(is_r, r, a), either(is_k, k, b), W, gl.full([SIZE], 1.0, gl.float32, ROWS), is_r)


@gluon.jit
def harsh_operands(W: gl.tuple, raw: gl.tuple, scratch: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """The mirrored scores A B', R K', R B' and A K' from the FIRST on, and the transposes of R, B, A and K."""
    found, operands = (filled(0), filled(0), filled(0), filled(0)), (filled(0), filled(0), filled(0), filled(0))
    for n in tl.range(FIRST, 4, disable_licm=True):
        pair = harsh_pair(W, raw, (n == 1) | (n == 2), n % 2 == 1)
        queries, keys, levels, shares = join_chunk(pair)
        P = scores(levels, shares, gl.sum(get(pair.R) * get(pair.K), 1), *scratch)
        found, operands = found[1:] + (P,), operands[2:] + (queries, keys)
    return found[FIRST:], operands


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
        if harsh:
            store_state(last_ptr, state)  # out of the way
            (ab, rk, rb, ak), operands = harsh_operands(W, raw, (B, K), 0)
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
            put_causal((L, X), done((start(A, tr(B)), start(A, tr(K)))), i - 1, words)
            put_causal((U, Inv), done((start(R, tr(B)), start(R, tr(K)))), i, words)
        publish()
        state *= carried(gl.where(harsh, decay, 1.0), words)[:, None]

        mbarrier.wait(v_ready, chunk & 1)
        admit((V,), DTYPE, words)
        x, y = more(X, V, start(readers(A, words), S)), more(Inv, V, start(readers(R, words), S))
        x, y, state = done((x, y, more(writer_columns(tr(K), words), V, state)))
        put(X, x)
        rb = load(U)
        put(U, product(invert(L, Inv, i), X))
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
