"""The steps of rwkv7_forward.py for the wide heads of rwkv7_wide.py."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import tma
from .careful import AB, AK, KEYS, RB, RK, fold, keep_low_keys, keep_low_parts, low, needs_care, put_low_key
from .decay import chunk_decay, start_running_sum
from .descriptors import addresses
from .fragments import filled, pack, row_index
from .masks import carried, each, readers, up_to, writer_columns
from .packing import Words, load_words, to_operands
from .parts import low_part, put_all, put_parts, start_parts
from .products import wait, wgmma, wgmma_sum
from .relay import hand_over, take_over
from .rwkv7_operands import fine_scores, mild_operands
from .rwkv7_wide import input_tiles, load_keys, load_rows, prepare, put_harsh, scaled, store_rows
from .sealing import seal
from .stash import allocate_stash, stash
from .tiles import Operand, Tile, allocate, as_dtype, layout, nth, publish, put, tr
from .tma import chunk_at
from .triangular import invert, refined

OPERANDS = layout(R=1, K=1, A=1, B=1)  # for each block of K
TILES = layout(inputs=2 * 6, operands=2 * 4, S=4, V=2, L=1, Inv=1)


@gluon.jit
def _start_state(state: gl.tuple, K: Tile, B: Tile, V: gl.tuple, U: gl.tuple, words: Words | None) -> gl.tuple:
    k_columns, b_columns = writer_columns(tr(K), words), writer_columns(tr(B), words)
    return (
        wgmma(b_columns, U[0], wgmma(k_columns, V[0], state[0])),
        wgmma(b_columns, U[1], wgmma(k_columns, V[1], state[1])),
    )


@gluon.jit
def _with_products(totals: gl.tuple, x: Operand, y: gl.tuple) -> gl.tuple:
    """totals + x y, for each block of V."""
    return wait((wgmma(x, y[0], totals[0]), wgmma(x, y[1], totals[1])))


@gluon.jit
def _solve_carefully(
    x: gl.tuple, L: Tile, Inv: Tile, V: gl.tuple, scratch: gl.tuple, i: gl.tensor, words: Words | None
) -> gl.tuple:
    """U, whose low parts take the slots of A K' and A B'."""
    x, u = _with_products(x, up_to(low(AK), i - 1, words), V), ()
    put(scratch[0], up_to(low(AB), i - 1, words))
    inverse = invert((L, scratch[0]), (Inv, scratch[1]), i)
    fold(Inv, inverse, i)
    for n in gl.static_range(2):
        put_parts(scratch, x[n])
        u += (refined(wait(start_parts(inverse, scratch)), (L, up_to(low(AB), i - 1, words)), inverse, scratch),)
        stash((AK, AB)[n], low_part(u[n]))
    return u


@gluon.jit
def rwkv7_wide_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    outputs: gl.tuple,  # descriptors of the output, and of each chunk's S, Inv and U
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    r, log_w, k, v, a, b, out, saved_S, saved_Inv, saved_U = addresses(
        inputs + outputs, "rwkv7_wide_forward", packing_ptrs, H
    )
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H, False)
    t, keys_ready, v_ready = allocate(TILES), tma.new_barrier(2), tma.new_barrier(2)
    S, V, L, Inv, lower, upper = t.S, t.V, t.L, t.Inv, nth(t.operands, 0, OPERANDS), nth(t.operands, 1, OPERANDS)
    R, K, A, B = (lower.R, upper.R), (lower.K, upper.K), (lower.A, upper.A), (lower.B, upper.B)
    U, LowU = A, (L, Inv)  # U holds X before that
    allocate_stash()
    blocks = input_tiles(t.inputs, DTYPES, 0), input_tiles(t.inputs, DTYPES, 1)
    raw, W = [arrived[1:] for arrived, _ in blocks], [W for _, W in blocks]
    load_keys((log_w, r, k, a, b), t.inputs, DTYPES, first, H, keys_ready, True)
    put_all(S, load_rows(last_ptr, 0) + load_rows(last_ptr, 1))
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, first, chunks, H)

    for chunk in tl.range(first, stop, disable_licm=True):
        i, words = row_index(), None
        for n in gl.static_range(2):
            tma.load((v,), (V[n],), chunk_at(chunk, H, n), v_ready, True)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk + 1, chunks, H)
        mbarrier.wait(keys_ready, chunk - first & 1)
        harsh = prepare(t.inputs, DTYPES, words)
        values = as_dtype(V[0], DTYPES[1]), as_dtype(V[1], DTYPES[1])
        seal(W[0] + W[1], raw[0][1:] + raw[1][1:] + values, S, (raw[0][0],), v_ready, chunk - first & 1, words)
        decays = chunk_decay(W[0]), chunk_decay(W[1])
        tma.wait_for_stores()
        for n in gl.static_range(4):
            tma.store((saved_S,), (S[n],), chunk_at(chunk, H, n))

        scores = filled(0), filled(0), filled(0), filled(0)
        if harsh:
            for j in tl.range(2, disable_licm=True):
                (arrived, own_W), targets = input_tiles(t.inputs, DTYPES, j), nth(t.operands, j, OPERANDS)
                scores = put_harsh(j, own_W, arrived[1:], targets, (L, Inv), upper)
            careful = needs_care(up_to(scores[AB], i - 1, words))
            if careful:
                scores = fine_scores(W, raw, (L, Inv))
                for n in gl.static_range(2):
                    keep_low_keys(W[n], raw[n][1::2], (K[n], B[n]), True, n)
        else:
            for j in tl.range(2, disable_licm=True):
                arrived, own_W = input_tiles(t.inputs, DTYPES, j)
                G = wait(start_running_sum(i, own_W))
                put_all(nth(t.operands, j, OPERANDS), mild_operands(G, own_W, arrived[1:]))
            publish()
            found = wait((wgmma_sum(A, B, True), wgmma_sum(R, K, True), wgmma_sum(R, B, True), wgmma_sum(A, K, True)))
            careful = needs_care(up_to(found[AB], i - 1, words))
            keep_low_parts(careful, (AB, RK, RB, AK), found)
            scores = [pack(x) for x in found]
            if careful:
                for n in gl.static_range(2):
                    keep_low_keys(W[n], raw[n][1::2], (K[n], B[n]), False, n)
        load_keys((log_w, r, k, a, b), t.inputs, DTYPES, chunk + 1, H, keys_ready, chunk + 1 < stop)
        ab, rk, rb, ak = scores

        mbarrier.wait(v_ready, chunk - first & 1)
        to_operands(V, DTYPES[1], words)
        ak, reading = up_to(ak, i - 1, words), each(readers, A, words)
        x = wgmma(ak, V[0], wgmma_sum(reading, S[0::2])), wgmma(ak, V[1], wgmma_sum(reading, S[1::2]))
        put(L, up_to(ab, i - 1, words))
        x = wait(x)
        if careful:
            u = _solve_carefully(x, L, Inv, V, U, i, words)
        else:
            put_all(U, x)
            (inverse,) = invert((L,), (Inv,), i)
            put(Inv, inverse)
            u = wait((wgmma(inverse, U[0]), wgmma(inverse, U[1])))
        state = load_rows(last_ptr, 0)
        put_all(U, u)
        tma.wait_for_stores()
        publish()
        tma.store((saved_Inv, saved_U), (Inv, U[0]), chunk_at(chunk, H, 0))
        tma.store((saved_U,), (U[1],), chunk_at(chunk, H, 1))

        rk, rb, reading, y = up_to(rk, i, words), up_to(rb, i, words), each(readers, R, words), ()
        for n in gl.static_range(2):
            y += (wgmma(rb, U[n], wgmma(rk, V[n], wgmma_sum(reading, S[n::2]))),)
        y = wait(y)
        if careful:
            tma.wait_for_stores()
            put_all(LowU, (low(AK), low(AB)))
            publish()
            y = _with_products(_with_products(y, up_to(low(RK), i, words), V), up_to(low(RB), i, words), U)
            y = _with_products(y, rb, LowU)
        for n in gl.static_range(2):
            tma.put_and_store(out, chunk_at(chunk, H, n), as_dtype(R[n], DTYPES[1]), y[n])

        for block in gl.static_range(2):
            before, after = gl.where(harsh, decays[block], 1.0), gl.where(harsh, 1.0, decays[block])
            updated = _start_state(each(carried, scaled(state, before), words), K[block], B[block], V, U, words)
            if block == 0:
                state = load_rows(last_ptr, 1)
            updated = wait(updated)
            if careful:
                updated = _with_products(updated, writer_columns(tr(B[block]), words), LowU)
                updated = _with_products(updated, put_low_key(K[block], KEYS + 2 * block, words), V)
                updated = _with_products(updated, put_low_key(B[block], KEYS + 2 * block + 1, words), U)
            updated = scaled(updated, after)
            store_rows(last_ptr, block, updated)
            put_all(S[2 * block : 2 * block + 2], updated)

    tma.wait_for_stores()
    hand_over(relay_ptr)
