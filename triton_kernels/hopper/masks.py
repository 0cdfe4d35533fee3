"""Masks for packed documents. `words` is None without packing, and the masks then cost nothing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..packing import document, reads_state, writes_state
from .columns import column_index
from .fragments import SIZE, band, row_index, rows_where
from .packing import Words
from .tiles import Operand, Tile, load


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
def _columns(x: gl.tensor, first: gl.tensor | None, last: gl.tensor | None) -> gl.tensor:
    """x from a first column on, or else up to a last one."""
    if x.dtype == gl.float32:
        return gl.where(column_index(x) <= last if first is None else column_index(x) >= first, x, 0.0)
    else:
        return band(x, None, row_index() * 0 + last) if first is None else band(x, row_index() * 0 + first, None)


@gluon.jit
def reader_columns(x: Operand, words: Words | None) -> Operand:
    """`readers`, for x with a column for each token."""
    if words is None:
        return x
    else:
        return _columns(_in_registers(x), None, gl.where(reads_state(words.first), document(words.first)[1], -1))


@gluon.jit
def writer_columns(x: Operand, words: Words | None) -> Operand:
    """`writers`, for x with a column for each token."""
    return x if words is None else _columns(_in_registers(x), document(words.last)[0], None)


@gluon.jit
def up_to(x: gl.tensor, high: gl.tensor, words: Words | None) -> gl.tensor:
    """In each row, the columns from the start of its document to `high`."""
    return band(x, None if words is None else document(words.rows)[0], high)


@gluon.jit
def on_from(x: gl.tensor, low: gl.tensor, words: Words | None) -> gl.tensor:
    """In each row, the columns from `low` to the end of its document."""
    return band(x, low, None if words is None else document(words.rows)[1])
