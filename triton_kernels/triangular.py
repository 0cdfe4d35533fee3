"""The inverse of a unit triangular matrix."""

import triton
import triton.language as tl

from .decay import levels, sibling
from .products import dot
from .tiles import band


@triton.jit
def invert(lower: tl.tensor) -> tl.tensor:
    """(I - lower)^-1 for a strictly lower matrix, by doubling the inverted diagonal blocks.

    The shorter product (I + L)(I + L^2)(I + L^4)... passes through huge cancelling terms when tokens repeat.
    """
    i = tl.arange(0, lower.shape[0])
    inverse = tl.where(i[:, None] == i[None, :], 1.0, band(lower, i & -2, i).to(tl.float32))
    for level in range(1, levels(lower.shape[0])):
        low, high = sibling(i, 1 << level)
        rounded = inverse.to(lower.dtype)
        inverse = dot(band(dot(rounded, lower), low, high), rounded, inverse)
    return inverse.to(lower.dtype)
