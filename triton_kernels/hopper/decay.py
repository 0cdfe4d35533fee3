"""Sums of log_w as matrix products. See ../decay.py for mild and harsh chunks.

`W` is a tuple of bf16 tiles that add up to log_w: one tile for bf16, a high and a low part for the other dtypes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..decay import LOG2E, MILD_LOG_W, floored
from . import ptx
from .fragments import ROWS, SIZE, TWO_ONES, band, filled, row_sums
from .parts import put_parts
from .products import wgmma
from .tiles import Tile, as_dtype, get, load, tr


@gluon.jit
def log_w_tiles(pair: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """In two tiles: the one that log_w arrives in, and the `W` that takes its place."""
    return as_dtype(pair[0], DTYPE), pair[:1] if DTYPE == gl.bfloat16 else pair


@gluon.jit
def split_log_w(raw: Tile, W: gl.tuple) -> None:
    """Turn log_w as it arrived into `W`. A bf16 one may still hold -inf."""
    if len(W) > 1:
        log_w = floored(get(raw))
        gl.barrier()
        put_parts(W, log_w)


@gluon.jit
def is_harsh(W: gl.tuple) -> gl.tensor:
    return gl.inline_asm(ptx.any_below, ("=r", "r", "f"), [load(W[0]), gl.to_tensor(MILD_LOG_W)], gl.int32) != 0


@gluon.jit
def start_span_sum(first: gl.tensor | None, last: gl.tensor, tiles: gl.tuple) -> gl.tensor:
    """For each token, the sum over the tokens from its `first` to its `last`."""
    selector = band(filled(TWO_ONES), first, last)
    total = wgmma(selector, tiles[0])
    return total if len(tiles) == 1 else wgmma(selector, tiles[1], total)


@gluon.jit
def start_running_sum(i: gl.tensor, tiles: gl.tuple) -> gl.tensor:
    return start_span_sum(None, i, tiles)


@gluon.jit
def chunk_decay(W: gl.tuple) -> gl.tensor:
    """The decay over the whole chunk, for each row of the state."""
    total = gl.zeros([SIZE], gl.float32, ROWS)
    for n in gl.static_range(len(W)):
        total += row_sums(load(tr(W[n])))
    return gl.exp2(total * LOG2E)
