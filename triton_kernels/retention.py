"""Portable retention kernels.

    S_t = exp(log_gamma) S_{t-1} + k_t v_t'        out_t = scale q_t' S_t

In a chunk, let p count the unmasked tokens up to each one and n all of them, and let D = gamma^(p_i - p_j):

    O = scale (gamma^p Q S + tril(D Q K') V)        S+ = gamma^n S + (gamma^(n - p) K)' V

The gradients are the same scan on other arguments:

    dv: (k, q, dout) from dS, in reverse        dk: (v, dout, q) from dS', in reverse        dq: (dout, v, k) from S'

They are bound by memory, so they run side by side, and only the first to read a token pays for it. To keep pace with
the others, dq takes the intervals in reverse, and *replays* each from the state that the forward pass saved for it.
"""

import triton
import triton.language as tl

from . import tiles
from .decay import exp, floored
from .packing import carried, document, reads_state, writes_state
from .products import dot, fine_dot, operand
from .sealing import is_finite
from .stretches import UNIT, own, stretch
from .tiles import Rows, band, chunk_rows, load, load_matrix, rows_where, state_block, store, store_matrix, store_vector

INTERVAL = UNIT  # tokens from one saved state to the next


@triton.jit
def head_constants(constants_ptr: tl.tensor, head: tl.tensor) -> tl.tuple:
    """log_gamma and scale."""
    return floored(tl.load(constants_ptr + 2 * head)), tl.load(constants_ptr + 2 * head + 1)


@triton.jit
def _counts(tokens: Rows, remaining: tl.tensor, PACKED: tl.constexpr) -> tl.tuple:
    """p and n. Without packing p is the same in every chunk, and so is D."""
    CHUNK: tl.constexpr = tokens.offsets.shape[0]
    if PACKED:
        p = tl.cumsum(tokens.loaded.to(tl.float32), 0)
        return p, tl.max(p)
    else:
        return tl.arange(1, CHUNK + 1).to(tl.float32), tl.minimum(remaining, CHUNK).to(tl.float32)


@triton.jit
def _powers(log_gamma: tl.tensor, p: tl.tensor, n: tl.tensor, word: tl.tensor, reverse: tl.tensor) -> tl.tuple:
    """gamma to the power of each distance, or 0 across documents: from S, to S+, between tokens, between states."""
    i, (first, last) = tl.arange(0, word.shape[0]), document(word)
    entering = tl.where(reads_state(word), exp(log_gamma * p), 0.0)
    leaving = tl.where(writes_state(word, word.shape[0]), exp(log_gamma * tl.maximum(n - p, 0.0)), 0.0)
    D = exp(log_gamma * tl.abs(p[:, None] - p[None, :]))
    D = band(D, tl.where(reverse, i, first), tl.where(reverse, last, i))
    return entering[:, None], leaving[:, None], D, carried(exp(log_gamma * n), word)


@triton.jit
def _pick(ptrs: tl.tuple | None, n: tl.tensor) -> tl.tensor | None:
    """The n-th pointer, or the last."""
    if ptrs is None:
        return None
    else:
        ptr = ptrs[0]
        for m in tl.static_range(1, len(ptrs)):
            ptr = tl.where(n >= m, ptrs[m], ptr)
        return ptr


@triton.jit
def retention_scan(
    input_ptrs: tl.tuple,  # the q, the k and the v of each scan, and each head's log_gamma and scale
    packing_ptrs: tl.tuple | None,
    first_ptrs: tl.tuple | None,  # the state that each scan starts from
    last_ptr: tl.tensor | None,  # where the first scan ends
    states_ptr: tl.tensor | None,  # each interval's S: to save, or in reverse for the last of three scans to replay
    maps_ptr: tl.tensor | None,  # each stretch's M
    out_ptrs: tl.tuple | None,  # [batch, T, H, blocks of K, V]: each block's partial sum
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
    REVERSE: tl.constexpr,
    SKIP_END: tl.constexpr,  # whether the results of the stretch that the pass ends in go unread
) -> None:
    """Walk one block of one head's state through time, in one of several scans that have the same types."""
    SCANS: tl.constexpr = len(input_ptrs[0])
    REPLAY: tl.constexpr = SCANS == 3
    scan, per_interval = tl.program_id(0) % SCANS, INTERVAL // CHUNK
    head, block, keys, values = state_block(tl.program_id(0) // SCANS, K, V, BLOCK_K, BLOCK_V)
    first, stop = stretch(tl.cdiv(T, CHUNK), CHUNK, packing_ptrs, head // H)
    q_ptr, k_ptr, v_ptr = _pick(input_ptrs[0], scan), _pick(input_ptrs[1], scan), _pick(input_ptrs[2], scan)
    log_gamma, scale = head_constants(input_ptrs[3], head)
    replays = scan == SCANS - 1 if REPLAY else False
    reverse = ~replays if REPLAY else REVERSE
    if SKIP_END:
        stop = tl.where(tl.program_id(1) == (0 if REVERSE else tl.num_programs(1) - 1), first + 1, stop)

    # A reset is a factor of 0, which lets a NaN through to the end. Then a slower, sealed walk repeats the work.
    finite = False
    for sealed in tl.static_range(2 if packing_ptrs is not None and not REVERSE else 1):
        if not finite:
            # The state is kept transposed, on the left of its products, where the tensor cores read it from registers.
            S = load_matrix(_pick(first_ptrs, scan), own(head), keys, values).T
            passing = 1.0
            tl.assume(first < stop)  # a way round the loop would make every product in it wait
            for step in tl.range(first, stop, num_stages=1 if sealed else None):
                chunk = first + stop - 1 - step if REVERSE else step
                interval = chunk // per_interval
                if REPLAY:
                    from_end = tl.minimum(interval * per_interval + per_interval, stop) - 1 - chunk
                    chunk = tl.where(replays, interval * per_interval + from_end, chunk)
                    starts = replays & (from_end == 0)
                    rows = tiles.matrix_rows(head * tl.cdiv(T, INTERVAL) + interval, values.places, V)
                    rows = Rows(rows.first, rows.offsets, tl.where(starts, rows.loaded, False), rows.stored)
                    S = tl.where(starts, 0.0 if states_ptr is None else load(states_ptr, rows, keys), S)
                elif states_ptr is not None:
                    state, place = S.to(OPERAND).T, head * tl.cdiv(T, INTERVAL) + interval
                    if chunk % per_interval == 0:
                        store_matrix(states_ptr, place, keys, values, state)
                tokens, word = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK)
                q, k = operand(load(q_ptr, tokens, keys), OPERAND), operand(load(k_ptr, tokens, keys), OPERAND)
                v = operand(load(v_ptr, tokens, values), OPERAND)
                p, n = _counts(tokens, T - chunk * CHUNK, packing_ptrs is not None)
                entering, leaving, D, decay = _powers(log_gamma, p, n, word, reverse)
                reading = tl.where(reverse, leaving, scale * entering)
                writing = tl.where(reverse, scale * entering, leaving)
                P = (dot(q, k.T, None, 2) * (scale * D)).to(OPERAND)
                read = dot(S, q.T, None, 2) * reading.T
                if sealed:
                    read = tl.where(reads_state(word)[None, :], read, 0.0)
                out = dot(v.T, P.T, read, 2)
                store(_pick(out_ptrs, scan), tiles.partial_rows(tokens, block, tl.cdiv(K, BLOCK_K)), values, out.T)
                if maps_ptr is not None:  # the states between stretches must be as fine as the head gradients' own
                    k, v, passing = load(k_ptr, tokens, keys), load(v_ptr, tokens, values), decay * passing
                if sealed:
                    kept = writes_state(word, CHUNK)
                    S, k, v = carried(S, word), rows_where(kept, k), rows_where(kept, v)
                S = decay * S + (dot if maps_ptr is None else fine_dot)(v.T * writing.T, k, None, 2)
            if scan == 0:
                store_matrix(last_ptr, own(head), keys, values, S.T)
            if maps_ptr is not None:
                store_vector(maps_ptr, own(head), keys, tl.full([BLOCK_K], 1.0, tl.float32) * passing)
            finite = is_finite((S,))


@triton.jit
def retention_head_gradients(
    input_ptrs: tl.tuple,  # q, k, v, and each head's log_gamma and scale
    packing_ptrs: tl.tuple | None,
    dout_ptr: tl.tensor,
    initial_ptr: tl.tensor | None,
    dfinal_ptr: tl.tensor | None,
    dconstants_ptr: tl.tensor,  # each program's partial sums of dlog_gamma and dscale
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """The scan again, carrying the state's derivative in log_gamma, where each term is weighted by its distance.

    Summing q dq - k dk over time would give the same, but only after cancellations that grow with T. Even
    so, a head's terms can add up to nearly 0, which would magnify the rounding of plain products.
    """
    PARTS: tl.constexpr = 3 if OPERAND == tl.float32 else 2
    q_ptr, k_ptr, v_ptr, constants_ptr = input_ptrs
    head, _, keys, values = state_block(tl.program_id(0), K, V, BLOCK_K, BLOCK_V)
    (log_gamma, scale), S = head_constants(constants_ptr, head), load_matrix(initial_ptr, own(head), keys, values)
    tangent, dlog_gamma, dscale = tl.zeros_like(S), 0.0, 0.0
    first, stop = stretch(tl.cdiv(T, CHUNK), CHUNK, packing_ptrs, head // H)
    for chunk in range(first, stop):
        tokens, word = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK)
        q, k = load(q_ptr, tokens, keys), load(k_ptr, tokens, keys)
        v, dO = load(v_ptr, tokens, values), load(dout_ptr, tokens, values)
        p, n = _counts(tokens, T - chunk * CHUNK, packing_ptrs is not None)
        entering, leaving, D, decay = _powers(log_gamma, p, n, word, False)
        pairs = fine_dot(q, k.T, None, PARTS) * D * fine_dot(dO, v.T, None, PARTS)
        from_state = tl.sum(fine_dot(q, S, None, PARTS) * entering * dO, 1)
        from_tangent = tl.sum(fine_dot(q, tangent, None, PARTS) * entering * dO, 1)
        # Scalar sums: Triton 3.9 crashes on vectors that are reduced and accumulated in a loop like this.
        dscale += tl.sum(tl.sum(pairs, 1) + from_state)
        dlog_gamma += tl.sum(tl.sum(pairs * (p[:, None] - p[None, :]), 1) + p * from_state + from_tangent)
        tangent = decay * (tangent + n * S) + fine_dot(k.T, v * leaving * (n - p)[:, None], None, PARTS)
        S = decay * S + fine_dot(k.T, v * leaving, None, PARTS)
    through_state = tl.sum(tangent * load_matrix(dfinal_ptr, own(head), keys, values))
    tl.store(dconstants_ptr + 2 * own(tl.program_id(0)), scale * dlog_gamma + through_state)
    tl.store(dconstants_ptr + 2 * own(tl.program_id(0)) + 1, dscale)
