"""64 x 64 tiles for one warpgroup: in shared memory, in registers, and through the tensor cores.

Values in registers are float32 accumulators or bf16 left operands. Tiles in shared memory are bf16.
Tensors arrive as descriptors of [rows, tokens, heads * 64] arrays with [1, 64, 64] blocks; the copy engine
reads zeros past the last token and writes nothing there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

SIZE = gl.constexpr(64)
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(operand_index=0, parent=ACCUMULATOR.value, k_width=2))
ROWS = gl.constexpr(gl.SliceLayout(1, ACCUMULATOR.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, ACCUMULATOR.value))

Tile = gl.shared_memory_descriptor
Operand = gl.base_value  # a Tile, or a tensor from `left` or `band`


@gluon.constexpr_function
def shared_layout(bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=rank)


@gluon.jit
def tile(DTYPE: gl.constexpr = gl.bfloat16):
    return gl.allocate_shared_memory(DTYPE, [SIZE, SIZE], shared_layout(DTYPE.primitive_bitwidth, 2))


@gluon.jit
def row_index():
    return gl.arange(0, SIZE, ROWS)[:, None]


@gluon.jit
def column_index():
    return gl.arange(0, SIZE, COLUMNS)[None, :]


# Between global and shared memory.


@gluon.jit
def new_barrier(FETCHES: gl.constexpr = 1):
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=FETCHES)
    return barrier


@gluon.constexpr_function
def _bytes(descriptors: gl.tuple_type) -> int:
    return sum(descriptor.block_type.nbytes for descriptor in descriptors.types)


@gluon.jit
def fetch(descriptors: gl.tuple, tiles: gl.tuple, at: gl.tuple, barrier: Tile, wanted: gl.tensor):
    """Start to copy one block of each descriptor to its tile; `barrier` flips when all have come."""
    mbarrier.expect(barrier, _bytes(descriptors.type), pred=wanted)
    for n in gl.static_range(len(descriptors)):
        tma.async_load(descriptors[n], at, barrier, tiles[n], pred=wanted)


@gluon.jit
def send(descriptor: tma.tensor_descriptor, at: gl.tuple, staging: Tile, x: gl.tensor):
    """Start to store x through `staging`, which stays busy until `reclaim`."""
    put(staging, x)
    publish()
    tma.async_store(descriptor, at, staging)


@gluon.jit
def reclaim():
    """Wait until every staging tile may be written again."""
    tma.store_wait(0)
    gl.barrier()


@gluon.jit
def drain(tiles: gl.tuple):
    """Wait for the last stores. Until then the compiler may not overlay any two of these tiles."""
    tma.store_wait(0)
    for n in gl.static_range(len(tiles)):
        tiles[n]._keep_alive()


# Between shared memory and registers.


@gluon.jit
def get(source: Tile):
    return source.load(ACCUMULATOR).to(gl.float32)


@gluon.jit
def put(target: Tile, x: gl.tensor):
    target.store(x.to(target.dtype))


@gluon.jit
def publish():
    """Show what every thread has put to the tensor cores and the copy engine."""
    fence_async_shared()
    gl.barrier()


@gluon.jit
def keep_rows(tiles: gl.tuple, kept: gl.tensor):
    """Zero the other rows of each tile, whatever they hold."""
    for n in gl.static_range(len(tiles)):
        tiles[n].store(gl.where(kept, tiles[n].load(ACCUMULATOR), 0.0))
    publish()


# Matrix products. They run in the background from `start` to `done`.


@gluon.jit
def tr(x: Tile):
    return x.permute((1, 0))


@gluon.jit
def zeros():
    return gl.zeros([SIZE, SIZE], gl.float32, ACCUMULATOR)


@gluon.jit
def left(x: gl.tensor):
    return gl.convert_layout(x.to(gl.bfloat16), LEFT)


@gluon.jit
def start(x: Operand, y: Tile):
    return warpgroup_mma(x, y, zeros(), use_acc=False, is_async=True)


@gluon.jit
def more(x: Operand, y: Tile, total: gl.tensor):
    return warpgroup_mma(x, y, total, is_async=True)


@gluon.jit
def done(values: gl.tuple):
    """Wait for every product. Left operands in registers must be listed too, to keep them alive."""
    return warpgroup_mma_wait(0, deps=values)


@gluon.jit
def product(x: Operand, y: Tile):
    return warpgroup_mma(x, y, zeros(), use_acc=False)


# Masks.


@gluon.constexpr_function
def _band_asm(source_bits: int, has_low: bool, has_high: bool) -> tuple[str, str]:
    low, high, column, source = "$1", "$2", "$3", "$4"
    lines = [f"cvt.rn.bf16x2.f32 x, $5, {source};" if source_bits == 32 else f"mov.b32 x, {source};"]
    for wanted, test, bound in (has_low, "ge", low), (has_high, "le", high):
        if wanted:
            lines.append(f"set.{test}.u32.bf16x2 m, {column}, {bound}; and.b32 x, x, m;")
    return "{ .reg .b32 m, x; " + " ".join(lines) + " mov.b32 $0, x; }", "=r" + ",r" * (3 + source_bits // 16)


@gluon.jit
def band(x: gl.tensor, low: gl.tensor | None, high: gl.tensor | None):
    """x as a left operand, zeroed outside the columns from `low` to `high` of each row. None is no bound.

    Indices are compared two at a time, as bf16 patterns: adding 0x4000 makes them normal numbers. Taking out
    the bits of the column that depend on the thread leaves a constant, so columns occupy no registers.
    """
    j = column_index()
    offset = 0x4000 - (j & 6)
    column = (j + offset).to(gl.int16)
    lows = column if low is None else (low + offset).to(gl.int16)
    highs = column if high is None else (high + offset).to(gl.int16)
    asm: gl.constexpr = _band_asm(x.dtype.primitive_bitwidth, low is not None, high is not None)
    x = gl.convert_layout(x, ACCUMULATOR, assert_trivial=True)
    return left(gl.inline_asm_elementwise(asm[0], asm[1], [lows, highs, column, x], gl.bfloat16, True, 2))


@gluon.jit
def ones(low: gl.tensor | None, high: gl.tensor | None):
    """The 0/1 matrix of a band: a product with it sums those rows."""
    return band(gl.full([SIZE, SIZE], 1.0, gl.bfloat16, ACCUMULATOR), low, high)
