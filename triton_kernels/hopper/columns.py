"""Moving values between the columns of a tile in registers.

Columns 2 or 4 apart lie in neighbouring threads. All others lie in one thread, so moving between them only renames
registers, and the compiler computes a value that fills a block of them once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .tiles import SIZE, pack, registers, shuffled


@gluon.jit
def _split(x: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """The even and the odd blocks of HALF columns."""
    return gl.split(x.reshape(SIZE, x.shape[1] // HALF // 2, 2, HALF).permute(0, 1, 3, 2))


@gluon.jit
def _merge(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return _laid_out(gl.join(even, odd).permute(0, 1, 3, 2))


@gluon.jit
def _laid_out(x: gl.tensor) -> gl.tensor:
    width: gl.constexpr = x.numel // SIZE
    packed: gl.constexpr = x.dtype == gl.int32
    layout: gl.constexpr = registers(width * (1 + packed), packed).layout
    return gl.convert_layout(x.reshape(SIZE, width), layout, assert_trivial=True)


@gluon.jit
def across(x: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """x with each block of HALF columns in its sibling's place."""
    if HALF == 2 or HALF == 4:
        return shuffled(x, HALF // 2, True)
    else:
        even, odd = _split(x, HALF)
        return _merge(odd, even)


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
    result = ()
    for n in gl.static_range(2):
        first, second = _split(_laid_out(_split(x, x.shape[1] // 2)[n]), x.shape[1] // 4)
        result += (_laid_out(first), _laid_out(second))
    return result


@gluon.jit
def _beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return _merge(left.reshape(SIZE, 1, left.shape[1]), right.reshape(SIZE, 1, left.shape[1]))


@gluon.jit
def side_by_side(x: gl.tuple) -> gl.tensor:
    """Four groups as a tile."""
    return _beside(_beside(x[0], x[1]), _beside(x[2], x[3]))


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
