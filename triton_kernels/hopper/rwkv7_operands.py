"""A chunk's decayed operands and scores, for all of RWKV7's kernels. ../rwkv_scan.py gives the letters."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import LOG2E
from .careful import AK, RB, RK, add_fine_scores
from .fragments import ROWS, SIZE, filled, pack, zeros
from .levels import Pair, join_chunk, scores
from .parts import get_parts, low_part
from .stash import stash, stashed
from .tiles import get, select


@gluon.jit
def mild_operands(G: gl.tensor, W: gl.tuple, raw: gl.tuple) -> gl.tuple:
    """R, K, A and B, packed, from the running sum of log_w."""
    r, k, a, b = raw
    G *= LOG2E
    growth = gl.exp2(-G)
    B, K = pack(get(b) * growth), pack(get(k) * growth)
    return pack(get(r) * gl.exp2(G)), K, pack(get(a) * gl.exp2(G - get_parts(W) * LOG2E)), B


@gluon.jit
def harsh_pair(W: gl.tuple, raw: gl.tuple, is_r: gl.tensor, is_k: gl.tensor) -> Pair:
    """r or a, with k or b."""
    r, k, a, b = raw
    return Pair(select(is_r, r, a), select(is_k, k, b), W, gl.full([SIZE], 1.0, gl.float32, ROWS), is_r)


@gluon.jit
def _pair_of(score: gl.tensor, W: gl.tuple, raw: gl.tuple) -> Pair:
    return harsh_pair(W, raw, (score == RK) | (score == RB), (score == RK) | (score == AK))


@gluon.jit
def harsh_operands(W: gl.tuple, raw: gl.tuple, scratch: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """The mirrored scores A B', R K', R B' and A K' from the FIRST on, and the transposes of R, B, A and K."""
    found, operands = (filled(0), filled(0), filled(0), filled(0)), (filled(0), filled(0), filled(0), filled(0))
    for n in tl.range(FIRST, 4, disable_licm=True):
        pair = _pair_of(n, W, raw)
        queries, keys, levels, partials = join_chunk(pair)
        P = scores(levels, partials, gl.sum(get(pair.R) * get(pair.K), 1), *scratch)
        found, operands = found[1:] + (P,), operands[2:] + (queries, keys)
    return found[FIRST:], operands


@gluon.jit
def fine_scores(W: gl.tuple, raw: gl.tuple, scratch: gl.tuple, kept: gl.tuple = ()) -> gl.tuple:
    """The four scores of `harsh_operands` again, for a careful chunk. `W` and `raw` have each block of K.

    Packed tiles that are `kept` come back after them. Left in registers, they would be spilled in every harsh chunk.
    """
    for m in gl.static_range(len(kept)):
        stash(4 + m, kept[m])
    for n in tl.range(4, disable_licm=True):
        P = zeros()
        for j in gl.static_range(len(W)):
            P = add_fine_scores(P, _pair_of(n, W[j], raw[j]), scratch)
        stash(n, P)
    found = ()
    for slot in gl.static_range(4):
        score = stashed(slot, False)
        stash(slot, low_part(score))
        found += (pack(score),)
    for m in gl.static_range(len(kept)):
        found += (stashed(4 + m, True),)
    return found
