"""RWKV6 on Hopper, for 16-bit inputs. ../rwkv_scan.py gives the formulas and their letters.

One program is one warpgroup that walks a 64 x 64 block of one head's state through time. The blocks of a wider head
are independent, and each writes its own share of the results.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..stretches import own, stretch
from .copies import (
    addresses,
    chunk_at,
    fetch,
    load_state,
    load_vector,
    new_barrier,
    reclaim,
    send,
    store,
    store_state,
    store_vector,
)
from .decay import chunk_decay, log_w_tiles, split
from .levels import Blocks, Pair, gradients, join_chunk, scores
from .packing import admit, carried, delete_masked, load_words, reader_columns, readers, up_to, writer_columns, writers
from .relay import hand_over, take_over
from .sealing import keep_rows, read_by_any
from .tiles import (
    COLUMNS,
    ROWS,
    SIZE,
    allocate,
    allocate_vector,
    done,
    get,
    holding,
    more,
    pack,
    publish,
    put,
    row_index,
    start,
    tiles,
    tr,
    zeros,
)


@gluon.jit
def _places(chunk: gl.tensor, H: gl.constexpr, KEYS: gl.constexpr, VALUES: gl.constexpr) -> gl.tuple:
    """Where this program's chunk is among the keys, the values, the shares of each, and the saved tiles."""
    block = gl.program_id(0) % (KEYS * VALUES)
    (row, token, head, saved), key, value = chunk_at(chunk, H, block, KEYS * VALUES), block // VALUES, block % VALUES
    keys, values = (token, head, key * SIZE), (token, head, value * SIZE)
    shares = (row * VALUES + value,) + keys, (row * KEYS + key,) + values
    return ((row,) + keys, (row,) + values) + shares + ((row, token, head, saved),)


@gluon.jit
def _state_tile(KEYS: gl.constexpr, VALUES: gl.constexpr) -> gl.tensor:
    return own(gl.program_id(0) // (KEYS * VALUES)) * (KEYS * VALUES) + gl.program_id(0) % (KEYS * VALUES)


@gluon.jit
def _key_tiles(memory: gl.shared_memory_descriptor, DTYPES: gl.constexpr, step: gl.tensor) -> gl.tuple:
    """The tiles of log_w, r and k, and `W`. Two sets take turns, so that one fills while the other is read."""
    first = (step & 1) * 4
    Wraw, W = log_w_tiles(memory, DTYPES[0], first)
    return (Wraw,) + tiles(memory, first + 2, 2, DTYPES[1]), W


@gluon.jit
def rwkv6_forward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v
    outputs: gl.tuple,  # descriptors of the output's shares and, for the backward pass, of each chunk's S and P
    u_ptr: gl.tensor,
    packing_ptr: gl.tensor | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,  # blocks of K
    VALUES: gl.constexpr,  # blocks of V
) -> None:
    arrays = addresses(inputs + outputs, "rwkv6_forward")
    r, log_w, k, v, out = arrays[:5]
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    first, stop = take_over(relay_ptr, chunks, False)
    state = load_state(first_ptr if relay_ptr is None else last_ptr, _state_tile(KEYS, VALUES), VALUES)
    u, memory = load_vector(u_ptr, gl.program_id(0) // VALUES), allocate()
    V, S, P, X, Y, Out = tiles(memory, 8, 6)
    Bonus = allocate_vector()
    Bonus.store(u)
    keys_ready, v_ready = new_barrier(), new_barrier()
    fetch((log_w, r, k), _key_tiles(memory, DTYPES, 0)[0], _places(first, H, KEYS, VALUES)[0], keys_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, first, chunks, H * KEYS * VALUES)

    for chunk in tl.range(first, stop, disable_licm=True):  # `first` is even, as the barriers' phases need
        (_, values_at, _, out_at, saved_at), words = _places(chunk, H, KEYS, VALUES), None
        fetch((v,), (V,), values_at, v_ready, True)
        mbarrier.wait(keys_ready, chunk & 1)
        (Wraw, R, K), W = _key_tiles(memory, DTYPES, chunk)
        next_tiles, next_at = _key_tiles(memory, DTYPES, chunk + 1)[0], _places(chunk + 1, H, KEYS, VALUES)[0]
        fetch((log_w, r, k), next_tiles, next_at, keys_ready, chunk + 1 < stop)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk + 1, chunks, H * KEYS * VALUES)
        delete_masked((Wraw, R, K), words)
        split(Wraw, W)
        queries, keys, levels, shares = join_chunk(Pair(R, K, W, u, False))
        bonus = gl.sum(get(R) * get(K) * Bonus.load(COLUMNS)[None, :], 1)
        p = up_to(scores(levels, shares, bonus, X, Y), row_index(), words)
        reclaim()
        put(X, reader_columns(queries, words))
        put(S, read_by_any(state, words))
        if len(outputs) > 1:
            put(P, p)
        publish()
        if len(outputs) > 1:
            store(arrays[5:], (S, P), saved_at)
        state = carried(state * chunk_decay(W)[:, None], words)
        mbarrier.wait(v_ready, chunk & 1)
        admit((V,), DTYPES[1], words)
        written = keep_rows(writers, V, Y, words)
        y, state = done((more(p, V, start(tr(X), S)), more(writer_columns(keys, words), written, state)))
        send(out, out_at, holding(Out, DTYPES[1]), y)

    reclaim()
    store_state(last_ptr, state, _state_tile(KEYS, VALUES), VALUES)
    hand_over(relay_ptr)


@gluon.jit
def rwkv6_backward(
    inputs: gl.tuple,  # descriptors of r, log_w, k, v
    residuals: gl.tuple,  # descriptors of dout, and of each chunk's S and P
    shares: gl.tuple,  # descriptors of the shares of the inputs' gradients
    u_ptr: gl.tensor,
    du_ptr: gl.tensor,  # each program's share
    packing_ptr: gl.tensor | None,
    relay_ptr: gl.tensor | None,
    first_ptr: gl.tensor | None,  # the gradient of the final state
    last_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
) -> None:
    r, log_w, k, v, dout, states, saved_scores, dr, dlog_w, dk, dv = addresses(
        inputs + residuals + shares, "rwkv6_backward"
    )
    DTYPES: gl.constexpr = inputs[1].dtype, inputs[0].dtype
    first, stop = take_over(relay_ptr, chunks, True)
    dstate = load_state(first_ptr if relay_ptr is None else last_ptr, _state_tile(KEYS, VALUES), VALUES)
    u, memory = load_vector(u_ptr, gl.program_id(0) // VALUES), allocate()
    du = gl.zeros_like(u) if relay_ptr is None else load_vector(du_ptr, gl.program_id(0))
    V, dO, S, P, D, X = tiles(memory, 8, 6)
    keys_ready, values_ready, saved_ready = new_barrier(), new_barrier(), new_barrier()
    at = _places(stop - 1, H, KEYS, VALUES)
    fetch((log_w, r, k), _key_tiles(memory, DTYPES, 0)[0], at[0], keys_ready, True)
    fetch((v, dout), (V, dO), at[1], values_ready, True)
    fetch((states, saved_scores), (S, P), at[4], saved_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, stop - 1, chunks, H * KEYS * VALUES)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, words = stop - 1 - step, None
        at, earlier = _places(chunk, H, KEYS, VALUES), _places(chunk - 1, H, KEYS, VALUES)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk - 1, chunks, H * KEYS * VALUES)
        (Wraw, R, K), W = _key_tiles(memory, DTYPES, step)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked((Wraw, R, K), words)
        split(Wraw, W)
        pair = Pair(R, K, W, u, False)
        queries, keys, levels = join_chunk(pair)[:3]

        reclaim()
        fetch((log_w, r, k), _key_tiles(memory, DTYPES, step + 1)[0], earlier[0], keys_ready, chunk > first)
        put(D, dstate)
        put(X, writer_columns(keys, words))
        publish()
        dstate *= carried(chunk_decay(W), words)[:, None]
        mbarrier.wait(saved_ready, step & 1)
        through = gl.sum(get(S) * dstate, 1)  # what every token's decay gains from the state that passes through
        mbarrier.wait(values_ready, step & 1)
        admit((V, dO), DTYPES[1], words)
        dV, dP = more(tr(P), dO, start(tr(X), D)), start(dO, tr(V))
        dV, dP, dstate = done((dV, dP, more(reader_columns(queries, words), dO, dstate)))
        put(X, up_to(dP, row_index(), words))
        dV = pack(dV, DTYPES[1])
        dq, dkeys = done((start(S, tr(dO)), start(D, tr(V))))
        send(dv, at[3], holding(D, DTYPES[1]), dV)
        fetch((v, dout), (V, dO), earlier[1], values_ready, chunk > first)
        fetch((states, saved_scores), (S, P), earlier[4], saved_ready, chunk > first)

        whole = Blocks(reader_columns(dq, words), writer_columns(dkeys, words), through[:, None] + zeros())
        dR, dK, dW, share = gradients(pair, levels, whole, X)
        du += gl.convert_layout(share, du.type.layout, assert_trivial=True)
        gl.barrier()
        put(tr(R), dR)
        put(tr(K), dK)
        put(tr(Wraw), dW)
        publish()
        delete_masked((Wraw,), words)
        store((dr, dlog_w, dk), (R, Wraw, K), at[2])

    reclaim()
    store_state(last_ptr, dstate, _state_tile(KEYS, VALUES), VALUES)
    store_vector(du_ptr, own(gl.program_id(0)), du)
    hand_over(relay_ptr)


@gluon.jit
def rwkv6_summary(
    inputs: gl.tuple,  # descriptors of log_w, k and v; in reverse, of log_w, r and dout
    packing_ptr: gl.tensor | None,
    maps_ptr: gl.tensor,
    added_ptr: gl.tensor,
    chunks: gl.tensor,
    H: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """The map of a stretch: see ../stretches.py."""
    arrays, memory, keys_ready, v_ready = addresses(inputs, "rwkv6_summary"), allocate(), new_barrier(), new_barrier()
    first, stop = stretch(chunks, SIZE)
    DTYPES: gl.constexpr = inputs[0].dtype, inputs[1].dtype
    begin, direction = (stop - 1, -1) if REVERSE else (first, 1)
    targets, at = _key_tiles(memory, DTYPES, 0)[0], _places(begin, H, KEYS, VALUES)
    fetch(arrays[:2], targets[:2], at[0], keys_ready, True)
    fetch(arrays[2:], targets[2:], at[1], v_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, begin, chunks, H * KEYS * VALUES)
    M, N = gl.full([SIZE], 1.0, gl.float32, ROWS), zeros()

    for step in tl.range(stop - first, disable_licm=True):
        later, words = begin + direction * (step + 1), None
        mbarrier.wait(keys_ready, step & 1)
        mbarrier.wait(v_ready, step & 1)
        next_tiles, next_at = _key_tiles(memory, DTYPES, step + 1)[0], _places(later, H, KEYS, VALUES)
        fetch(arrays[:2], next_tiles[:2], next_at[0], keys_ready, first + step + 1 < stop)
        fetch(arrays[2:], next_tiles[2:], next_at[1], v_ready, first + step + 1 < stop)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, later, chunks, H * KEYS * VALUES)
        (Wraw, X, V), W = _key_tiles(memory, DTYPES, step)
        V = holding(V, gl.bfloat16)
        delete_masked((Wraw, X), words)
        admit((V,), DTYPES[1], words)
        split(Wraw, W)
        queries, keys = join_chunk(Pair(X, X, W, M, False))[:2]
        adds = reader_columns(queries, words) if REVERSE else writer_columns(keys, words)
        decay, V = chunk_decay(W), keep_rows(readers if REVERSE else writers, V, V, words)
        M, N = carried(M * decay, words), done((more(adds, V, carried(N * decay[:, None], words)),))[0]

    store_vector(maps_ptr, _state_tile(KEYS, VALUES) // VALUES, M)
    store_state(added_ptr, N, _state_tile(KEYS, VALUES), VALUES)
