"""RWKV6 on Hopper, for 16-bit inputs. ../rwkv_scan.py gives the formulas and their letters.

One program is one warpgroup that walks a 64 x 64 block of one head's state through time. The blocks of a wider head
are independent, and each writes its own partial sum of the results.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..stretches import own, stretch
from . import tma
from .decay import chunk_decay, log_w_tiles, split_log_w
from .descriptors import addresses
from .fragments import COLUMNS, ROWS, SIZE, pack, row_index, zeros
from .levels import Blocks, Pair, join_chunk, pair_gradients, scores
from .masks import carried, reader_columns, readers, up_to, writer_columns, writers
from .packing import delete_masked, load_words, to_operands
from .products import wait, wgmma
from .relay import hand_over, take_over
from .sealing import keep_rows, read_by_any
from .states import load_state, load_vector, store_state, store_vector
from .tiles import allocate, allocate_vector, as_dtype, get, layout, nth, publish, put, tr
from .tma import chunk_at

INPUTS = layout(log_w=2, r=1, k=1)  # two sets take turns, so that one fills while the other is read
FORWARD_TILES = layout(inputs=2 * 4, V=1, S=1, P=1, X=1, Y=1, Out=1)
BACKWARD_TILES = layout(inputs=2 * 4, V=1, dO=1, S=1, P=1, D=1, X=1)


class Places(NamedTuple):
    """Where this program's chunk is in each kind of array."""

    key: gl.tuple
    value: gl.tuple
    key_partials: gl.tuple
    value_partials: gl.tuple
    saved: gl.tuple


@gluon.jit
def _places(chunk: gl.tensor, H: gl.constexpr, KEYS: gl.constexpr, VALUES: gl.constexpr) -> Places:
    block = gl.program_id(0) % (KEYS * VALUES)
    (row, token, head, saved), key, value = chunk_at(chunk, H, block, KEYS * VALUES), block // VALUES, block % VALUES
    keys, values = (token, head, key * SIZE), (token, head, value * SIZE)
    partials = (row * VALUES + value,) + keys, (row * KEYS + key,) + values
    return Places((row,) + keys, (row,) + values, *partials, (row, token, head, saved))


@gluon.jit
def _state_tile(KEYS: gl.constexpr, VALUES: gl.constexpr) -> gl.tensor:
    return own(gl.program_id(0) // (KEYS * VALUES)) * (KEYS * VALUES) + gl.program_id(0) % (KEYS * VALUES)


@gluon.jit
def _key_tiles(inputs: gl.tuple, DTYPES: gl.constexpr, step: gl.tensor) -> gl.tuple:
    """The tiles of log_w, r and k, and `W`."""
    own = nth(inputs, step & 1, INPUTS)
    Wraw, W = log_w_tiles(own.log_w, DTYPES[0])
    return (Wraw, as_dtype(own.r, DTYPES[1]), as_dtype(own.k, DTYPES[1])), W


@gluon.jit
def rwkv6_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v
    outputs: gl.tuple,  # descriptors of the output's shares and, for the backward pass, of each chunk's S and P
    u_ptr: gl.tensor,
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,  # blocks of K
    VALUES: gl.constexpr,  # blocks of V
) -> None:
    arrays = addresses(inputs + outputs, "rwkv6_forward", packing_ptrs, H * KEYS * VALUES)
    (r, log_w, k, v, out), saved = arrays[:5], arrays[5:]
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H * KEYS * VALUES, False)
    state = load_state(first_ptr if relay_ptr is None else last_ptr, _state_tile(KEYS, VALUES), VALUES)
    u, t = load_vector(u_ptr, gl.program_id(0) // VALUES), allocate(FORWARD_TILES)
    Bonus = allocate_vector()
    Bonus.store(u)
    keys_ready, v_ready = tma.new_barrier(), tma.new_barrier()
    tma.load((log_w, r, k), _key_tiles(t.inputs, DTYPES, 0)[0], _places(first, H, KEYS, VALUES).key, keys_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, first, chunks, H * KEYS * VALUES)

    for chunk in tl.range(first, stop, disable_licm=True):
        at, words = _places(chunk, H, KEYS, VALUES), None
        tma.load((v,), (t.V,), at.value, v_ready, True)
        mbarrier.wait(keys_ready, chunk - first & 1)
        (Wraw, R, K), W = _key_tiles(t.inputs, DTYPES, chunk - first)
        next_tiles = _key_tiles(t.inputs, DTYPES, chunk - first + 1)[0]
        next_at = _places(chunk + 1, H, KEYS, VALUES).key
        tma.load((log_w, r, k), next_tiles, next_at, keys_ready, chunk + 1 < stop)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk + 1, chunks, H * KEYS * VALUES)
        delete_masked((Wraw, R, K), words)
        split_log_w(Wraw, W)
        queries, keys, levels, partials = join_chunk(Pair(R, K, W, u, False))
        bonus = gl.sum(get(R) * get(K) * Bonus.load(COLUMNS)[None, :], 1)
        p = up_to(scores(levels, partials, bonus, t.X, t.Y), row_index(), words)
        tma.wait_for_stores()
        put(t.X, reader_columns(queries, words))
        put(t.S, read_by_any(state, words))
        if len(saved) > 0:
            put(t.P, p)
        publish()
        if len(saved) > 0:
            tma.store(saved, (t.S, t.P), at.saved)
        state = carried(state * chunk_decay(W)[:, None], words)
        mbarrier.wait(v_ready, chunk - first & 1)
        to_operands((t.V,), DTYPES[1], words)
        written = keep_rows(writers, t.V, t.Y, words)
        y, state = wait((wgmma(p, t.V, wgmma(tr(t.X), t.S)), wgmma(writer_columns(keys, words), written, state)))
        tma.put_and_store(out, at.value_partials, as_dtype(t.Out, DTYPES[1]), y)

    tma.wait_for_stores()
    store_state(last_ptr, state, _state_tile(KEYS, VALUES), VALUES)
    hand_over(relay_ptr)


@gluon.jit
def rwkv6_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S and P
    gradients: gl.tuple,  # descriptors of the partial sums of the inputs' gradients
    u_ptr: gl.tensor,
    du_ptr: gl.tensor,  # each program's partial sum
    packing_ptrs: gl.tuple | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,  # the gradient of the final state
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
) -> None:
    r, log_w, k, v, dout, saved_S, saved_P, dr, dlog_w, dk, dv = addresses(
        inputs + residuals + gradients, "rwkv6_backward", packing_ptrs, H * KEYS * VALUES
    )
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    first, stop = take_over(relay_ptr, packing_ptrs, chunks, H * KEYS * VALUES, True)
    dstate = load_state(first_ptr if relay_ptr is None else last_ptr, _state_tile(KEYS, VALUES), VALUES)
    u, t = load_vector(u_ptr, gl.program_id(0) // VALUES), allocate(BACKWARD_TILES)
    du = gl.zeros_like(u) if relay_ptr is None else load_vector(du_ptr, gl.program_id(0))
    keys_ready, values_ready, saved_ready = tma.new_barrier(), tma.new_barrier(), tma.new_barrier()
    at = _places(stop - 1, H, KEYS, VALUES)
    tma.load((log_w, r, k), _key_tiles(t.inputs, DTYPES, 0)[0], at.key, keys_ready, True)
    tma.load((v, dout), (t.V, t.dO), at.value, values_ready, True)
    tma.load((saved_S, saved_P), (t.S, t.P), at.saved, saved_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, stop - 1, chunks, H * KEYS * VALUES)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, words = stop - 1 - step, None
        at, earlier = _places(chunk, H, KEYS, VALUES), _places(chunk - 1, H, KEYS, VALUES)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk - 1, chunks, H * KEYS * VALUES)
        (Wraw, R, K), W = _key_tiles(t.inputs, DTYPES, step)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked((Wraw, R, K), words)
        split_log_w(Wraw, W)
        pair = Pair(R, K, W, u, False)
        queries, keys, levels = join_chunk(pair)[:3]

        tma.wait_for_stores()
        tma.load((log_w, r, k), _key_tiles(t.inputs, DTYPES, step + 1)[0], earlier.key, keys_ready, chunk > first)
        put(t.D, dstate)
        put(t.X, writer_columns(keys, words))
        publish()
        dstate *= carried(chunk_decay(W), words)[:, None]
        mbarrier.wait(saved_ready, step & 1)
        through = gl.sum(get(t.S) * dstate, 1)  # what every token's decay gains from the state that passes through
        mbarrier.wait(values_ready, step & 1)
        to_operands((t.V, t.dO), DTYPES[1], words)
        dV, dP = wgmma(tr(t.P), t.dO, wgmma(tr(t.X), t.D)), wgmma(t.dO, tr(t.V))
        dV, dP, dstate = wait((dV, dP, wgmma(reader_columns(queries, words), t.dO, dstate)))
        put(t.X, up_to(dP, row_index(), words))
        dV = pack(dV, DTYPES[1])
        dq, dkeys = wait((wgmma(t.S, tr(t.dO)), wgmma(t.D, tr(t.V))))
        tma.put_and_store(dv, at.value_partials, as_dtype(t.D, DTYPES[1]), dV)
        tma.load((v, dout), (t.V, t.dO), earlier.value, values_ready, chunk > first)
        tma.load((saved_S, saved_P), (t.S, t.P), earlier.saved, saved_ready, chunk > first)

        whole = Blocks(reader_columns(dq, words), writer_columns(dkeys, words), through[:, None] + zeros())
        dR, dK, dW, du_here = pair_gradients(pair, levels, whole, t.X)
        du += gl.convert_layout(du_here, du.type.layout, assert_trivial=True)
        gl.barrier()
        put(tr(R), dR)
        put(tr(K), dK)
        put(tr(Wraw), dW)
        publish()
        delete_masked((Wraw,), words)
        tma.store((dr, dlog_w, dk), (R, Wraw, K), at.key_partials)

    tma.wait_for_stores()
    store_state(last_ptr, dstate, _state_tile(KEYS, VALUES), VALUES)
    store_vector(du_ptr, own(gl.program_id(0)), du)
    hand_over(relay_ptr)


@gluon.jit
def rwkv6_summary(
    inputs: gl.tuple,  # descriptors of log_w, k and v; in reverse, of log_w, r and dout
    packing_ptrs: gl.tuple | None,
    maps_ptr: gl.tensor,
    added_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """The map of a stretch: see ../stretches.py."""
    (log_w, adding, values), t = addresses(inputs, "rwkv6_summary"), allocate(FORWARD_TILES)
    keys_ready, v_ready = tma.new_barrier(), tma.new_barrier()
    first, stop = stretch(chunks, SIZE)
    DTYPES: gl.constexpr = inputs[0].dtype, inputs[1].dtype
    begin, direction = (stop - 1, -1) if REVERSE else (first, 1)
    targets, at = _key_tiles(t.inputs, DTYPES, 0)[0], _places(begin, H, KEYS, VALUES)
    tma.load((log_w, adding), targets[:2], at.key, keys_ready, True)
    tma.load((values,), targets[2:], at.value, v_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, begin, chunks, H * KEYS * VALUES)
    M, N = gl.full([SIZE], 1.0, gl.float32, ROWS), zeros()

    for step in tl.range(stop - first, disable_licm=True):
        later, words = begin + direction * (step + 1), None
        mbarrier.wait(keys_ready, step & 1)
        mbarrier.wait(v_ready, step & 1)
        next_tiles, next_at = _key_tiles(t.inputs, DTYPES, step + 1)[0], _places(later, H, KEYS, VALUES)
        tma.load((log_w, adding), next_tiles[:2], next_at.key, keys_ready, first + step + 1 < stop)
        tma.load((values,), next_tiles[2:], next_at.value, v_ready, first + step + 1 < stop)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, later, chunks, H * KEYS * VALUES)
        (Wraw, X, V), W = _key_tiles(t.inputs, DTYPES, step)
        V = as_dtype(V, gl.bfloat16)
        delete_masked((Wraw, X), words)
        to_operands((V,), DTYPES[1], words)
        split_log_w(Wraw, W)
        queries, keys = join_chunk(Pair(X, X, W, M, False))[:2]
        adds = reader_columns(queries, words) if REVERSE else writer_columns(keys, words)
        decay, V = chunk_decay(W), keep_rows(readers if REVERSE else writers, V, V, words)
        M, N = carried(M * decay, words), wait(wgmma(adds, V, carried(N * decay[:, None], words)))

    store_vector(maps_ptr, _state_tile(KEYS, VALUES) // VALUES, M)
    store_state(added_ptr, N, _state_tile(KEYS, VALUES), VALUES)
