"""RWKV7's backward pass on Hopper: the forward kernel's walk in reverse, with all six gradients fused in."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import tma
from .careful import AK, RB, RK, keep_low_parts, was_careful
from .decay import chunk_decay, is_harsh, log_w_tiles, split_log_w, start_running_sum
from .descriptors import addresses
from .fragments import SIZE, pack, row_index, zeros
from .masks import carried
from .packing import Words, delete_masked, load_words, to_operands, unmasked
from .products import wait, wgmma
from .relay import hand_over, take_over
from .rwkv7_gradients import (
    Keys,
    Values,
    harsh_gradients,
    mild_gradients,
    solve,
    start_dstate,
    start_scores,
    transposed,
)
from .rwkv7_operands import harsh_operands, mild_operands
from .stash import allocate_stash
from .states import load_state, store_state
from .tiles import all_as, allocate, allocate_vector, as_dtype, get, layout, load, publish, put, tr
from .tma import chunk_at

TILES = layout(log_w=2, D=1, Spare=1, dX=1, R=1, K=1, A=1, B=1, V=1, U=1, dO=1, Inv=1, S=1)


@gluon.jit
def _chunk_at(chunk: gl.tensor, H: gl.constexpr, descriptor: gl.base_value) -> gl.tuple:
    """For descriptors of either rank: see rwkv7_plans.backward."""
    row, token, head, column = chunk_at(chunk, H)
    if descriptor.block_shape[-2] == SIZE:
        return row, token, head * SIZE
    else:
        return row, token, head, column


@gluon.jit
def _finish_mild(
    k: Keys,
    v: Values,
    Entering: gl.shared_memory_descriptor,
    dstate: gl.tensor,
    K: gl.tensor,
    B: gl.tensor,
    scores: gl.tuple,  # B R', K R' and K A'
    prefetches: gl.tuple,
    loads: gl.tuple,
    outputs: gl.tuple,
    dv: gl.tensor,
    at: gl.tuple,
    i: gl.tensor,
    words: Words | None,
    CAREFUL: gl.constexpr,
) -> gl.tuple:
    """dlog_w and dS. The other gradients are stored."""
    keep_low_parts(CAREFUL, (RB, RK, AK), scores)
    packed = [pack(x) for x in scores]
    to_operands(v.V + v.dO, k.raw[0].dtype, words)
    dV = solve(v, 0, (K,), (B,), k.D, packed, CAREFUL, i, words)
    dV, dstate = wait((dV, start_dstate(dstate, tr(k.R), tr(k.A), v, 0, words)))
    started = start_scores(v.V, v.dO, v.dX)
    tma.put_and_store(dv, at, as_dtype(v.Inv, k.raw[0].dtype), dV)
    Entering.store(gl.sum(get(k.S[0]) * dstate, 1))
    return mild_gradients(k, v, v.dX[0], Entering, started, prefetches, loads, outputs, at, CAREFUL, i, words), dstate


@gluon.jit
def rwkv7_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S, Inv and U
    gradients: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,  # the gradient of the final state
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = inputs[0].dtype
    arrays = addresses(inputs + residuals + gradients, "rwkv7_backward", packing_ptrs, H)
    r, log_w, k, v, a, b, dout, saved_S, saved_Inv, saved_U, dr, dlog_w, dk, dv, da, db = arrays
    outputs = dr, dk, da, db
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H, True)
    dstate = load_state(first_ptr if relay_ptr is None else last_ptr)
    t, Entering = allocate(TILES), allocate_vector()
    allocate_stash()
    (Wraw, W), raw = log_w_tiles(t.log_w, inputs[1].dtype), all_as((t.R, t.K, t.A, t.B), DTYPE)
    dWout = as_dtype(t.D if Wraw.dtype == gl.float32 else t.Spare, Wraw.dtype)
    keys = Keys(W, raw, t.R, t.K, t.A, t.B, (t.S,), (t.D,))
    values = Values((t.V,), (t.U,), (t.dO,), (t.dX,), t.Inv, t.Spare)
    key_sources, key_tiles = (log_w, r, k, a, b), (Wraw,) + raw
    value_sources, value_tiles = (v, dout, saved_S, saved_Inv, saved_U), (t.V, t.dO, t.S, t.Inv, t.U)
    keys_ready, values_ready = tma.new_barrier(), tma.new_barrier()
    tma.load(key_sources, key_tiles, _chunk_at(stop - 1, H, inputs[0]), keys_ready, True)
    tma.load(value_sources, value_tiles, _chunk_at(stop - 1, H, inputs[0]), values_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, stop - 1, chunks, H)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, words = stop - 1 - step, None
        i, at, earlier = row_index(), _chunk_at(chunk, H, inputs[0]), _chunk_at(chunk - 1, H, inputs[0])
        loads = (
            (key_sources, key_tiles, earlier, keys_ready, chunk > first),
            (value_sources, value_tiles, earlier, values_ready, chunk > first),
        )
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)

        split_log_w(Wraw, W)
        if is_harsh(W):
            mbarrier.wait(values_ready, step & 1)
            to_operands((t.V, t.dO), DTYPE, words)
            tma.wait_for_stores()
            put(t.D, dstate)
            store_state(last_ptr, dstate)  # out of the way
            (rk, rb, ak), (r_columns, b_columns, a_columns, k_columns) = harsh_operands(W, raw, (t.dX, t.Spare), 1)
            put(tr(t.dX), k_columns)
            put(tr(t.Spare), b_columns)
            publish()
            careful = was_careful(t.Inv)
            keep_low_parts(careful, (RK, RB, AK), (zeros(), zeros(), zeros()))  # dV can bear these in one part
            dV = solve(values, 0, (load(t.dX),), (load(t.Spare),), (t.D,), (rb, rk, ak), careful, i, words)
            dstate = load_state(last_ptr) * carried(chunk_decay(W), words)[:, None]
            through = gl.sum(get(t.S) * dstate, 1)
            dV, dstate = wait((dV, start_dstate(dstate, r_columns, a_columns, values, 0, words)))
            store_state(last_ptr, dstate)
            tma.put_and_store(dv, at, as_dtype(t.Inv, DTYPE), dV)
            dW = harsh_gradients(keys, values, through, outputs, at, careful, i, words)
            dstate = load_state(last_ptr)
            tma.load_all(loads)
            dW = transposed(dW, dWout)
        else:
            G = start_running_sum(i, W)
            dstate *= chunk_decay(W)[:, None]
            operands = mild_operands(wait(G), W, raw)
            for n in gl.static_range(4):
                put((t.R, t.K, t.A, t.B)[n], operands[n])
            tma.wait_for_stores()
            put(t.D, dstate)
            publish()
            _, k_packed, _, b_packed = operands
            found = wait((wgmma(b_packed, tr(t.R)), wgmma(k_packed, tr(t.R)), wgmma(k_packed, tr(t.A))))
            dstate = carried(dstate, words)
            mbarrier.wait(values_ready, step & 1)
            both = key_sources + value_sources, key_tiles + value_tiles, earlier, None, chunk > first  # fewer spills
            rest = keys, values, Entering, dstate, k_packed, b_packed, found, (both,), loads, outputs, dv, at, i, words
            if was_careful(t.Inv):  # sharing the code would slow the other chunks
                dW, dstate = _finish_mild(*rest, True)
            else:
                dW, dstate = _finish_mild(*rest, False)
        tma.put_and_store(dlog_w, at, dWout, unmasked(dW, words))

    tma.wait_for_stores()
    store_state(last_ptr, dstate)
    hand_over(relay_ptr)
