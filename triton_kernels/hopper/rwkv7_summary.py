"""The map of a stretch of RWKV7 on Hopper: see ../stretches.py, and rwkv7_forward.py for the letters.

N is the walk from zeros, and M the walk from the identity with no values. The two directions mirror each other:

    forward:    U  = Inv  (A S + stril(A K') V)         S+ = exp(g) (S + K' V + B' U)
    reverse:    dX = Inv' (B D + triu(B R') dO)         dS = D + R' dO + A' dX,    D = exp(g) dS+

So A and B are the one that *reads* the state and the one that *writes* it back, and K or R *adds* the values.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..stretches import stretch
from .columns import column_index
from .copies import addresses, chunk_at, fetch, load_state, new_barrier, store_state
from .decay import chunk_decay, is_harsh, log_w_tiles, split, start_running_sum
from .packing import (
    admit,
    carried,
    delete_masked,
    load_words,
    on_from,
    reader_columns,
    readers,
    up_to,
    writer_columns,
    writers,
)
from .rwkv7_forward import harsh_operands, mild_operands
from .tiles import SIZE, allocate, done, load, more, pack, publish, put, row_index, start, tiles, tr, zeros
from .triangular import invert


@gluon.jit
def rwkv7_summary(
    inputs: gl.tuple,  # descriptors of log_w, k, a, b and v; in reverse, of log_w, r, a, b and dout
    packing_ptr: gl.tensor | None,
    maps_ptr: gl.tensor,
    added_ptr: gl.tensor,
    chunks: gl.tensor,
    advance: gl.tensor,  # 64 tokens, or -64 in reverse. As a constant, it would double the time to compile
    H: gl.constexpr,
) -> None:
    arrays, memory = addresses(inputs, "rwkv7_summary"), allocate()
    Wraw, W = log_w_tiles(memory, inputs[0].dtype, 0)
    (x, a, b), (V, Adds, Writes, L, Inv, SM, SN, UM, UN) = tiles(memory, 2, 3, inputs[1].dtype), tiles(memory, 5, 9)
    key_tiles, raw, keys_ready, v_ready = (Wraw, x, a, b), (x, x, a, b), new_barrier(), new_barrier()
    first, stop = stretch(chunks, SIZE)
    reverse, direction = advance < 0, advance // SIZE
    begin = gl.where(reverse, stop - 1, first)
    fetch(arrays[:4], key_tiles, chunk_at(begin, H), keys_ready, True)
    if packing_ptr is not None:
        coming = load_words(packing_ptr, begin, chunks, H)
    N = zeros()
    M = gl.where(row_index()[:, None] == column_index(N), 1.0, N)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, i, words = begin + direction * step, row_index(), None
        fetch(arrays[4:], (V,), chunk_at(chunk, H), v_ready, True)
        if packing_ptr is not None:
            words, coming = coming, load_words(packing_ptr, chunk + direction, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)
        split(Wraw, W)
        harsh, decay = is_harsh(W), chunk_decay(W)
        if reverse & ~harsh:
            M, N = M * decay[:, None], N * decay[:, None]
        put(SM, M)
        put(SN, N)
        if harsh:
            store_state(maps_ptr, M)  # out of the way
            store_state(added_ptr, N)
            (coupling, _, rb, ak), (R, B, A, K) = harsh_operands(W, raw, (UM, UN), 0)
            put(tr(UM), gl.where(reverse, B, A))
            put(tr(Writes), gl.where(reverse, A, B))
            put(tr(Adds), gl.where(reverse, R, K))
            publish()
            reads, score = load(UM), gl.where(reverse, rb, ak)
            fetch(arrays[:4], key_tiles, chunk_at(chunk + direction, H), keys_ready, first + step + 1 < stop)
            M, N = load_state(maps_ptr) * decay[:, None], load_state(added_ptr) * decay[:, None]
        else:
            R, K, A, B = mild_operands(done((start_running_sum(i, W),))[0], W, raw)
            put(Writes, gl.where(reverse, A, B))
            put(Adds, gl.where(reverse, R, K))
            publish()
            fetch(arrays[:4], key_tiles, chunk_at(chunk + direction, H), keys_ready, first + step + 1 < stop)
            reads = gl.where(reverse, B, A)
            found = done((start(reads, tr(Writes)), start(reads, tr(Adds))))
            coupling, score = pack(found[0]), pack(found[1])
        if reverse:
            put(tr(L), on_from(coupling, i + 1, words))
            reads, score = writers(reads, words), on_from(score, i, words)
            adds, writes = reader_columns(tr(Adds), words), reader_columns(tr(Writes), words)
        else:
            put(L, up_to(coupling, i - 1, words))
            reads, score = readers(reads, words), up_to(score, i - 1, words)
            adds, writes = writer_columns(tr(Adds), words), writer_columns(tr(Writes), words)
        publish()

        mbarrier.wait(v_ready, step & 1)
        admit((V,), inputs[1].dtype, words)
        M, N = carried(M, words), carried(N, words)
        um, un, N = done((start(reads, SM), more(score, V, start(reads, SN)), more(adds, V, N)))
        put(UM, um)
        put(UN, un)
        inverse = invert(L, Inv, i)
        if reverse:
            publish()
            inverse = load(tr(Inv))
        um, un = done((start(inverse, UM), start(inverse, UN)))
        put(UM, um)
        put(UN, un)
        publish()
        M, N = done((more(writes, UM, M), more(writes, UN, N)))
        if ~reverse & ~harsh:
            M, N = M * decay[:, None], N * decay[:, None]

    store_state(maps_ptr, M)
    store_state(added_ptr, N)
