"""RWKV7's forward pass on Hopper, for 16-bit heads up to 64 wide. ../rwkv_scan.py gives the formulas and letters.

One program is one warpgroup that walks one head through time. To save registers, the scores wait in tiles that are
needed only later: A B' in L, A K' in X, R B' in U and R K' in Inv. A harsh chunk decays the state before its update.
A mild one decays it after, since its K and B are k and b times exp(-G), with G the running sum of log_w.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import tma
from .careful import AB, AK, KEYS, RB, RK, fold, keep_low_keys, keep_low_parts, low, needs_care, put_low_key
from .decay import chunk_decay, is_harsh, log_w_tiles, split_log_w, start_running_sum
from .descriptors import addresses
from .fragments import row_index
from .masks import carried, readers, up_to, writer_columns
from .packing import Words, delete_masked, load_words, to_operands
from .parts import parts, put_all, put_parts, start_parts
from .products import wait, wgmma
from .relay import hand_over, take_over
from .rwkv7_operands import fine_scores, harsh_operands, mild_operands
from .sealing import seal
from .stash import allocate_stash, stash, stashed
from .states import load_state, store_state
from .tiles import all_as, allocate, as_dtype, layout, load, publish, put, tr
from .tma import chunk_at
from .triangular import invert, refined

TILES = layout(log_w=2, raw=4, V=1, K=1, B=1, S=1, Inv=1, L=1, X=1, U=1)  # raw: r, k, a and b as they arrive


@gluon.jit
def put_causal(tiles: gl.tuple, found: gl.tuple, last: gl.tensor, words: Words | None) -> None:
    for n in gl.static_range(len(tiles)):
        put(tiles[n], up_to(found[n], last, words))


@gluon.jit
def rwkv7_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    outputs: gl.tuple,  # descriptors of the output and, for the backward pass, of each chunk's S, Inv and U
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    arrays = addresses(inputs + outputs, "rwkv7_forward", packing_ptrs, H)
    (r, log_w, k, v, a, b, out), saved = arrays[:7], arrays[7:]
    DTYPE: gl.constexpr = inputs[0].dtype
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H, False)
    state = load_state(first_ptr if relay_ptr is None else last_ptr)
    t = allocate(TILES)
    allocate_stash()
    (Wraw, W), raw = log_w_tiles(t.log_w, inputs[1].dtype), all_as(t.raw, DTYPE)
    key_sources, key_tiles = (log_w, r, k, a, b), (Wraw,) + raw
    keys_ready, v_ready = tma.new_barrier(), tma.new_barrier()
    tma.load(key_sources, key_tiles, chunk_at(first, H), keys_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, first, chunks, H)

    for chunk in tl.range(first, stop, disable_licm=True):
        i, at, words = row_index(), chunk_at(chunk, H), None
        tma.load((v,), (t.V,), at, v_ready, True)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk + 1, chunks, H)
        mbarrier.wait(keys_ready, chunk - first & 1)
        delete_masked(key_tiles, words)

        split_log_w(Wraw, W)
        harsh = is_harsh(W)
        tma.wait_for_stores(1)
        put(t.S, state)
        seal(W, raw[1:] + (as_dtype(t.V, DTYPE),), (t.S,), raw[:1], v_ready, chunk - first & 1, words)
        if harsh:
            store_state(last_ptr, state)  # out of the way
            (ab, rk, rb, ak), (R, B, A, K) = harsh_operands(W, raw, (t.B, t.K), 0)
            careful = needs_care(up_to(ab, i - 1, words))
            if careful:
                ab, rk, rb, ak, R, B, A, K = fine_scores((W,), (raw,), (t.B, t.K), (R, B, A, K))
            tma.wait_for_stores()
            put_causal((t.L, t.X), (ab, ak), i - 1, words)
            put_causal((t.U, t.Inv), (rb, rk), i, words)
            put_all((tr(raw[0]), tr(t.B), tr(raw[2]), tr(t.K)), (R, B, A, K))
            publish()
            if careful:
                keep_low_keys(W, raw[1::2], (t.K, t.B), True)
            R, A, decay = load(raw[0]), load(raw[2]), chunk_decay(W)
            state = load_state(last_ptr)
            tma.load(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < stop)
        else:
            G = start_running_sum(i, W)
            decay = chunk_decay(W)
            R, k_packed, A, b_packed = mild_operands(wait(G), W, raw)
            put(t.K, k_packed)
            put(t.B, b_packed)
            publish()
            tma.wait_for_stores()
            a_scores = wait((wgmma(A, tr(t.B)), wgmma(A, tr(t.K))))
            put_causal((t.L, t.X), a_scores, i - 1, words)
            careful = needs_care(load(t.L))
            keep_low_parts(careful, (AB, AK), a_scores)
            if careful:
                keep_low_keys(W, raw[1::2], (t.K, t.B), False)
            tma.load(key_sources, key_tiles, chunk_at(chunk + 1, H), keys_ready, chunk + 1 < stop)
            r_scores = wait((wgmma(R, tr(t.B)), wgmma(R, tr(t.K))))
            put_causal((t.U, t.Inv), r_scores, i, words)
            keep_low_parts(careful, (RB, RK), r_scores)
        publish()
        state = carried(state * gl.where(harsh, decay, 1.0)[:, None], words)

        mbarrier.wait(v_ready, chunk - first & 1)
        to_operands((t.V,), DTYPE, words)
        x, y = wgmma(t.X, t.V, wgmma(readers(A, words), t.S)), wgmma(t.Inv, t.V, wgmma(readers(R, words), t.S))
        x, y, state = wait((x, y, wgmma(writer_columns(tr(t.K), words), t.V, state)))
        rb = load(t.U)
        if careful:  # K and V are dead, and take low parts
            state = wgmma(put_low_key(t.K, KEYS, words), t.V, state)
            x, y = wgmma(up_to(low(AK), i - 1, words), t.V, x), wgmma(up_to(low(RK), i, words), t.V, y)
            x, y, state = wait((x, y, state))
            put(t.K, up_to(low(AB), i - 1, words))
            stash(AB, rb)  # out of the way
            put_all((t.U, t.X), parts(x, 2))
            inverse = invert((t.L, t.K), (t.Inv, t.V), i)
            fold(t.Inv, inverse, i)
            put_parts((t.U, t.X), refined(wait(start_parts(inverse, (t.U, t.X))), (t.L, t.K), inverse, (t.U, t.X)))
            rb = stashed(AB, True)
            state = wgmma(put_low_key(t.K, KEYS + 1, words), t.U, state)
            y = wgmma(up_to(low(RB), i, words), t.U, wgmma(rb, t.X, y))
            y, state = wait((y, wgmma(writer_columns(tr(t.B), words), t.X, state)))
        else:
            put(t.X, x)
            (high,) = invert((t.L,), (t.Inv,), i)
            put(t.Inv, high)
            put(t.U, wait(wgmma(high, t.X)))
            publish()
        y, state = wgmma(rb, t.U, y), wgmma(writer_columns(tr(t.B), words), t.U, state)
        if len(saved) > 0:
            tma.store(saved, (t.S, t.Inv, t.U), at)
        y, state = wait((y, state))
        tma.put_and_store(out, at, as_dtype(t.L, DTYPE), y)
        state *= gl.where(harsh, 1.0, decay)[:, None]

    tma.wait_for_stores()
    store_state(last_ptr, state)
    hand_over(relay_ptr)
