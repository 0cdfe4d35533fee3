"""TMA descriptors: their form on the host, and their addresses and coordinates in a kernel.

A plain one describes [batch, T, H, width] or [batch, T, width] as it is. A *ragged* one ends where the program's
document does, so that a last chunk neither reads nor writes the next document. Its axes are [1, end, token, H, width],
and both `end` and `token` step through the tokens of all rows. `token` has FAR places, of which a document takes the
last, and `end` moves those to it. That leaves FAR tokens too many. The first axis takes them off, since addresses wrap
around at 2^64. Triton's `tools.ragged_tma` relies on the same.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import documents
from . import ptx
from .fragments import SIZE
from .tiles import shared_layout

FAR = gl.constexpr(2**30)


class Ragged(NamedTuple):
    address: gl.tensor
    shift: gl.tensor  # from a place to the coordinate `token`
    end: gl.tensor  # within the row
    T: gl.tensor


def form(shape: tuple[int, ...], itemsize: int, ragged: int | None) -> tuple:
    """An array's shape, strides, block shape and layout as a descriptor. It is ragged if that is its T."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    block = 1, SIZE.value, *[1] * (len(shape) - 3), SIZE.value
    if shape[1] == ragged:
        strides = 2**64 // FAR.value - strides[1], strides[1], *strides[1:]
        shape, block = (FAR.value + 1, 2**31 - 1, FAR.value, *shape[2:]), (1, *block)
    return shape, strides, block, shared_layout(8 * itemsize, len(shape))


@gluon.constexpr_function
def _parameter(descriptors: gl.tuple_type, n: int) -> int:
    """The number of the n-th among a kernel's parameters. Each is followed by a size and a stride for each axis."""
    return sum(1 + 2 * len(each.block_type.shape) for each in descriptors.types[:n])


@gluon.jit
def addresses(
    descriptors: gl.tuple, KERNEL: gl.constexpr, packing_ptrs: gl.tuple | None = None, H: gl.constexpr = 1
) -> gl.tuple:
    """Of descriptors, which must be the first parameters of the kernel with this name. A row has H programs."""
    if documents.are_given(packing_ptrs):
        _, stop, end, T = documents.borders(packing_ptrs, gl.program_id(0) // H)
    found = ()
    for n in gl.static_range(len(descriptors)):
        address = gl.inline_asm(
            ptx.parameter_address(KERNEL, _parameter(descriptors.type, n)), "=l", [], gl.int64, is_pure=True
        )
        found += (Ragged(address, FAR - stop, end, T) if descriptors[n].block_shape[1] == 1 else address,)
    return found


@gluon.constexpr_function
def _is_ragged(array: gl.base_type) -> bool:
    return isinstance(array, gl.tuple_type)


@gluon.jit
def either(condition: gl.tensor, x: gl.base_value, y: gl.base_value) -> gl.base_value:
    """`gl.where` for two of `addresses` that have one form."""
    if _is_ragged(x.type):
        return Ragged(gl.where(condition, x.address, y.address), x.shift, x.end, x.T)
    else:
        return gl.where(condition, x, y)


@gluon.jit
def located(array: gl.base_value, at: gl.tuple) -> gl.tuple:
    """One of `addresses` as a number, and then the coordinates there of what a plain descriptor has `at`."""
    if _is_ragged(array.type):
        return (array.address, gl.to_tensor(FAR), at[0] * array.T + array.end, at[1] + array.shift) + at[2:]
    else:
        return (array,) + at
