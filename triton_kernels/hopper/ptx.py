"""The PTX behind the tile operations. Each function returns the text for a `gl.inline_asm`.

Gluon's own `warpgroup_mma` would do, but the compiler then holds every matrix descriptor in registers for the
whole kernel and spills; bf16 tensors also take a register an element across branches. Spills decide the speed
of these kernels, and whole-tile instructions compile sooner as well.

A float32 tile has, for each 8 columns, two registers in one row and two in the row 8 below. A packed tile has
one register for each such pair.
"""

from collections.abc import Iterable

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

type Operands = tuple[tuple[str, ...], ...]

# Where the tiles start in shared memory: after the kilobyte that the system reserves. As a constant, it makes
# every matrix descriptor an immediate.
FIRST_TILE = 1024
ROW_BYTES = 128  # 64 channels of 16 bits: the width of the swizzle too
GROUP_BYTES, TILE_BYTES = 16 * ROW_BYTES, 64 * ROW_BYTES
FLOATS_A_THREAD = 32  # of a float32 tile
SLOT_BYTES = 4 * FLOATS_A_THREAD  # of the stash
# A matrix descriptor counts in units of 16 bytes. Its high word: the 128-byte swizzle, and 8 rows in 64 units.
UNIT_BYTES, DESCRIPTOR_HIGH = 16, 1 << 30 | 64
# Columns are compared as bf16 numbers, two to a register. Adding NORMAL keeps them from being denormal.
NORMAL, TWICE = 0x4000, 0x10001


@gluon.constexpr_function
def _operands(*counts: int) -> Operands:
    return tuple(tuple(f"${sum(counts[:group]) + n}" for n in range(count)) for group, count in enumerate(counts))


@gluon.constexpr_function
def _scope(declarations: str, lines: Iterable[str]) -> str:
    return "{\n" + declarations + "\n" + "\n".join(lines) + "\n}"


@gluon.constexpr_function
def _vector(registers: Iterable[str]) -> str:
    return "{" + ", ".join(registers) + "}"


@gluon.constexpr_function
def tied(outputs: int) -> str:
    """Constraints for float32 outputs that start as the first inputs."""
    return ",".join(["=f"] * outputs + [str(n) for n in range(outputs)])


@gluon.constexpr_function
def pack(width: int, dtype: gl.dtype) -> str:
    packed, x = _operands(width // 4, width // 2)
    form = "f16x2" if dtype.is_fp16() else "bf16x2"
    return "\n".join(f"cvt.rn.{form}.f32 {p}, {x[2 * n + 1]}, {x[2 * n]};" for n, p in enumerate(packed))


@gluon.constexpr_function
def unpack(width: int, dtype: gl.dtype) -> str:
    x, packed = _operands(width // 2, width // 4)
    form = "shl.b32 {0}, {2}, 16; and.b32 {1}, {2}, 0xffff0000;"
    if dtype.is_fp16():
        form = "mov.b32 {{low, high}}, {2}; cvt.f32.f16 {0}, low; cvt.f32.f16 {1}, high;"
    return _scope(".reg .b16 low, high;", (form.format(*x[2 * n : 2 * n + 2], p) for n, p in enumerate(packed)))


@gluon.constexpr_function
def band(width: int, *tests: str) -> str:
    """Keep the columns that pass each test against its bound, two columns an instruction."""
    kept, x, *bounds = _operands(width, width, *[2] * len(tests))
    lines = []
    for n, register in enumerate(kept):
        pair = (NORMAL + 8 * (n // 2)) * TWICE + (1 << 16)  # this register's two columns, less the thread's first
        lines.append(f"mov.b32 {register}, {x[n]}; mov.b32 columns, {pair};")
        for test, bound in zip(tests, bounds, strict=True):
            lines.append(f"set.{test}.u32.bf16x2 mask, columns, {bound[n % 2]}; and.b32 {register}, {register}, mask;")
    return _scope(".reg .b32 columns, mask;", lines)


@gluon.constexpr_function
def move_matrices(loads: bool, transposed: bool, blocks: int = 4) -> str:
    """Load or store 16 rows in each warp, 16 columns at a time."""
    packed, (_, index, offset) = _operands(4 * blocks, 3)
    form, lines = f"sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", []
    for n in range(blocks):
        four = _vector(packed[4 * n : 4 * n + 4])
        lines.append(f"add.u32 at, {offset}, {GROUP_BYTES * n};" if transposed else f"xor.b32 at, {offset}, {32 * n};")
        lines.append(f"add.u32 at, at, {FIRST_TILE}; mad.lo.u32 at, {index}, {TILE_BYTES}, at;")
        lines.append(f"ldmatrix.{form} {four}, [at];" if loads else f"stmatrix.{form} [at], {four};")
    return _scope(".reg .b32 at;", lines)


@gluon.constexpr_function
def move_floats(loads: bool) -> str:
    """Load or store a float32 tile in global memory, given this thread's first address in each of its rows."""
    x, rows = _operands(32, 2)
    pairs = [(_vector(x[2 * n : 2 * n + 2]), f"[{rows[n % 2]} + {32 * (n // 2)}]") for n in range(16)]
    return "\n".join(f"ld.global.v2.f32 {p}, {at};" if loads else f"st.global.v2.f32 {at}, {p};" for p, at in pairs)


@gluon.constexpr_function
def move_registers(loads: bool) -> str:
    """The same for a tile that lies in memory as in the registers: a warp's 512 bytes for each 8 columns in turn."""
    x, (first,) = _operands(32, 1)
    fours = [(_vector(x[4 * n : 4 * n + 4]), f"[{first} + {512 * n}]") for n in range(8)]
    return "\n".join(f"ld.global.v4.f32 {p}, {at};" if loads else f"st.global.v4.f32 {at}, {p};" for p, at in fours)


@gluon.constexpr_function
def declare_stash(slots: int) -> str:
    """Outside any scope, so that the rest of the kernel can name it."""
    return f".local .align 16 .b8 stash[{SLOT_BYTES * slots}];"


@gluon.constexpr_function
def move_stash(loads: bool, count: int) -> str:
    """Load or store so many registers in a slot."""
    x, (slot,) = _operands(count, 1)
    fours = [(_vector(x[n : n + 4]), f"[at + {4 * n}]") for n in range(0, count, 4)]
    lines = (f"ld.local.v4.b32 {four}, {at};" if loads else f"st.local.v4.b32 {at}, {four};" for four, at in fours)
    return _scope(".reg .b64 at;", [f"mov.u64 at, stash; mad.wide.u32 at, {slot}, {SLOT_BYTES}, at;", *lines])


@gluon.constexpr_function
def check_first_tile() -> str:
    return _scope(".reg .pred p;", [f"setp.ne.u32 p, $0, {FIRST_TILE}; @p trap;"])


@gluon.constexpr_function
def _descriptor(name: str, index: str, by_rows: bool, step: int) -> str:
    """Describe 16 rows or columns of a tile."""
    start, size = (FIRST_TILE + (GROUP_BYTES if by_rows else 16 * 2) * step) // UNIT_BYTES, TILE_BYTES // UNIT_BYTES
    return f"mad.lo.u32 low, {index}, {size}, {start}; mov.b64 {name}, {{low, {DESCRIPTOR_HIGH:#x}}};"


@gluon.constexpr_function
def wgmma(accumulates: bool, x_transposed: bool | None, y_transposed: bool) -> tuple[str, str]:
    """Start a 64 x 64 x 64 product, with its constraints. `x_transposed` is None for an x in registers."""
    x_operands = 16 if x_transposed is None else 1
    total, _, x, (y,) = _operands(32, 32 * accumulates, x_operands, 1)
    lines = ["wgmma.fence.sync.aligned;"]
    for n in range(4):
        left, major = _vector(x[4 * n : 4 * n + 4]), ""
        if x_transposed is not None:
            left, major = "x", f"{x_transposed:d}, "
            lines.append(_descriptor("x", x[0], x_transposed, n))
        lines.append(_descriptor("y", y, not y_transposed, n))
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {_vector(total)}, {left}, y, "
            f"{accumulates or n > 0:d}, 1, 1, {major}{not y_transposed:d};"
        )
    text = _scope(".reg .b32 low; .reg .b64 x, y;", [*lines, "wgmma.commit_group.sync.aligned;"])
    return text, (tied(32) if accumulates else ",".join(["=&f"] * 32)) + ",r" * (x_operands + 1)


@gluon.constexpr_function
def wait(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.constexpr_function
def row_sums(dtype: gl.dtype) -> str:
    """A packed tile times a column of ones."""
    ((first, second), x), sums = _operands(2, 16), _vector(["s0", "s1", "s2", "s3"])
    form, ones = ("f16", "0x3c003c00") if dtype.is_fp16() else ("bf16", "0x3f803f80")
    lines = [f"mov.b32 one, {ones};", *(f"mov.b32 s{n}, 0;" for n in range(4))]
    for n in range(4):
        lines.append(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{form}.{form}.f32 {sums}, {_vector(x[4 * n : 4 * n + 4])}, "
            f"{{one, one}}, {sums};"
        )
    return _scope(".reg .b32 one; .reg .f32 s<4>;", [*lines, f"mov.b32 {first}, s0; mov.b32 {second}, s2;"])


@gluon.constexpr_function
def warp_sum(outputs: Operands, inputs: Operands) -> str:
    """In each row of a vector, the sum over its warp's 16 rows."""
    ((first, second),), ((upper, lower),) = outputs, inputs
    lines = [f"add.f32 sum, {upper}, {lower};"]
    lines += (f"shfl.sync.bfly.b32 other, sum, {lane}, 31, -1; add.f32 sum, sum, other;" for lane in (4, 8, 16))
    return _scope(".reg .f32 sum, other;", [*lines, f"mov.b32 {first}, sum; mov.b32 {second}, sum;"])


@gluon.constexpr_function
def coupling_weights(outputs: Operands, inputs: Operands) -> str:
    """|x| + 2 x^2, packed."""
    form = "abs.bf16x2 size, {1}; add.bf16x2 twice, {1}, {1}; fma.rn.bf16x2 {0}, twice, {1}, size;"
    return _scope(".reg .b32 size, twice;", map(form.format, outputs[0], inputs[0]))


@gluon.constexpr_function
def flip_block(outputs: Operands, inputs: Operands) -> str:
    (flipped,), (x,) = outputs, inputs
    return "\n".join(f"movmatrix.sync.aligned.m8n8.trans.b16 {flipped[n]}, {x[m]};" for n, m in enumerate((0, 2, 1, 3)))


@gluon.constexpr_function
def block_product(outputs: Operands, inputs: Operands) -> str:
    """A total, plus each warp's 16 x 16 block of x times the transpose of its block of y."""
    (result,), (x, y, total) = outputs, inputs
    return "\n".join(
        f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {_vector(result[4 * n : 4 * n + 4])}, {_vector(x)}, "
        f"{_vector(y[n::2])}, {_vector(total[4 * n : 4 * n + 4])};"
        for n in range(2)
    )


@gluon.constexpr_function
def swap_blocks(count: int, half: int) -> str:
    """Exchange sibling blocks of `half` columns, in so many float32 registers."""
    (swapped, x), lines = _operands(count, count), []
    for n, register in enumerate(swapped):
        if half not in (2, 4):
            lines.append(f"mov.b32 {register}, {x[n ^ max(half // 2, 1)]};")
        elif n % 2:
            lines.append(f"mov.b32 {register}, {swapped[n - 1]};")
        else:
            lines.append(f"shfl.sync.bfly.b32 {register}, {x[n]}, {half // 2}, 31, -1;")
    return "\n".join(lines)


@gluon.constexpr_function
def rename(outputs: Operands, inputs: Operands) -> str:
    """The same registers, grouped into other tensors."""
    return "\n".join(f"mov.b32 {new}, {old};" for new, old in zip(sum(outputs, ()), sum(inputs, ()), strict=True))


@gluon.constexpr_function
def _uniform(result: str) -> str:
    """p as an integer. The vote changes nothing, but shows the assembler that a branch on it cannot diverge."""
    return f"vote.sync.any.pred p, p, -1; selp.b32 {result}, 1, 0, p;"


@gluon.constexpr_function
def _in_any_thread(result: str) -> str:
    return f"bar.red.or.pred p, 0, p; {_uniform(result)}"


@gluon.constexpr_function
def any_below(outputs: Operands, inputs: Operands) -> str:
    """Whether any thread holds a value below the limit in a packed tile. A barrier too."""
    ((found,),), (x, (limit,)) = outputs, inputs
    lines = [f"mov.b32 least, {x[0]};", *(f"min.bf16x2 least, least, {register};" for register in x[1:])]
    lines.append(f"cvt.rn.bf16x2.f32 limit, {limit}, {limit}; setp.lt.bf16x2 p|q, least, limit; or.pred p, p, q;")
    return _scope(".reg .b32 least, limit; .reg .pred p, q;", [*lines, _in_any_thread(found)])


@gluon.constexpr_function
def any_row(outputs: Operands, inputs: Operands) -> str:
    """Whether any thread holds a value other than 0 in a vector. A barrier too."""
    ((found,),), ((upper, lower),) = outputs, inputs
    return _scope(
        ".reg .pred p;", [f"setp.ne.s32 p, {upper}, 0; setp.ne.or.s32 p, {lower}, 0, p;", _in_any_thread(found)]
    )


@gluon.constexpr_function
def first_element() -> str:
    """Whether a tile's first element has any bit set."""
    lines = [f"mad.lo.u32 at, $2, {TILE_BYTES}, $1; ld.shared.u16 bits, [at]; setp.ne.u16 p, bits, 0;", _uniform("$0")]
    return _scope(".reg .b32 at; .reg .b16 bits; .reg .pred p;", lines)


@gluon.constexpr_function
def diagonal_block(outputs: Operands, inputs: Operands) -> str:
    """The 16 columns of a packed tile that have the numbers of this warp's rows."""
    (block,), (x, (warp, _)) = outputs, inputs
    lines = [f"setp.eq.s32 p, {warp}, {n // 4}; @p mov.b32 {block[n % 4]}, {register};" for n, register in enumerate(x)]
    return _scope(".reg .pred p;", [*(f"mov.b32 {register}, 0;" for register in block), *lines])


@gluon.constexpr_function
def repeat(outputs: Operands, inputs: Operands) -> str:
    """A packed block, four times side by side."""
    return "\n".join(f"mov.b32 {register}, {inputs[0][n % 4]};" for n, register in enumerate(outputs[0]))


@gluon.constexpr_function
def parameter_address(kernel: str, n: int) -> str:
    return f"mov.u64 $0, {kernel}_param_{n}; cvta.param.u64 $0, $0;"


@gluon.constexpr_function
def _by_one_thread(lines: Iterable[str]) -> str:
    elect = [
        "mov.u32 warp, %tid.x; shr.u32 warp, warp, 5; shfl.sync.idx.b32 warp, warp, 0, 31, -1;",
        "setp.eq.u32 p, warp, 0; @!p bra.uni SKIP; elect.sync _|p, -1; @!p bra SKIP;",
    ]
    return _scope(".reg .b32 warp, at, column; .reg .pred p;", [*elect, *lines, "SKIP:"])


@gluon.constexpr_function
def copy(direction: str, tiles: gl.tuple_type, blocks: gl.tuple_type) -> tuple[str, str]:
    """Start to "load", "store", "add" or "prefetch" a block of each descriptor, with the constraints.

    A block is a descriptor and coordinates, and follows its tile's index. In float32 it moves as two halves.
    """
    (memory, barrier), *groups = _operands(2, *(1 + len(block.types) for block in blocks.types))
    halves = [dict(tile.fields)["memory"].element_ty.primitive_bitwidth // 16 for tile in tiles.types]
    lines = []
    if direction == "load":
        lines.append(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{barrier}], {TILE_BYTES * sum(halves)};")
    if direction == "add":  # to what earlier stores have written
        lines.append("cp.async.bulk.wait_group 0;")
    for (index, descriptor, *outer, column), parts in zip(groups, halves, strict=True):
        rank = len(outer) + 1
        block, form = f"[{descriptor}, {_vector(['column', *outer[::-1]])}]", f"async.bulk.tensor.{rank}d"
        instruction = {
            "load": f"{form}.shared::cluster.global.mbarrier::complete_tx::bytes [at], {block}, [{barrier}]",
            "store": f"{form}.global.shared::cta.bulk_group {block}, [at]",
            "add": f"reduce.{form}.global.shared::cta.add.bulk_group {block}, [at]",
            "prefetch": f"async.bulk.prefetch.tensor.{rank}d.L2.global {block}",
        }[direction]
        for half in range(parts):
            lines.append(
                f"mad.lo.u32 at, {index}, {TILE_BYTES * parts}, {memory}; add.u32 at, at, {TILE_BYTES * half};"
            )
            lines.append(f"add.u32 column, {column}, {32 * half}; cp.{instruction};")
    if direction in ("store", "add"):
        lines.append("cp.async.bulk.commit_group;")
    return _by_one_thread(lines), ",".join("rr" + "".join("rl".ljust(len(group), "r") for group in groups))


@gluon.constexpr_function
def wait_for_count() -> str:
    """Until a counter in global memory reaches a value. Then this thread sees what was written before that."""
    lines = ["AGAIN: ld.acquire.gpu.global.u32 count, [$0]; setp.lt.u32 p, count, $1;"]
    lines.append("vote.sync.any.pred p, p, -1; @p nanosleep.u32 200; @p bra.uni AGAIN;")
    return _scope(".reg .b32 count; .reg .pred p;", lines)
