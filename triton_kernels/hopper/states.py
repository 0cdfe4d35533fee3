"""States and vectors between global memory and registers, where `gl.load` would need spare shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..stretches import own
from . import ptx
from .fragments import SIZE, first_column, registers, row_index, zeros


@gluon.jit
def _state_rows(state_ptr: gl.tensor, number: gl.tensor | None, VALUES: gl.constexpr) -> gl.tensor:
    number = own(gl.program_id(0)) if number is None else number
    rows = (number // VALUES).to(gl.int64) * SIZE + row_index()
    return state_ptr + (rows * VALUES + number % VALUES) * SIZE + first_column()


@gluon.jit
def load_state(state_ptr: gl.tensor | None, number: gl.tensor | None = None, VALUES: gl.constexpr = 1) -> gl.tensor:
    """A tile of states that are VALUES tiles wide, by default this program's only one. Or zeros."""
    if state_ptr is None:
        return zeros()
    else:
        rows = _state_rows(state_ptr, number, VALUES)
        return gl.inline_asm(ptx.move_floats(True), ("=&f", "l"), [rows], registers(SIZE, False))


@gluon.jit
def store_state(
    state_ptr: gl.tensor, state: gl.tensor, number: gl.tensor | None = None, VALUES: gl.constexpr = 1
) -> None:
    gl.inline_asm(ptx.move_floats(False), ("f", "l"), [state, _state_rows(state_ptr, number, VALUES)])


@gluon.jit
def load_vector(ptr: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The n-th vector of 32-bit values."""
    places = ptr + n.to(gl.int64) * SIZE + row_index()
    return gl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [places], ptr.dtype.element_ty, False, 1)


@gluon.jit
def store_vector(ptr: gl.tensor, n: gl.tensor, x: gl.tensor) -> None:
    places = ptr + n.to(gl.int64) * SIZE + row_index()
    gl.inline_asm("st.global.b32 [$0], $2; st.global.b32 [$1], $3;", ("l", "r"), [places, x])
