"""Portable retention kernels.

    S_t = exp(log_gamma) S_{t-1} + k_t v_t'        out_t = scale q_t' S_t

In a chunk, let p count the unmasked tokens up to each one and n all of them, and let D = gamma^(p_i - p_j):

    O = scale (gamma^p Q S + tril(D Q K') V)        S+ = gamma^n S + (gamma^(n - p) K)' V

The gradients are the same scan on other arguments, so nothing is saved for them:

    dq: (dout, v, k) from S'        dk: (v, dout, q) from dS', in reverse        dv: (k, q, dout) from dS, in reverse
"""

import triton
import triton.language as tl

from .decay import exp, floored
from .packing import carries_state, document, reads_state, writes_state
from .tiles import Rows, band, block_columns, chunk_rows, dot, load, load_state, store, store_state


@triton.constexpr_function
def whole(width: int) -> int:
    """The block that holds a whole width."""
    return max(32, 1 << (width - 1).bit_length())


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
def _powers(log_gamma: tl.tensor, p: tl.tensor, n: tl.tensor, word: tl.tensor, REVERSE: tl.constexpr) -> tl.tuple:
    """gamma to the power of each distance, or 0 across documents: from S, to S+, between tokens, between states."""
    i, (first, last) = tl.arange(0, word.shape[0]), document(word)
    entering = tl.where(reads_state(word), exp(log_gamma * p), 0.0)
    leaving = tl.where(writes_state(word, word.shape[0]), exp(log_gamma * tl.maximum(n - p, 0.0)), 0.0)
    D = exp(log_gamma * tl.abs(p[:, None] - p[None, :]))
    D = band(D, i, last) if REVERSE else band(D, first, i)
    return entering[:, None], leaving[:, None], D, exp(log_gamma * n) * carries_state(word)


@triton.jit
def _scan(
    input_ptrs: tl.tuple,  # q, k, v, and each head's log_gamma and scale
    packing_ptr: tl.tensor | None,
    first_ptr: tl.tensor | None,  # the state to start from
    last_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Walk one head and one block of V through time."""
    q_ptr, k_ptr, v_ptr, log_gamma_ptr, scale_ptr = input_ptrs
    keys, values, chunks = block_columns(0, whole(K), K), block_columns(block, BLOCK, V), tl.cdiv(T, CHUNK)
    log_gamma, scale = floored(tl.load(log_gamma_ptr + head)), tl.load(scale_ptr + head)
    S = load_state(first_ptr, head, keys, values)
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        tokens, word = chunk_rows(packing_ptr, head, chunk, T, H, CHUNK)
        q, k = load(q_ptr, tokens, keys).to(OPERAND), load(k_ptr, tokens, keys).to(OPERAND)
        v = load(v_ptr, tokens, values).to(OPERAND)
        p, n = _counts(tokens, T - chunk * CHUNK, packing_ptr is not None)
        entering, leaving, D, decay = _powers(log_gamma, p, n, word, REVERSE)
        reading, writing = (leaving, scale * entering) if REVERSE else (scale * entering, leaving)
        store(out_ptr, tokens, values, dot(dot(q, k.T) * (scale * D), v, dot(q, S.to(OPERAND)) * reading))
        S = dot(k.T, (v * writing).to(OPERAND), decay * S)
    store_state(last_ptr, head, keys, values, S)


@triton.jit
def retention_forward(
    input_ptrs: tl.tuple,  # q, k, v, and each head's log_gamma and scale
    packing_ptr: tl.tensor | None,
    initial_ptr: tl.tensor | None,
    final_ptr: tl.tensor,
    out_ptr: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    head, block = tl.program_id(0) // tl.cdiv(V, BLOCK_V), tl.program_id(0) % tl.cdiv(V, BLOCK_V)
    _scan(
        input_ptrs,
        packing_ptr,
        initial_ptr,
        final_ptr,
        out_ptr,
        head,
        block,
        T,
        H,
        K,
        V,
        CHUNK,
        BLOCK_V,
        OPERAND,
        False,
    )


@triton.jit
def retention_backward(
    input_ptrs: tl.tuple,  # q, k, v, and each head's log_gamma and scale
    packing_ptr: tl.tensor | None,
    dout_ptr: tl.tensor,
    tr_initial_ptr: tl.tensor | None,
    tr_dfinal_ptr: tl.tensor | None,
    dfinal_ptr: tl.tensor | None,
    dinitial_ptr: tl.tensor | None,
    gradient_ptrs: tl.tuple,  # dq, dk, dv
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """All three scans at once. Those of dk and dv read q and dout at the same time, so one finds them in the cache."""
    q, k, v, log_gamma, scale = input_ptrs
    dq, dk, dv = gradient_ptrs
    key_blocks = tl.cdiv(K, BLOCK_K)
    scans = 2 * key_blocks + tl.cdiv(V, BLOCK_V)
    head, n = tl.program_id(0) // scans, tl.program_id(0) % scans
    if n < key_blocks:
        _scan(
            (dout_ptr, v, k, log_gamma, scale),
            packing_ptr,
            tr_initial_ptr,
            None,
            dq,
            head,
            n,
            T,
            H,
            V,
            K,
            CHUNK,
            BLOCK_K,
            OPERAND,
            False,
        )
    elif n < 2 * key_blocks:
        _scan(
            (v, dout_ptr, q, log_gamma, scale),
            packing_ptr,
            tr_dfinal_ptr,
            None,
            dk,
            head,
            n - key_blocks,
            T,
            H,
            V,
            K,
            CHUNK,
            BLOCK_K,
            OPERAND,
            True,
        )
    else:
        _scan(
            (k, q, dout_ptr, log_gamma, scale),
            packing_ptr,
            dfinal_ptr,
            dinitial_ptr,
            dv,
            head,
            n - 2 * key_blocks,
            T,
            H,
            K,
            V,
            CHUNK,
            BLOCK_V,
            OPERAND,
            True,
        )


@triton.jit
def retention_head_gradients(
    input_ptrs: tl.tuple,  # q, k, v, and each head's log_gamma and scale
    packing_ptr: tl.tensor | None,
    dout_ptr: tl.tensor,
    initial_ptr: tl.tensor | None,
    dfinal_ptr: tl.tensor | None,
    gradient_ptrs: tl.tuple,  # each program's share of dlog_gamma and of dscale
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,  # at least K
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """The scan again, carrying the state's derivative in log_gamma, where each term is weighted by its distance.

    Summing q dq - k dk over time would give the same, but only after cancellations that grow with T.
    """
    q_ptr, k_ptr, v_ptr, log_gamma_ptr, scale_ptr = input_ptrs
    head, keys = tl.program_id(0) // tl.cdiv(V, BLOCK_V), block_columns(0, BLOCK_K, K)
    values = block_columns(tl.program_id(0) % tl.cdiv(V, BLOCK_V), BLOCK_V, V)
    log_gamma, S = floored(tl.load(log_gamma_ptr + head)), load_state(initial_ptr, head, keys, values)
    tangent, dlog_gamma, dscale = tl.zeros_like(S), 0.0, 0.0
    for chunk in range(tl.cdiv(T, CHUNK)):
        tokens, word = chunk_rows(packing_ptr, head, chunk, T, H, CHUNK)
        q, k = load(q_ptr, tokens, keys).to(OPERAND), load(k_ptr, tokens, keys).to(OPERAND)
        v, dO = load(v_ptr, tokens, values).to(OPERAND), load(dout_ptr, tokens, values).to(OPERAND)
        p, n = _counts(tokens, T - chunk * CHUNK, packing_ptr is not None)
        entering, leaving, D, decay = _powers(log_gamma, p, n, word, False)
        pairs, from_state = dot(q, k.T) * D * dot(dO, v.T), tl.sum(dot(q, S.to(OPERAND)) * entering * dO, 1)
        from_tangent = tl.sum(dot(q, tangent.to(OPERAND)) * entering * dO, 1)
        # Scalar sums: Triton 3.9 crashes on vectors that are reduced and accumulated in a loop like this.
        dscale += tl.sum(tl.sum(pairs, 1) + from_state)
        dlog_gamma += tl.sum(tl.sum(pairs * (p[:, None] - p[None, :]), 1) + p * from_state + from_tangent)
        tangent = dot(k.T, (v * leaving * (n - p)[:, None]).to(OPERAND), decay * (tangent + n * S))
        S = dot(k.T, (v * leaving).to(OPERAND), decay * S)
    through_state = tl.sum(tangent * load_state(dfinal_ptr, head, keys, values))
    tl.store(gradient_ptrs[0] + tl.program_id(0), tl.load(scale_ptr + head) * dlog_gamma + through_state)
    tl.store(gradient_ptrs[1] + tl.program_id(0), dscale)
