"""Masks for packed documents. `words` is None without packing, and the masks then cost nothing."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..packing import CHUNK_DELETES, DELETED, document, reads_state, writes_state
from .columns import column_index
from .copies import load_vector
from .tiles import SIZE, Operand, Tile, band, get, holding, load, pack, publish, put, row_index, rows_where


class Words(NamedTuple):
    """A chunk's words of ../packing.py."""

    rows: gl.tensor
    first: gl.tensor
    last: gl.tensor


@gluon.jit
def load_words(packing_ptr: gl.tensor, chunk: gl.tensor, chunks: gl.tensor, H: gl.constexpr) -> Words:
    """Load these a chunk ahead, but not just before a `fetch`, which would wait. Past either end they repeat."""
    chunk = (gl.program_id(0) // H).to(gl.int64) * chunks + gl.minimum(gl.maximum(chunk, 0), chunks - 1)
    first_ptr = packing_ptr + chunk * SIZE
    return Words(load_vector(packing_ptr, chunk), gl.load(first_ptr), gl.load(first_ptr + SIZE - 1))


@gluon.jit
def delete_masked(tiles: gl.tuple, words: Words | None) -> None:
    """Zero the masked tokens' rows, which makes them inert."""
    if words is not None:
        if words.first & CHUNK_DELETES != 0:
            for n in gl.static_range(len(tiles)):
                put(tiles[n], present(get(tiles[n]) if tiles[n].dtype == gl.float32 else load(tiles[n]), words))
            publish()


@gluon.jit
def admit(tiles: gl.tuple, DTYPE: gl.constexpr, words: Words | None) -> None:
    """Make values that have arrived in DTYPE ready for the tensor cores."""
    if DTYPE == gl.bfloat16:
        delete_masked(tiles, words)
    else:
        for n in gl.static_range(len(tiles)):
            put(tiles[n], present(pack(get(holding(tiles[n], DTYPE))), words))
        publish()


@gluon.jit
def present(x: gl.tensor, words: Words | None) -> gl.tensor:
    return x if words is None else rows_where(words.rows & DELETED == 0, x)


@gluon.jit
def carried(x: gl.tensor, words: Words | None) -> gl.tensor:
    """The incoming state, or a factor on it. 0 if the chunk resets it."""
    return x if words is None else gl.where(reads_state(words.last), x, 0.0)


@gluon.jit
def _in_registers(x: Operand) -> gl.tensor:
    return load(x) if isinstance(x, Tile) else x


@gluon.jit
def readers(x: Operand, words: Words | None) -> Operand:
    """The rows of x that see the incoming state."""
    return x if words is None else rows_where(reads_state(words.rows), _in_registers(x))


@gluon.jit
def writers(x: Operand, words: Words | None) -> Operand:
    """The rows of x that reach the outgoing state."""
    return x if words is None else rows_where(writes_state(words.rows, SIZE), _in_registers(x))


@gluon.jit
def each(MASK: gl.constexpr, blocks: gl.tuple, words: Words | None) -> gl.tuple:
    """`readers`, `writers` or `carried` of each block."""
    return [MASK(block, words) for block in blocks]


@gluon.jit
def reader_columns(x: Operand, words: Words | None) -> Operand:
    """`readers`, for x with a column for each token."""
    if words is None:
        return x
    else:
        x, last = _in_registers(x), gl.where(reads_state(words.first), document(words.first)[1], -1)
        return (
            gl.where(column_index(x) <= last, x, 0.0)
            if x.dtype == gl.float32
            else band(x, None, row_index() * 0 + last)
        )


@gluon.jit
def writer_columns(x: Operand, words: Words | None) -> Operand:
    """`writers`, for x with a column for each token."""
    if words is None:
        return x
    else:
        x, first = _in_registers(x), document(words.last)[0]
        return (
            gl.where(column_index(x) >= first, x, 0.0)
            if x.dtype == gl.float32
            else band(x, row_index() * 0 + first, None)
        )


@gluon.jit
def up_to(x: gl.tensor, high: gl.tensor, words: Words | None) -> gl.tensor:
    """In each row, the columns from the start of its document to `high`."""
    return band(x, None if words is None else document(words.rows)[0], high)


@gluon.jit
def on_from(x: gl.tensor, low: gl.tensor, words: Words | None) -> gl.tensor:
    """In each row, the columns from `low` to the end of its document."""
    return band(x, low, None if words is None else document(words.rows)[1])
