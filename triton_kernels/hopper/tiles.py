"""64 x 64 tiles for one warpgroup: in shared memory, in registers, and through the tensor cores.

The tensor cores take bf16, but inputs and results may pass through a tile in another dtype. Registers hold float32, or
16-bit values *packed* in pairs into int32. A vector has one value a row.

The compiler does not see these accesses, so it adds no barriers. Two rules stand in for them: `publish` after
writing tiles, and `done` before overwriting one that a product reads. A warp reads and writes only its own 16 rows
of a tile that is not transposed, which needs neither.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from . import ptx

SIZE = gl.constexpr(64)
TWO_ONES = gl.constexpr(0x3F803F80)  # packed
TILES = gl.constexpr(14)  # with no more, two programs share a multiprocessor and hide each other's waits


@gluon.aggregate
class Tile:
    """One of a program's tiles. They share one allocation, so that their addresses differ by constants."""

    memory: gl.shared_memory_descriptor
    index: gl.tensor
    transposed: gl.constexpr
    dtype: gl.constexpr


Operand: TypeAlias = gl.base_value  # a Tile or a packed tensor


@gluon.constexpr_function
def registers(width: int, packed: bool) -> gl.distributed_type:
    """The type of 64 rows of this width, spread over the threads as the tensor cores want them."""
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


@gluon.constexpr_function
def shared_layout(bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=rank)


@gluon.jit
def allocate(COUNT: gl.constexpr = TILES) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.bfloat16, [COUNT, SIZE, SIZE], shared_layout(16, 2))
    gl.inline_asm(ptx.check_first_tile(), "r", [memory])
    return memory


@gluon.jit
def allocate_vector() -> gl.shared_memory_descriptor:
    """Room to turn a value for each row into one for each column. The compiler does see these accesses."""
    return gl.allocate_shared_memory(gl.float32, [SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def tile(memory: gl.shared_memory_descriptor, N: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> Tile:
    """Tile N. A float32 tile takes up tile N + 1 too, and N must be even."""
    if DTYPE == gl.float32:
        pairs = memory.reinterpret(DTYPE, [memory.shape[0] // 2, SIZE, SIZE], shared_layout(32, 2))
        return Tile(pairs, gl.to_tensor(N // 2), False, DTYPE)
    else:
        return Tile(memory, gl.to_tensor(N), False, DTYPE)


@gluon.jit
def tiles(
    memory: gl.shared_memory_descriptor, first: gl.tensor, COUNT: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16
) -> gl.tuple:
    result = ()
    for n in gl.static_range(COUNT):
        result += (tile(memory, first + n, DTYPE),)
    return result


@gluon.jit
def either(first: gl.tensor, x: Tile, y: Tile) -> Tile:
    return Tile(x.memory, gl.where(first, x.index, y.index), x.transposed, x.dtype)


@gluon.jit
def holding(x: Tile, DTYPE: gl.constexpr) -> Tile:
    """The same tile, for another 16-bit dtype."""
    return Tile(x.memory, x.index, x.transposed, DTYPE)


@gluon.jit
def view(x: Tile) -> gl.shared_memory_descriptor:
    return x.memory.index(x.index).permute((1, 0)) if x.transposed else x.memory.index(x.index)


@gluon.jit
def tr(x: Tile) -> Tile:
    return Tile(x.memory, x.index, not x.transposed, x.dtype)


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


# Between shared memory and registers.


@gluon.jit
def pack(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    if x.dtype == gl.int32:
        return x
    else:
        return gl.inline_asm(ptx.pack(x.shape[1], DTYPE), ("=&r", "f"), [x], registers(x.shape[1], True))


@gluon.jit
def unpack(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    return gl.inline_asm(ptx.unpack(2 * x.shape[1], DTYPE), ("=&f", "r"), [x], registers(2 * x.shape[1], False))


@gluon.jit
def swizzled_offset(TRANSPOSED: gl.constexpr, block: gl.tensor | None = None) -> gl.tensor:
    """Where the 16 bytes start that this thread names in its warp's first `ldmatrix` or `stmatrix`.

    A warp takes its own block of 16 rows, unless all are given one.
    """
    thread = gl.arange(0, 128, THREADS)
    warp, lower, right = thread >> 5 if block is None else block, thread >> 3 & 1, thread >> 4 & 1
    row = (thread & 7) + (8 * right if TRANSPOSED else 8 * lower + 16 * warp)
    return 128 * row + 16 * ((2 * warp + lower if TRANSPOSED else right) ^ (thread & 7))


@gluon.jit
def load(source: Tile) -> gl.tensor:
    """A tile, packed."""
    operands = source.memory, source.index, swizzled_offset(source.transposed)
    return gl.inline_asm(
        ptx.move_matrices(True, source.transposed), ("=&r", "r", "r", "r"), operands, registers(SIZE, True)
    )


@gluon.jit
def get(source: Tile) -> gl.tensor:
    """A tile, in float32."""
    return view(source).load(FLOATS) if source.dtype == gl.float32 else unpack(load(source), source.dtype)


@gluon.jit
def put(target: Tile, x: gl.tensor) -> None:
    if target.dtype == gl.float32:
        view(target).store(x)
    else:
        operands = pack(x, target.dtype), target.memory, target.index, swizzled_offset(target.transposed)
        gl.inline_asm(ptx.move_matrices(False, target.transposed), ("r", "r", "r", "r"), operands)


@gluon.jit
def publish() -> None:
    """Show what every thread has put to the others, the tensor cores and the copy engine."""
    fence_async_shared()
    gl.barrier()


# Matrix products. They run in the background, in order, from `start` or `more` until `done`.


@gluon.jit
def _multiply(x: Operand, y: Tile, totals: gl.tuple) -> gl.tensor:
    left = x.index if isinstance(x, Tile) else x
    transposed: gl.constexpr = x.transposed if isinstance(x, Tile) else None
    form: gl.constexpr = ptx.wgmma(len(totals), transposed, y.transposed)
    return gl.inline_asm(form[0], form[1], totals + (left, y.index), registers(SIZE, False))


@gluon.jit
def start(x: Operand, y: Tile) -> gl.tensor:
    """x y."""
    return _multiply(x, y, ())


@gluon.jit
def more(x: Operand, y: Tile, total: gl.tensor) -> gl.tensor:
    """total + x y."""
    return _multiply(x, y, (total,))


@gluon.jit
def start_sum(x: gl.tuple, y: gl.tuple, TRANSPOSED: gl.constexpr = False, total: gl.tensor | None = None) -> gl.tensor:
    """total, plus each x_n y_n, or x_n y_n': a product over several tiles' width. It counts as that many products."""
    for n in gl.static_range(len(x)):
        total = _multiply(x[n], tr(y[n]) if TRANSPOSED else y[n], () if total is None else (total,))
    return total


@gluon.jit
def done(totals: gl.tuple, PENDING: gl.constexpr = 0) -> gl.tuple:
    """Wait, in every warp, for all but the last PENDING products. `totals` may be read from here on."""
    types: gl.constexpr = repeated(registers(SIZE, False), len(totals))
    totals = gl.inline_asm(ptx.wait(PENDING), ptx.tied(32 * len(totals)), totals, types)
    gl.barrier()
    return totals


@gluon.constexpr_function
def repeated(x: gl.base_type, count: int) -> list[gl.base_type]:
    return [x] * count


@gluon.jit
def now(x: gl.tensor) -> gl.tensor:
    """x, computed here. The compiler would put it off until its first use, and keep its operands alive."""
    return gl.inline_asm("", ptx.tied(32), [x], x.type)


@gluon.jit
def product(x: Operand, y: Tile) -> gl.tensor:
    return done((start(x, y),))[0]


@gluon.jit
def row_sums(x: gl.tensor, DTYPE: gl.constexpr = gl.bfloat16) -> gl.tensor:
    """Of a packed tile."""
    return gl.inline_asm(ptx.row_sums(DTYPE), ("=f", "r"), [x], gl.zeros([SIZE], gl.float32, ROWS).type)


@gluon.jit
def any_row(chosen: gl.tensor) -> gl.tensor:
    """A barrier too."""
    return gl.inline_asm(ptx.any_row, ("=r", "r"), [chosen.to(gl.int32)], gl.int32) != 0


# Masks.


@gluon.jit
def _bound(column: gl.tensor) -> gl.tensor:
    """A column of each row as ptx.band compares it: twice, as a normal bf16 number, less the thread's first."""
    # The next thread holds the same bound. Taking its copy hides from the assembler that masks repeat, so it
    # recomputes each one rather than hold it in 16 registers.
    column = gl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [column], gl.int32, False, 1)
    return (column - first_column() + 0x4000) * 0x10001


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
