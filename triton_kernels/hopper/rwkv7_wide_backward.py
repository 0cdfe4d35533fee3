"""The steps of rwkv7_backward.py for the wide heads of rwkv7_wide.py."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .careful import AK, RB, RK, keep_low_parts, was_careful
from .copies import addresses, chunk_at, fetch, fetch_all, new_barrier, reclaim, send
from .decay import chunk_decay, start_running_sum
from .packing import admit, carried, delete_masked, load_words, present
from .parts import put_all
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
from .rwkv7_wide import fetch_keys, input_tiles, load_rows, prepare, put_harsh, scaled, store_rows
from .stash import allocate_stash
from .tiles import (
    ROWS,
    SIZE,
    TILES,
    allocate,
    allocate_vector,
    done,
    filled,
    get,
    holding,
    pack,
    publish,
    row_index,
    start_sum,
    tile,
    tiles,
    tr,
    zeros,
)


@gluon.jit
def _keys(memory: gl.shared_memory_descriptor, DTYPES: gl.constexpr, j: gl.tensor) -> Keys:
    """Both blocks of K take turns in the tiles of S."""
    (arrived, W), (R, K, A, B) = input_tiles(memory, DTYPES, j), tiles(memory, 6 * j + 2, 4)
    return Keys(W, arrived[1:], R, K, A, B, tiles(memory, 16, 2), tiles(memory, 12 + 2 * j, 2))


@gluon.jit
def _inner(S: gl.tuple, dstate: gl.tuple) -> gl.tensor:
    return gl.sum(get(S[0]) * dstate[0] + get(S[1]) * dstate[1], 1)


@gluon.jit
def _value_fetches(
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
def _state_fetches(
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
    results: gl.tuple,  # descriptors of the inputs' gradients
    packing_ptr: gl.tensor | None,
    relay_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    blocks: gl.tensor,  # how many of K's get their gradients: 2, or 0 if only the state's is wanted
    H: gl.constexpr,
) -> None:
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    arrays = addresses(inputs + residuals + results, "rwkv7_wide_backward")
    r, log_w, k, v, a, b, dout, states, invs, us = arrays[:10]
    outputs, dlog_w, dv = arrays[10:], arrays[11], arrays[13]
    first, stop = take_over(relay_ptr, chunks, True)
    memory, Entering = allocate(2 * TILES), allocate_vector()
    allocate_stash()
    lower, upper, (Inv, Spare) = _keys(memory, DTYPES, 0), _keys(memory, DTYPES, 1), tiles(memory, 26, 2)
    R, K, A, B = (lower.R, upper.R), (lower.K, upper.K), (lower.A, upper.A), (lower.B, upper.B)
    values = Values(tiles(memory, 18, 2), tiles(memory, 20, 2), tiles(memory, 22, 2), tiles(memory, 24, 2), Inv, Spare)
    keys_ready, values_ready, state_ready, raw_ready = new_barrier(2), new_barrier(2), new_barrier(2), new_barrier()
    key_sources, value_sources = (log_w, r, k, a, b), (v, dout, us, invs)
    fetch_keys(key_sources, memory, DTYPES, stop - 1, H, keys_ready, True)
    fetch_all(_value_fetches(value_sources, values, stop - 1, H, values_ready, True))
    fetch_all(_state_fetches(states, lower.S, stop - 1, H, 0, state_ready, True))
    if packing_ptr is not None:
        coming = load_words(packing_ptr, stop - 1, chunks, H)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, i, words = stop - 1 - step, row_index(), None
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk - 1, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        harsh = prepare(memory, DTYPES, words)
        reclaim()

        scores = filled(0), filled(0), filled(0)
        if harsh:
            for j in tl.range(2, disable_licm=True):
                block = _keys(memory, DTYPES, j)
                targets = block.R, block.K, block.A, block.B
                scores = put_harsh(j, block.W, block.raw, targets, block.D, values.dX + (Spare,))
                put_all(block.D, load_rows(last_ptr, j))
            publish()
            mbarrier.wait(values_ready, step & 1)
            careful = was_careful(Inv)
            keep_low_parts(careful, (RK, RB, AK), (zeros(), zeros(), zeros()))
        else:
            for j in tl.range(2, disable_licm=True):
                block, dstate = _keys(memory, DTYPES, j), load_rows(last_ptr, j)
                G = done((start_running_sum(i, block.W),))[0]
                put_all((block.R, block.K, block.A, block.B), mild_operands(G, block.W, block.raw))
                put_all(block.D, scaled(dstate, chunk_decay(block.W)))
            publish()
            found = done((start_sum(K, R, True), start_sum(B, R, True), start_sum(K, A, True)))
            mbarrier.wait(values_ready, step & 1)
            careful = was_careful(Inv)
            keep_low_parts(careful, (RK, RB, AK), found)
            scores = [pack(x) for x in found]
        rk, rb, ak = scores

        admit(values.V + values.dO, DTYPES[1], words)
        for n in gl.static_range(2):
            dV = done((solve(values, n, K, B, (lower.D[n], upper.D[n]), (rb, rk, ak), careful, i, words),))[0]
            send(dv, chunk_at(chunk, H, n), holding((Spare, Inv)[n], DTYPES[1]), dV)
            if n == 0:
                reclaim()

        for j in tl.range(2, disable_licm=True):
            keys, at, more_chunks = _keys(memory, DTYPES, j), chunk_at(chunk, H, j), chunk > first
            dstate = load_rows(last_ptr, j)
            dstate = scaled(dstate, carried(chunk_decay(keys.W), words))
            mbarrier.wait(state_ready, j)
            through = gl.zeros([SIZE], gl.float32, ROWS)
            if harsh:
                through = _inner(keys.S, dstate)
            dstate = done(
                (
                    start_dstate(dstate[0], tr(keys.R), tr(keys.A), values, 0, words),
                    start_dstate(dstate[1], tr(keys.R), tr(keys.A), values, 1, words),
                )
            )
            store_rows(last_ptr, j, dstate)
            reclaim()

            fetches = (
                (key_sources, input_tiles(memory, DTYPES, j)[0], chunk_at(chunk - 1, H, j), keys_ready, more_chunks),
            )
            fetches += _state_fetches(states, keys.S, chunk - j, H, 1 - j, state_ready, chunk - j >= first)
            fetches += _value_fetches(value_sources, values, chunk - 1, H, values_ready, more_chunks & (j == 1))
            dWout = tile(memory, 12 + 2 * j, gl.float32) if DTYPES[0] == gl.float32 else holding(Spare, DTYPES[0])
            if j >= blocks:
                fetch_all(fetches)
            elif harsh:
                fetch(key_sources[1:], keys.raw, at, raw_ready, True)
                mbarrier.wait(raw_ready, j)
                delete_masked(keys.raw, words)
                dW = harsh_gradients(keys, values, through, outputs, at, careful, i, words)
                fetch_all(fetches)
                send(dlog_w, at, dWout, present(transposed(dW, dWout), words))
            else:
                Entering.store(_inner(keys.S, dstate))
                coming_scores = start_scores(values.V, values.dO, values.dX)
                dW = mild_gradients(
                    keys, values, keys.D[1], Entering, coming_scores, fetches, fetches, outputs, at, careful, i, words
                )
                reclaim()
                send(dlog_w, at, dWout, present(dW, words))

    reclaim()
    hand_over(relay_ptr)
