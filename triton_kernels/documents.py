"""Documents that each have their own states, as the kernels walk them. Each is a stretch of stretches.py.

The tokens stay where they are, and a document's chunks start at its first. Numbering a row's chunks through, document
after document, gives each token a *place*. Documents start at multiples of 64 places, and an empty one has a chunk
too. What is kept for each chunk, and `resets` and `mask`, go by place. Two more arrays then tell the kernels the way:

    tokens   int32 [batch, places]: the token at each place, or -1
    borders  int32 [batch, N, 4]: a document's first place, the place and the token after its last, and T

The documents must cover their row: padding is masked tokens of the first or the last one.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def are_given(packing_ptrs: tl.tuple | None) -> bool:
    """`packing_ptrs` has the words of packing.py and, with documents, `tokens` and `borders`."""
    return packing_ptrs is not None and len(packing_ptrs) > 1


@triton.jit
def borders(packing_ptrs: tl.tuple, row: tl.tensor) -> tl.tuple:
    """Those of this program's document."""
    ptr = packing_ptrs[2] + 4 * (row * tl.num_programs(1) + tl.program_id(1))
    return tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3)
