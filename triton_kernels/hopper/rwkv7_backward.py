"""RWKV7's backward pass on Hopper: the forward kernel's walk in reverse, with all six gradients fused in."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .careful import AK, RB, RK, keep_low_parts, was_careful
from .copies import addresses, chunk_at, fetch, fetch_all, load_state, new_barrier, reclaim, send, store_state
from .decay import chunk_decay, is_harsh, log_w_tiles, split, start_running_sum
from .packing import admit, carried, delete_masked, load_words, present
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
from .tiles import (
    SIZE,
    allocate,
    allocate_vector,
    done,
    get,
    holding,
    load,
    pack,
    publish,
    put,
    row_index,
    start,
    tile,
    tiles,
    tr,
    zeros,
)


@gluon.jit
def _chunk_at(chunk: gl.tensor, H: gl.constexpr, descriptor: gl.base_value) -> gl.tuple:
    """Heads that fill their tiles come side by side, as [batch, T, H * 64]: a fourth coordinate causes spills."""
    row, token, head, column = chunk_at(chunk, H)
    if len(descriptor.block_shape) == 3:
        return row, token, head * SIZE
    else:
        return row, token, head, column


@gluon.jit
def rwkv7_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S, Inv and U
    results: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptr: gl.tensor | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,  # the gradient of the final state
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = inputs[0].dtype
    arrays = addresses(inputs + residuals + results, "rwkv7_backward")
    (r, log_w, k, v, a, b), outputs, dlog_w, dv = arrays[:6], arrays[10:], arrays[11], arrays[13]
    first, stop = take_over(relay_ptr, chunks, True)
    dstate = load_state(first_ptr if relay_ptr is None else last_ptr)
    memory, Entering = allocate(), allocate_vector()
    allocate_stash()
    (Wraw, W), raw = log_w_tiles(memory, inputs[1].dtype, 0), tiles(memory, 5, 4, DTYPE)
    D, Spare, dX, R, K, A, B, V, U, dO, Inv, S = tiles(memory, 2, 12)
    dWout = tile(memory, 2, gl.float32) if Wraw.dtype == gl.float32 else holding(Spare, Wraw.dtype)
    keys, values = Keys(W, raw, R, K, A, B, (S,), (D,)), Values((V,), (U,), (dO,), (dX,), Inv, Spare)
    key_sources, key_tiles, keys_ready = (log_w, r, k, a, b), (Wraw,) + raw, new_barrier()
    value_sources, value_tiles, values_ready = (v,) + arrays[6:10], (V, dO, S, Inv, U), new_barrier()
    fetch(key_sources, key_tiles, _chunk_at(stop - 1, H, inputs[0]), keys_ready, True)
    fetch(value_sources, value_tiles, _chunk_at(stop - 1, H, inputs[0]), values_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, stop - 1, chunks, H)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, words = stop - 1 - step, None
        i, at, earlier = row_index(), _chunk_at(chunk, H, inputs[0]), _chunk_at(chunk - 1, H, inputs[0])
        fetches = (
            (key_sources, key_tiles, earlier, keys_ready, chunk > first),
            (value_sources, value_tiles, earlier, values_ready, chunk > first),
        )
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)

        split(Wraw, W)
        if is_harsh(W):
            mbarrier.wait(values_ready, step & 1)
            admit((V, dO), DTYPE, words)
            reclaim()
            put(D, dstate)
            store_state(last_ptr, dstate)  # out of the way
            (rk, rb, ak), (r_columns, b_columns, a_columns, k_columns) = harsh_operands(W, raw, (dX, Spare), 1)
            put(tr(dX), k_columns)
            put(tr(Spare), b_columns)
            publish()
            careful = was_careful(Inv)
            keep_low_parts(careful, (RK, RB, AK), (zeros(), zeros(), zeros()))  # dV can bear these in one part
            dstate = load_state(last_ptr) * carried(chunk_decay(W), words)[:, None]
            through = gl.sum(get(S) * dstate, 1)
            dV = solve(values, 0, (load(dX),), (load(Spare),), (D,), (rb, rk, ak), careful, i, words)
            dV, dstate = done((dV, start_dstate(dstate, r_columns, a_columns, values, 0, words)))
            store_state(last_ptr, dstate)
            send(dv, at, holding(Inv, DTYPE), dV)
            dW = harsh_gradients(keys, values, through, outputs, at, careful, i, words)
            dstate = load_state(last_ptr)
            fetch_all(fetches)
            dW = transposed(dW, dWout)
        else:
            G = start_running_sum(i, W)
            dstate *= chunk_decay(W)[:, None]
            operands = mild_operands(done((G,))[0], W, raw)
            for n in gl.static_range(4):
                put((R, K, A, B)[n], operands[n])
            reclaim()
            put(D, dstate)
            publish()
            _, k_packed, _, b_packed = operands
            found = done((start(b_packed, tr(R)), start(k_packed, tr(R)), start(k_packed, tr(A))))
            dstate = carried(dstate, words)
            mbarrier.wait(values_ready, step & 1)
            careful = was_careful(Inv)
            keep_low_parts(careful, (RB, RK, AK), found)
            scores = pack(found[0]), pack(found[1]), pack(found[2])
            admit((V, dO), DTYPE, words)
            dV = solve(values, 0, (k_packed,), (b_packed,), (D,), scores, careful, i, words)
            dV, dstate = done((dV, start_dstate(dstate, tr(R), tr(A), values, 0, words)))
            coming_scores = start_scores((V,), (dO,), (dX,))
            send(dv, at, holding(Inv, DTYPE), dV)
            Entering.store(gl.sum(get(S) * dstate, 1))
            both = key_sources + value_sources, key_tiles + value_tiles, earlier, None, chunk > first  # fewer spills
            dW = mild_gradients(
                keys, values, dX, Entering, coming_scores, (both,), fetches, outputs, at, careful, i, words
            )
        send(dlog_w, at, dWout, present(dW, words))

    reclaim()
    store_state(last_ptr, dstate)
    hand_over(relay_ptr)
