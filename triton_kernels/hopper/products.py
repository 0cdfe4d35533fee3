"""Products of tiles on the tensor cores. They run in the background, in order, from `wgmma` until `wait`.

A function whose name begins with `start_` returns such a product, still running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx
from .fragments import SIZE, registers, repeated
from .tiles import Operand, Tile, tr


@gluon.jit
def wgmma(x: Operand, y: Tile, total: gl.tensor | None = None) -> gl.tensor:
    """total + x y."""
    totals, left = () if total is None else (total,), x.index if isinstance(x, Tile) else x
    transposed: gl.constexpr = x.transposed if isinstance(x, Tile) else None
    form: gl.constexpr = ptx.wgmma(len(totals), transposed, y.transposed)
    return gl.inline_asm(form[0], form[1], totals + (left, y.index), registers(SIZE, False))


@gluon.jit
def wgmma_sum(x: gl.tuple, y: gl.tuple, TRANSPOSED: gl.constexpr = False, total: gl.tensor | None = None) -> gl.tensor:
    """total, plus each x_n y_n, or x_n y_n': a product over several tiles' width. It counts as that many products."""
    for n in gl.static_range(len(x)):
        total = wgmma(x[n], tr(y[n]) if TRANSPOSED else y[n], total)
    return total


@gluon.jit
def wait(totals: gl.base_value, PENDING: gl.constexpr = 0) -> gl.base_value:
    """Wait, in every warp, for all but the last PENDING products. `totals`, one or a tuple, may then be read."""
    listed = totals if isinstance(totals, gl.tuple) else (totals,)
    types: gl.constexpr = repeated(registers(SIZE, False), len(listed))
    listed = gl.inline_asm(ptx.wait(PENDING), ptx.tied(ptx.FLOATS_A_THREAD * len(listed)), listed, types)
    gl.barrier()
    return listed if isinstance(totals, gl.tuple) else listed[0]
