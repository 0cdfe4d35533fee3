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
from . import tma
from .careful import AB, AK, KEYS, RB, keep_low_keys, keep_low_parts, low, needs_care, put_low_key
from .columns import column_index
from .decay import chunk_decay, is_harsh, log_w_tiles, split_log_w, start_running_sum
from .descriptors import addresses
from .fragments import SIZE, pack, row_index, zeros
from .masks import carried, on_from, reader_columns, readers, up_to, writer_columns, writers
from .packing import Words, delete_masked, load_words, to_operands
from .parts import parts, put_all, start_parts
from .products import wait, wgmma, wgmma_sum
from .rwkv7_operands import fine_scores, harsh_operands, mild_operands
from .sealing import seal
from .stash import allocate_stash
from .states import load_state, store_state
from .tiles import Operand, Tile, all_as, allocate, as_dtype, layout, load, publish, put, tr
from .tma import chunk_at
from .triangular import invert, refined

TILES = layout(log_w=2, raw=3, V=1, Adds=1, Writes=1, L=1, Inv=1, SM=1, SN=1, UM=1, UN=1)  # SM and UM: S and U of M


@gluon.jit
def _masked(x: gl.tensor, reverse: gl.tensor, own: gl.tensor, i: gl.tensor, words: Words | None) -> gl.tensor:
    """Scores with the earlier tokens. In reverse, with the later ones and, if `own`, with the token itself."""
    if reverse:
        masked = on_from(x, i + 1 - own, words)
    else:
        masked = up_to(x, i - 1, words)
    return masked


@gluon.jit
def _put_coupling(L: Tile, coupling: gl.tensor, reverse: gl.tensor, i: gl.tensor, words: Words | None) -> None:
    """As a lower triangle."""
    if reverse:
        put(tr(L), on_from(coupling, i + 1, words))
    else:
        put(L, up_to(coupling, i - 1, words))
    publish()


@gluon.jit
def _solve_and_write(
    states: gl.tuple, x: gl.tuple, writes: Operand, L: gl.tuple, Inv: gl.tuple, U: gl.tuple, reverse: gl.tensor
) -> gl.tuple:
    """M and N, plus what is written back of Inv x. L, Inv and each one's U have a tile for each part."""
    (M, N), (UM, UN) = states, U
    put_all(UM + UN, parts(x[0], len(L)) + parts(x[1], len(L)))
    inverse = invert(L, Inv, row_index())
    if reverse:
        put_all(Inv, inverse)
        publish()
        inverse = [load(tr(part)) for part in Inv]
    um, un = wait((start_parts(inverse, UM), start_parts(inverse, UN)))
    put_all(UM, parts(um, len(L)))
    if len(L) > 1:  # the X of M does not grow along the chunk
        un = refined(un, [gl.where(reverse, load(tr(part)), load(part)) for part in L], inverse, UN)
    put_all(UN, parts(un, len(L)))
    publish()
    return wait((wgmma_sum((writes,) * len(L), UM, False, M), wgmma_sum((writes,) * len(L), UN, False, N)))


@gluon.jit
def rwkv7_summary(
    inputs: gl.tuple,  # descriptors of log_w, k, a, b and v; in reverse, of log_w, r, a, b and dout
    packing_ptrs: gl.tuple | None,
    maps_ptr: gl.tensor,
    added_ptr: gl.tensor,
    chunks: gl.tensor,
    advance: gl.tensor,  # 64 tokens, or -64 in reverse. As a constant, it would double the time to compile
    H: gl.constexpr,
) -> None:
    (log_w, adding, a_source, b_source, values), t = addresses(inputs, "rwkv7_summary"), allocate(TILES)
    allocate_stash()
    (Wraw, W), key_sources = log_w_tiles(t.log_w, inputs[0].dtype), (log_w, adding, a_source, b_source)
    x, a, b = all_as(t.raw, inputs[1].dtype)
    key_tiles, raw, keys_ready, v_ready = (Wraw, x, a, b), (x, x, a, b), tma.new_barrier(), tma.new_barrier()
    first, stop = stretch(chunks, SIZE)
    reverse, direction = advance < 0, advance // SIZE
    begin, slot = gl.where(reverse, stop - 1, first), gl.where(reverse, RB, AK)
    tma.load(key_sources, key_tiles, chunk_at(begin, H), keys_ready, True)
    if packing_ptrs is not None:
        next_words = load_words(packing_ptrs, begin, chunks, H)
    N = zeros()
    M = gl.where(row_index()[:, None] == column_index(N), 1.0, N)

    for step in tl.range(stop - first, disable_licm=True):
        chunk, i, words = begin + direction * step, row_index(), None
        tma.load((values,), (t.V,), chunk_at(chunk, H), v_ready, True)
        if packing_ptrs is not None:
            words, next_words = next_words, load_words(packing_ptrs, chunk + direction, chunks, H)
        mbarrier.wait(keys_ready, step & 1)
        delete_masked(key_tiles, words)
        split_log_w(Wraw, W)
        harsh = is_harsh(W)
        if reverse & ~harsh:
            M, N = M * chunk_decay(W)[:, None], N * chunk_decay(W)[:, None]
        put(t.SM, M)
        put(t.SN, N)
        if ~reverse:
            seal(W, (x, a, b, as_dtype(t.V, inputs[1].dtype)), (t.SM, t.SN), (), v_ready, step & 1, words)
        decay = chunk_decay(W)
        if harsh:
            store_state(maps_ptr, M)  # out of the way
            store_state(added_ptr, N)
            scores, (R, B, A, K) = harsh_operands(W, raw, (t.UM, t.UN), 0)
            careful = needs_care(up_to(scores[AB], i - 1, words))
            if careful:
                scores = fine_scores((W,), (raw,), (t.UM, t.UN))
            put(tr(t.UM), gl.where(reverse, B, A))
            put(tr(t.Writes), gl.where(reverse, A, B))
            put(tr(t.Adds), gl.where(reverse, R, K))
            publish()
            if careful & ~reverse:
                keep_low_keys(W, (x, b), (t.Adds, t.Writes), True)
            reads, coupling, score = load(t.UM), scores[AB], gl.where(reverse, scores[RB], scores[AK])
            tma.load(key_sources, key_tiles, chunk_at(chunk + direction, H), keys_ready, first + step + 1 < stop)
            M, N = load_state(maps_ptr) * decay[:, None], load_state(added_ptr) * decay[:, None]
        else:
            R, K, A, B = mild_operands(wait(start_running_sum(i, W)), W, raw)
            put(t.Writes, gl.where(reverse, A, B))
            put(t.Adds, gl.where(reverse, R, K))
            publish()
            reads = gl.where(reverse, B, A)
            found = wait((wgmma(reads, tr(t.Writes)), wgmma(reads, tr(t.Adds))))
            coupling, score = pack(found[0]), pack(found[1])
            careful = needs_care(_masked(coupling, reverse, 0, i, words))
            keep_low_parts(careful, (AB, slot), found)
            if careful & ~reverse:
                keep_low_keys(W, (x, b), (t.Adds, t.Writes), False)
            tma.load(key_sources, key_tiles, chunk_at(chunk + direction, H), keys_ready, first + step + 1 < stop)
        _put_coupling(t.L, coupling, reverse, i, words)
        score = _masked(score, reverse, 1, i, words)
        if reverse:
            reads = writers(reads, words)
            adds, writes = reader_columns(tr(t.Adds), words), reader_columns(tr(t.Writes), words)
        else:
            reads = readers(reads, words)
            adds, writes = writer_columns(tr(t.Adds), words), writer_columns(tr(t.Writes), words)

        mbarrier.wait(v_ready, step & 1)
        to_operands((t.V,), inputs[1].dtype, words)
        M, N = carried(M, words), carried(N, words)
        um, un, N = wait((wgmma(reads, t.SM), wgmma(score, t.V, wgmma(reads, t.SN)), wgmma(adds, t.V, N)))
        if careful:  # Adds, V, SM and SN are dead, and take low parts
            un = wait(wgmma(_masked(low(slot), reverse, 1, i, words), t.V, un))
            if ~reverse:
                N = wait(wgmma(put_low_key(t.Adds, KEYS, words), t.V, N))
            _put_coupling(t.Adds, low(AB), reverse, i, words)
            M, N = _solve_and_write(
                (M, N), (um, un), writes, (t.L, t.Adds), (t.Inv, t.V), ((t.UM, t.SM), (t.UN, t.SN)), reverse
            )
            if ~reverse:
                writing = put_low_key(t.Adds, KEYS + 1, words)
                M, N = wait((wgmma(writing, t.UM, M), wgmma(writing, t.UN, N)))
        else:
            M, N = _solve_and_write((M, N), (um, un), writes, (t.L,), (t.Inv,), ((t.UM,), (t.UN,)), reverse)
        if ~reverse & ~harsh:
            M, N = M * decay[:, None], N * decay[:, None]

    store_state(maps_ptr, M)
    store_state(added_ptr, N)
