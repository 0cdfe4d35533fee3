"""Tiles in the threads' local memory, for rare paths: shared memory and the registers are full.

A slot holds a float32 tile or a packed one. Unlike registers, slots can be chosen at run time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import ptx
from .fragments import SIZE, registers

SLOTS = gl.constexpr(8)


@gluon.jit
def allocate_stash() -> None:
    gl.inline_asm(ptx.declare_stash(SLOTS))


@gluon.jit
def stash(slot: gl.tensor, x: gl.tensor) -> None:
    KIND: gl.constexpr = "r" if x.dtype == gl.int32 else "f"
    gl.inline_asm(ptx.move_stash(False, x.shape[1] // 2), (KIND, "r"), [x, gl.to_tensor(slot)])


@gluon.jit
def stashed(slot: gl.tensor, PACKED: gl.constexpr) -> gl.tensor:
    KIND: gl.constexpr = "=&r" if PACKED else "=&f"
    form: gl.constexpr = ptx.move_stash(True, 16 if PACKED else 32)
    return gl.inline_asm(form, (KIND, "r"), [gl.to_tensor(slot)], registers(SIZE, PACKED))
