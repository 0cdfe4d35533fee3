"""The portable scan of RWKV7 and RWKV6.

    S_t = diag(exp(log_w_t)) S_{t-1} + b_t (a_t' S_{t-1}) + k_t v_t'        out_t = r_t' S_t

In a chunk with incoming state S and whole log decay g, let R and A be r and a decayed from its start, and K and B be k
and b decayed to its end. The scores rk, ak, rb and ab are the causal products of r or a with k or b, each decayed over
the tokens between them, and Inv = (I - ab)^-1.

    U  = Inv (A S + ak V)                   dX = Inv' (B dS+ + rb' dO)
    O  = R S + rk V + rb U                  dV = K dS+ + rk' dO + ak' dX
    S+ = exp(g) S + K' V + B' U             dS = exp(g) dS+ + R' dO + A' dX

So the gradient is the same scan in reverse, in which queries and keys change places: one pair *reads* the state, and
the other *writes* it. RWKV6 has no a, b or U. Its r reads before its own token's decay, and rk has r' diag(u) k on the
diagonal. rwkv_gradients.py takes the other gradients from what the two scans saved.
"""

import triton
import triton.language as tl

from . import tiles
from .careful import identity, key_scale, may_be_careful, unfolded, was_careful
from .decay import floored
from .levels import chunk_decay, factor, whole_spans
from .packing import CHUNK_RESETS, carried, meets_state, reads_state
from .products import dot, operand
from .rwkv_scores import chunk_scores, load_scores, store_scores
from .sealing import is_finite, last_document
from .stacks import chunk_stack, parts
from .stretches import own, stretch
from .tiles import block_columns, chunk_rows, load, load_matrix, load_vector, rows_where, store, store_matrix


@triton.jit
def _pushed(queue: tl.tuple, x: tl.tensor) -> tl.tuple:
    """Registers cannot be indexed, so a loop over blocks takes from the front of a queue and adds to its end."""
    moved = ()
    for n in tl.static_range(1, len(queue)):
        moved += (queue[n] + 0.0,)  # Triton would not load ahead in a loop that passes a value on as it is
    return moved + (x,)


@triton.jit
def _decayed(
    ptrs: tl.tuple,
    spans: tl.tuple,
    log_w: tl.tensor | None,
    tokens: tiles.Rows,
    keys: tiles.Columns,
    word: tl.tensor,
    scale: tl.tensor | None,
    QUERIES: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tuple:
    """R and A, or K and B, over `scale`, with zeros in the rows that a reset parts from their state."""
    decayed = ()
    for n in tl.static_range(len(ptrs)):
        x = load(ptrs[n], tokens, keys)
        if log_w is not None:
            decay = factor(spans[n], log_w, OPERAND)
            if scale is not None:
                decay *= 1 / scale[None, :]
            x = rows_where(meets_state(word, QUERIES, word.shape[0]), x * decay)
        decayed += (x.to(OPERAND),)
    return decayed


@triton.jit
def _decays(
    log_w_ptr: tl.tensor, decay_ptr: tl.tensor | None, place: tl.tensor, tokens: tiles.Rows, keys: tiles.Columns
) -> tl.tuple:
    """log_w, unless the operands are decayed already, and exp(g)."""
    if decay_ptr is None:
        log_w = floored(load(log_w_ptr, tokens, keys))
        return log_w, chunk_decay(log_w)
    else:
        return None, load_vector(decay_ptr, place, keys)


@triton.jit
def _updated(S: tl.tensor, values: tl.tuple, writers: tl.tuple, decay: tl.tensor, scale: tl.tensor | None) -> tl.tensor:
    """A block of S+. A third value is the low part of U."""
    added = None
    for n in tl.static_range(len(values)):
        added = dot(values[n], writers[min(n, 1)], added, parts(len(writers)))
    return S * decay[None, :] + (added if scale is None else added * scale[None, :])


@triton.jit
def _of_low_keys(
    key_ptrs: tl.tuple,
    spans: tl.tuple,
    log_w_ptr: tl.tensor,
    tokens: tiles.Rows,
    keys: tiles.Columns,
    word: tl.tensor,
    values: tl.tuple,
) -> tl.tensor:
    """What the low parts of K and B add to a block of S+."""
    log_w = floored(load(log_w_ptr, tokens, keys))
    scale, added = key_scale(chunk_decay(log_w))[None, :], None
    for n in tl.static_range(2):
        x = load(key_ptrs[n], tokens, keys) * (factor(spans[n], log_w, tl.bfloat16) * (1 / scale))
        x = rows_where(meets_state(word, False, word.shape[0]), x - x.to(tl.bfloat16))
        added = dot(values[n], x.to(tl.bfloat16), added)
    return added * scale


@triton.jit
def _solved(read: tl.tuple, v: tl.tensor, P: tl.tuple, REVERSE: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """O and U, from R S and A S, in the precision of the scores."""
    rk, ak, rb, Inv = _as_operands(P, REVERSE)
    out, X = dot(v, rk, read[0], PARTS), dot(v, ak, read[1], PARTS)
    U = dot(X, Inv, None, PARTS).to(Inv.dtype)
    return dot(U, rb, out, PARTS), U


@triton.jit
def _solved_carefully(read: tl.tuple, v: tl.tensor, P: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """The same from a careful chunk's scores, which have Inv ak in place of ak."""
    fine = unfolded(P[0]), unfolded(P[1]), unfolded(P[2]), unfolded(P[3]) + identity(P[3].shape[0])
    rk, ak, rb, Inv = _as_operands(fine, REVERSE)
    out = dot(v, rk, read[0], 2)
    if REVERSE:
        X = dot(v, ak, read[1], 2)
        return dot(X, rb, out, 2), dot(X, Inv, None, 2)
    else:
        U = dot(v, ak, dot(read[1], Inv, None, 2), 2)
        return dot(U, rb, out, 2), U


@triton.jit
def _as_operands(scores: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """Transposed, like all else. In reverse they are so already, and ak and rb change places."""
    oriented = ()
    for n in tl.static_range(len(scores)):
        oriented += (scores[(0, 2, 1, 3)[n]] if REVERSE else scores[n].T,)
    return oriented


@triton.jit
def rwkv_scan(
    query_ptrs: tl.tuple,  # r, and in RWKV7 a
    key_ptrs: tl.tuple,  # k, and in RWKV7 b
    log_w_ptr: tl.tensor,
    decayed_ptrs: tl.tuple | None,  # R and A, K and B, and each chunk's exp(g), if they were worked out ahead
    u_ptr: tl.tensor | None,
    masks_ptr: tl.tensor,
    v_ptr: tl.tensor,  # in reverse, dout
    packing_ptrs: tl.tuple | None,
    known_score_ptrs: tl.tuple | None,  # without them the scan forms its own, and may save those in `score_ptrs`
    first_ptr: tl.tensor | None,  # the initial state, or in reverse the gradient of the final one
    last_ptr: tl.tensor,
    maps_ptr: tl.tensor | None,  # each stretch's M, in RWKV6
    out_ptr: tl.tensor | None,  # in reverse, dv
    score_ptrs: tl.tuple | None,
    states_ptr: tl.tensor | None,  # the transposed state as each chunk is entered
    solved_ptr: tl.tensor | None,  # U, or in reverse dX
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Walk one block of V of one head's state through time.

    All is transposed, so that the state is on the left of its products, where the tensor cores read it from registers.
    """
    HEIGHT: tl.constexpr = len(key_ptrs)
    PARTS: tl.constexpr = parts(HEIGHT)
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    CARE: tl.constexpr = may_be_careful(HEIGHT, OPERAND)
    operand_ptrs = (query_ptrs, key_ptrs, None) if decayed_ptrs is None else decayed_ptrs
    reader_ptrs, writer_ptrs = operand_ptrs[1 if REVERSE else 0], operand_ptrs[0 if REVERSE else 1]
    head, values = tiles.split_block(tl.program_id(0), BLOCK_V, V)
    start, stop = stretch(tl.cdiv(T, CHUNK), CHUNK, packing_ptrs, head // H)
    S, M = (), (tl.full([BLOCK_K], 1.0, tl.float32),) * BLOCKS
    for n in tl.static_range(BLOCKS):
        S += (load_matrix(first_ptr, own(head), block_columns(n, BLOCK_K, K), values).T,)
    entering, leaving = (), (whole_spans(masks_ptr, tl.arange(0, CHUNK), False, CHUNK),) * HEIGHT
    for n in tl.static_range(HEIGHT):
        entering += (whole_spans(masks_ptr, tl.arange(n * CHUNK, n * CHUNK + CHUNK), True, CHUNK),)
    reading, writing = (leaving, entering) if REVERSE else (entering, leaving)

    tl.assume(start < stop)  # a way round the loop would make every product in it wait
    for step in tl.range(start, stop, disable_licm=True):
        chunk = start + stop - 1 - step if REVERSE else step
        (tokens, word), place = chunk_rows(packing_ptrs, head, chunk, T, H, CHUNK), head * tl.cdiv(T, CHUNK) + chunk
        if known_score_ptrs is None:
            stack = chunk_stack(packing_ptrs, head, chunk, T, H, CHUNK, HEIGHT)
            P, careful = chunk_scores(
                query_ptrs, key_ptrs, log_w_ptr, u_ptr, masks_ptr, head, tokens, stack, K, BLOCK_K, OPERAND
            )
            store_scores(score_ptrs, place, P)
        else:
            P = load_scores(known_score_ptrs, place, CHUNK)
            careful = was_careful(known_score_ptrs[3], place, CHUNK) if CARE else False
        if packing_ptrs is not None and not REVERSE:
            first_word = tiles.load_words(packing_ptrs, head, chunk, 0, T, H, CHUNK)
            S = [tl.where(reads_state(first_word), block, 0.0) for block in S]  # type: ignore[var-annotated]

        v = operand(load(v_ptr, tokens, values), OPERAND).T
        if HEIGHT == 1:
            read = (dot(v, _as_operands(P, REVERSE)[0], None, PARTS),)
        else:
            read = (tl.zeros([BLOCK_V, CHUNK], tl.float32),) * HEIGHT
        for j in tl.range(BLOCKS, disable_licm=True):
            keys, block = block_columns(j, BLOCK_K, K), S[0]  # type: ignore[misc]
            log_w, decay = _decays(log_w_ptr, operand_ptrs[2], place, tokens, keys)
            scale = key_scale(decay) if CARE and REVERSE and decayed_ptrs is not None else None
            readers = _decayed(reader_ptrs, reading, log_w, tokens, keys, word, None, not REVERSE, OPERAND)
            scaled = block if scale is None else block * scale[None, :]
            for n in tl.static_range(HEIGHT):
                read = read[1:] + (dot(scaled, readers[n].T, read[0], PARTS),)
            if HEIGHT == 1:  # with no U to wait for, one pass over the blocks will do
                writers = _decayed(writer_ptrs, writing, log_w, tokens, keys, word, None, REVERSE, OPERAND)
                store_matrix(states_ptr, place, values, keys, block.to(OPERAND))
                block = _updated(block, (v,), writers, carried(decay, word), None)
                M = _pushed(M, carried(M[0] * decay, word))
            S = _pushed(S, block)
        if HEIGHT == 1:
            (out,) = read
        else:
            if not CARE:
                out, U = _solved(read, v, P, REVERSE, PARTS)
            elif careful:
                out, exact = _solved_carefully(read, v, P, REVERSE)
                U = exact.to(OPERAND)
                low = (exact - U).to(OPERAND)
            else:
                out, U = _solved(read, v, P, REVERSE, PARTS)
                low = tl.zeros_like(U)
            written = (v, U, low) if CARE and not REVERSE else (v, U)
            for j in tl.range(BLOCKS, disable_licm=True):
                keys = block_columns(j, BLOCK_K, K)
                log_w, decay = _decays(log_w_ptr, operand_ptrs[2], place, tokens, keys)
                scale = key_scale(decay) if CARE and not REVERSE else None
                writers = _decayed(writer_ptrs, writing, log_w, tokens, keys, word, scale, REVERSE, OPERAND)
                store_matrix(states_ptr, place, values, keys, S[0].to(OPERAND))  # type: ignore[misc]
                S = _pushed(S, _updated(S[0], written, writers, carried(decay, word), scale))  # type: ignore[misc]
            if CARE and not REVERSE:
                if careful:
                    for j in tl.range(BLOCKS, disable_licm=True):
                        keys = block_columns(j, BLOCK_K, K)
                        S = _pushed(S, S[0] + _of_low_keys(key_ptrs, leaving, log_w_ptr, tokens, keys, word, (v, U)))  # type: ignore[misc]
            store(solved_ptr, tokens, values, U.T)
        store(out_ptr, tokens, values, out.T)
        if packing_ptrs is not None and not REVERSE:
            if first_word & CHUNK_RESETS != 0:
                if not is_finite(S):
                    pointers = query_ptrs, key_ptrs, log_w_ptr, v_ptr, packing_ptrs
                    S = last_document(*pointers, head, chunk, values, T, H, K, CHUNK, BLOCK_K)

    for n in tl.static_range(BLOCKS):
        store_matrix(last_ptr, own(head), block_columns(n, BLOCK_K, K), values, S[n].T)
        if maps_ptr is not None:
            tiles.store_vector(maps_ptr, own(head), block_columns(n, BLOCK_K, K), M[n])
