"""Moving values between the columns of a tile in registers.

Columns 2 or 4 apart lie in neighbouring threads. All others lie in one thread, so moving between them only renames
registers, and the assembler computes a value that fills a block of them once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx
from .blocks import GROUP
from .fragments import SIZE, pack, registers, repeated


@gluon.jit
def across(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """x with each block of HALF columns in its sibling's place. For 2 and 4, a block must hold one value."""
    return gl.inline_asm(ptx.swap_blocks(x.shape[1] // 2, HALF), ("=&f", "f"), [x], x.type, is_pure=True)


@gluon.jit
def block_sums(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """In each column, the sum over its block of HALF columns."""
    for n in gl.static_range(5):
        if (1, 8, 16, 2, 4)[n] < HALF:  # within a thread first, which leaves fewer values to exchange
            x += across(x, (1, 8, 16, 2, 4)[n])
    return x


@gluon.jit
def groups(x: gl.tensor) -> gl.tuple:
    """A tile as four groups of columns."""
    packed: gl.constexpr = x.dtype == gl.int32
    types: gl.constexpr = repeated(registers(GROUP, packed), 4)
    return gl.inline_asm(ptx.rename, ("=&r", "=&r", "=&r", "=&r", "r"), [x], types, is_pure=True)


@gluon.jit
def side_by_side(x: gl.tuple) -> gl.tensor:
    """Four groups as a tile."""
    packed: gl.constexpr = x[0].dtype == gl.int32
    return gl.inline_asm(ptx.rename, ("=&r", "r", "r", "r", "r"), x, registers(SIZE, packed), is_pure=True)


@gluon.jit
def column_index(x: gl.tensor) -> gl.tensor:
    return gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def is_later(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """Whether each column is in the later of two sibling blocks."""
    return column_index(x) & HALF != 0


@gluon.jit
def distance(x: gl.tensor) -> gl.tensor:
    """Row xor column, for the first of each pair in a packed tile or block. Its highest bit is their level."""
    return gl.arange(0, SIZE, gl.SliceLayout(1, x.type.layout))[:, None] % (2 * x.shape[1]) ^ 2 * column_index(x)


@gluon.jit
def paired(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """A block, packed, and zeroed but where the row and the column are paired at this level."""
    x, bits = pack(x), 0
    for n in gl.static_range(2):
        bits |= gl.where((distance(x) ^ n) & -max(HALF, 1) == HALF, (0xFFFF, -0x10000)[n], 0)
    return x & bits
