"""Keeping a NaN or an infinity from outliving its document, although the tensor cores multiply by the masks' zeros.

The state that leaves a chunk with a reset owes nothing to what came before that reset.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..packing import CHUNK_RESETS, DELETED, reads_state, writes_state
from .fragments import SIZE, any_row, as_column, row_sums, rows_where
from .packing import Words
from .tiles import Tile, load, publish, put, select

INFINITY = gl.constexpr(float("inf"))
TWO_NANS = gl.constexpr(0x7FFF7FFF)  # packed, in bf16 and in float16


@gluon.jit
def read_by_any(state: gl.tensor, words: Words | None) -> gl.tensor:
    """The incoming state, or zeros if the chunk starts with a reset."""
    return state if words is None else gl.where(reads_state(words.first), state, 0.0)


@gluon.jit
def keep_rows(MASK: gl.constexpr, x: Tile, target: Tile, words: Words | None) -> Tile:
    """A tile with the `readers` or `writers` of x: `target` if the chunk has a reset, or else x itself."""
    if words is None:
        return x
    else:
        resets = words.first & CHUNK_RESETS != 0
        if resets:
            put(target, MASK(x, words))
            publish()
        return select(resets, target, x)


@gluon.jit
def _finite_rows(x: Tile, LOG_W: gl.constexpr = False) -> gl.tensor:
    sums = row_sums(load(x), x.dtype)
    return (sums if LOG_W else gl.abs(sums)) < INFINITY  # a log_w may be -inf


@gluon.jit
def _in_all(x: gl.tuple) -> gl.tensor:
    result = x[0]
    for n in gl.static_range(1, len(x)):
        result &= x[n]
    return result


@gluon.jit
def seal(
    W: gl.tuple,
    inputs: gl.tuple,  # the tiles of k, a, b and v
    states: gl.tuple,
    receptance: gl.tuple,
    v_ready: gl.shared_memory_descriptor,
    phase: gl.tensor,
    words: Words | None,
) -> None:
    """For RWKV7, whose inverse mixes all of a chunk's documents.

    Zero whatever is not finite in the documents that end here. Their r becomes NaN, so that the output still shows it.
    """
    if words is not None:
        if words.first & CHUNK_RESETS != 0:
            mbarrier.wait(v_ready, phase)
            ended = ~writes_state(words.rows, SIZE) & (words.rows & DELETED == 0)
            finite = [_finite_rows(x, True) for x in W] + [_finite_rows(x) for x in inputs]
            in_inputs = any_row(ended & ~_in_all(finite))
            in_state = any_row(~_in_all([_finite_rows(x) for x in states]))
            if in_inputs | in_state:
                for n in gl.static_range(len(finite)):
                    put((W + inputs)[n], rows_where(finite[n] | ~ended, load((W + inputs)[n])))
                for n in gl.static_range(len(states)):
                    put(states[n], gl.where(in_state, 0, load(states[n])))
                for n in gl.static_range(len(receptance)):
                    r = load(receptance[n])
                    spoilt = as_column(ended & (in_inputs | reads_state(words.rows)), r)
                    put(receptance[n], gl.where(spoilt, TWO_NANS, r))
                publish()
