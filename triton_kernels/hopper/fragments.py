"""Matrices of 64 rows in a warpgroup's registers, spread over its threads as the tensor cores want them.

They hold float32, or 16-bit values *packed* in pairs into int32. A vector has one value a row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx

SIZE = gl.constexpr(64)
TWO_ONES = gl.constexpr(0x3F803F80)  # packed
WARPGROUP = gl.constexpr(128)  # threads


@gluon.constexpr_function
def registers(width: int, packed: bool) -> gl.distributed_type:
    """The type of 64 rows of this width."""
    pair = 1 if packed else 2
    groups = [[0, 4 * pair << n] for n in range((width // 16).bit_length())]
    shape = [64, width // 2 * pair]
    layout = gl.DistributedLinearLayout(
        reg_bases=[[8, 0], *groups] if packed else [[0, 1], [8, 0], *groups],
        lane_bases=[[0, pair], [0, 2 * pair], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=shape,
    )
    return gl.distributed_type(gl.int32 if packed else gl.float32, shape, layout)


FLOATS, PACKED = gl.constexpr(registers(64, False).layout), gl.constexpr(registers(64, True).layout)
ROWS, COLUMNS = gl.constexpr(gl.SliceLayout(1, FLOATS.value)), gl.constexpr(gl.SliceLayout(0, FLOATS.value))
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def row_index() -> gl.tensor:
    return gl.arange(0, SIZE, ROWS)


@gluon.jit
def first_column() -> gl.tensor:
    """The first of the columns that this thread holds."""
    return gl.inline_asm("mov.u32 $0, %tid.x; mov.u32 $1, %tid.x;", ("=r",), [], row_index().type, is_pure=True) % 4 * 2


@gluon.jit
def zeros() -> gl.tensor:
    return gl.zeros([SIZE, SIZE], gl.float32, FLOATS)


@gluon.jit
def filled(PAIR: gl.constexpr) -> gl.tensor:
    return gl.full([SIZE, SIZE // 2], PAIR, gl.int32, PACKED)


@gluon.jit
def as_column(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A vector, ready to broadcast along the rows of `like`."""
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def pack(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    if x.dtype == gl.int32:
        return x
    else:
        return gl.inline_asm(ptx.pack(x.shape[1], DTYPE), ("=&r", "f"), [x], registers(x.shape[1], True))


@gluon.jit
def unpack(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    return gl.inline_asm(ptx.unpack(2 * x.shape[1], DTYPE), ("=&f", "r"), [x], registers(2 * x.shape[1], False))


@gluon.constexpr_function
def repeated(x: gl.base_type, count: int) -> list[gl.base_type]:
    return [x] * count


@gluon.jit
def materialize(x: gl.tensor) -> gl.tensor:
    """x, computed here. The compiler would put it off until its first use, and keep its operands alive."""
    return gl.inline_asm("", ptx.tied(ptx.FLOATS_A_THREAD), [x], x.type)


@gluon.jit
def row_sums(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    """Of a packed tile."""
    return gl.inline_asm(ptx.row_sums(DTYPE), ("=f", "r"), [x], gl.zeros([SIZE], gl.float32, ROWS).type)


@gluon.jit
def any_row(chosen: gl.tensor) -> gl.tensor:
    """A barrier too."""
    return gl.inline_asm(ptx.any_row, ("=r", "r"), [chosen.to(gl.int32)], gl.int32) != 0


@gluon.jit
def _bound(column: gl.tensor) -> gl.tensor:
    """A column of each row as ptx.band compares it: twice, as a normal bf16 number, less the thread's first."""
    # The next thread holds the same bound. Taking its copy hides from the assembler that masks repeat, so it
    # recomputes each one rather than hold it in 16 registers.
    column = gl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [column], gl.int32, False, 1)
    return (column - first_column() + ptx.NORMAL) * ptx.TWICE


@gluon.jit
def band(x: gl.tensor, low: gl.tensor | None, high: gl.tensor | None) -> gl.tensor:
    """x, packed, and zeroed outside the columns from `low` to `high` of each row. None is no bound."""
    x = pack(x)
    if low is None:
        return gl.inline_asm(ptx.band(x.shape[1] // 2, "le"), ("=&r", "r", "r"), [x, _bound(high)], x.type)
    elif high is None:
        return gl.inline_asm(ptx.band(x.shape[1] // 2, "ge"), ("=&r", "r", "r"), [x, _bound(low)], x.type)
    else:
        return gl.inline_asm(
            ptx.band(x.shape[1] // 2, "ge", "le"), ("=&r", "r", "r", "r"), [x, _bound(low), _bound(high)], x.type
        )


@gluon.jit
def rows_where(kept: gl.tensor, x: gl.tensor) -> gl.tensor:
    return gl.where(as_column(kept, x), x, 0)
