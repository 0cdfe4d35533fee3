"""The steps of rwkv7_backward.py for the wide heads of rwkv7_wide.py."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import tma
from .careful import AK, RB, RK, keep_low_parts, was_careful
from .decay import chunk_decay, start_running_sum
from .descriptors import addresses
from .fragments import ROWS, SIZE, filled, pack, row_index, zeros
from .masks import carried
from .packing import delete_masked, load_words, to_operands, unmasked
from .parts import put_all
from .products import wait, wgmma_sum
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
from .rwkv7_operands import mild_operands
from .rwkv7_wide import INPUTS, input_tiles, load_keys, load_rows, prepare, put_harsh, scaled, store_rows
from .stash import allocate_stash
from .tiles import allocate, allocate_vector, as_dtype, get, layout, nth, publish, tr
from .tma import chunk_at

DSTATE = layout(D=2)  # for each block of K
TILES = layout(inputs=2 * 6, D=2 * 2, S=2, V=2, U=2, dO=2, dX=2, Inv=1, Spare=1)


@gluon.jit
def _keys(t: gl.tuple, DTYPES: gl.constexpr, j: gl.tensor) -> Keys:
    """Both blocks of K take turns in the tiles of S."""
    arrived, W = input_tiles(t.inputs, DTYPES, j)
    return Keys(W, arrived[1:], *nth(t.inputs, j, INPUTS).raw, t.S, nth(t.D, j, DSTATE).D)


@gluon.jit
def _inner(S: gl.tuple, dstate: gl.tuple) -> gl.tensor:
    return gl.sum(get(S[0]) * dstate[0] + get(S[1]) * dstate[1], 1)


@gluon.jit
def _value_loads(
    arrays: gl.tuple,
    v: Values,
    chunk: gl.tensor,
    H: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    wanted: gl.tensor,
) -> gl.tuple:
    """`arrays` are v, dout, U and Inv."""
    return (
        (arrays, (v.V[0], v.dO[0], v.U[0], v.Inv), chunk_at(chunk, H, 0), barrier, wanted),
        (arrays[:3], (v.V[1], v.dO[1], v.U[1]), chunk_at(chunk, H, 1), barrier, wanted),
    )


@gluon.jit
def _state_loads(
    states: gl.tensor,
    S: gl.tuple,
    chunk: gl.tensor,
    H: gl.constexpr,
    j: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    wanted: gl.tensor,
) -> gl.tuple:
    return (
        ((states,), S[:1], chunk_at(chunk, H, 2 * j), barrier, wanted),
        ((states,), S[1:], chunk_at(chunk, H, 2 * j + 1), barrier, wanted),
    )


@gluon.jit
def rwkv7_wide_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v, a, b
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S, Inv and U
    gradients: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    blocks: gl.tensor,  # how many of K's get their gradients: 2, or 0 if only the state's is wanted
    H: gl.constexpr,
) -> None:
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    arrays = addresses(inputs + residuals + gradients, "rwkv7_wide_backward", packing_ptrs, H)
    r, log_w, k, v, a, b, dout, saved_S, saved_Inv, saved_U, dr, dlog_w, dk, dv, da, db = arrays
    outputs = dr, dk, da, db
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H, True)
    t, Entering = allocate(TILES), allocate_vector()
    allocate_stash()
    lower, upper, (Inv, Spare) = _keys(t, DTYPES, 0), _keys(t, DTYPES, 1), (t.Inv, t.Spare)
    R, K, A, B = (lower.R, upper.R), (lower.K, upper.K), (lower.A, upper.A), (lower.B, upper.B)
    values = Values(t.V, t.U, t.dO, t.dX, Inv, Spare)
    keys_ready, values_ready, state_ready = tma.new_barrier(2), tma.new_barrier(2), tma.new_barrier(2)
    raw_ready = tma.new_barrier()
    key_sources, value_sources = (log_w, r, k, a, b), (v, dout, saved_U, saved_Inv)
    load_keys(key_sources, t.inputs, DTYPES, stop - 1, H, keys_ready, True)
    tma.load_all(_value_loads(value_sources, values, stop - 1, H, values_ready, True))
    tma.load_all(_state_loads(saved_S, lower.S, stop - 1, H, 0, state_ready, True))
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, stop - 1, chunks, H)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, i, words = stop - 1 - step, row_index(), None
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        harsh = prepare(t.inputs, DTYPES, words)
        tma.wait_for_stores()

        scores = filled(0), filled(0), filled(0)
        if harsh:
            for j in tl.range(2, disable_licm=True):
                block = _keys(t, DTYPES, j)
                targets = block.R, block.K, block.A, block.B
                scores = put_harsh(j, block.W, block.raw, targets, block.D, values.dX + (Spare,))
                put_all(block.D, load_rows(last_ptr, j))
            publish()
            mbarrier.wait(values_ready, step & 1)
            careful = was_careful(Inv)
            keep_low_parts(careful, (RK, RB, AK), (zeros(), zeros(), zeros()))
        else:
            for j in tl.range(2, disable_licm=True):
                block, dstate = _keys(t, DTYPES, j), load_rows(last_ptr, j)
                G = wait(start_running_sum(i, block.W))
                put_all((block.R, block.K, block.A, block.B), mild_operands(G, block.W, block.raw))
                put_all(block.D, scaled(dstate, chunk_decay(block.W)))
            publish()
            found = wait((wgmma_sum(K, R, True), wgmma_sum(B, R, True), wgmma_sum(K, A, True)))
            mbarrier.wait(values_ready, step & 1)
            careful = was_careful(Inv)
            keep_low_parts(careful, (RK, RB, AK), found)
            scores = [pack(x) for x in found]
        rk, rb, ak = scores

        to_operands(values.V + values.dO, DTYPES[1], words)
        for n in gl.static_range(2):
            dV = wait(solve(values, n, K, B, (lower.D[n], upper.D[n]), (rb, rk, ak), careful, i, words))
            tma.put_and_store(dv, chunk_at(chunk, H, n), as_dtype((Spare, Inv)[n], DTYPES[1]), dV)
            if n == 0:
                tma.wait_for_stores()

        for j in tl.range(2, disable_licm=True):
            keys, at, goes_on = _keys(t, DTYPES, j), chunk_at(chunk, H, j), chunk > first
            dstate = load_rows(last_ptr, j)
            dstate = scaled(dstate, carried(chunk_decay(keys.W), words))
            mbarrier.wait(state_ready, j)
            through = gl.zeros([SIZE], gl.float32, ROWS)
            if harsh:
                through = _inner(keys.S, dstate)
            dstate = wait(
                (
                    start_dstate(dstate[0], tr(keys.R), tr(keys.A), values, 0, words),
                    start_dstate(dstate[1], tr(keys.R), tr(keys.A), values, 1, words),
                )
            )
            store_rows(last_ptr, j, dstate)
            tma.wait_for_stores()

            arrived = input_tiles(t.inputs, DTYPES, j)[0]
            loads = ((key_sources, arrived, chunk_at(chunk - 1, H, j), keys_ready, goes_on),)
            loads += _state_loads(saved_S, keys.S, chunk - j, H, 1 - j, state_ready, chunk - j >= first)
            loads += _value_loads(value_sources, values, chunk - 1, H, values_ready, goes_on & (j == 1))
            dWout = as_dtype(keys.D[0] if DTYPES[0] == gl.float32 else Spare, DTYPES[0])
            if j >= blocks:
                tma.load_all(loads)
            elif harsh:
                tma.load(key_sources[1:], keys.raw, at, raw_ready, True)
                mbarrier.wait(raw_ready, j)
                delete_masked(keys.raw, words)
                dW = harsh_gradients(keys, values, through, outputs, at, careful, i, words)
                tma.load_all(loads)
                tma.put_and_store(dlog_w, at, dWout, unmasked(transposed(dW, dWout), words))
            else:
                Entering.store(_inner(keys.S, dstate))
                next_scores = start_scores(values.V, values.dO, values.dX)
                dW = mild_gradients(
                    keys, values, keys.D[1], Entering, next_scores, loads, loads, outputs, at, careful, i, words
                )
                tma.wait_for_stores()
                tma.put_and_store(dlog_w, at, dWout, unmasked(dW, words))

    tma.wait_for_stores()
    hand_over(relay_ptr)
