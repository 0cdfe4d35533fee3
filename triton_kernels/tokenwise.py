"""Formulas that treat each head of each token on its own, in one pass over memory.

A formula takes float32 blocks [heads, N]: a token's arrays, then the parameters. It returns the token's results and
then any terms to be summed over tokens, which is how a gradient's formula gives those of the parameters.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import formulas
from .plans import Arrays, Buffer, Compute, Launch, Plan, like, update
from .tiles import block_columns, load_all, load_matrix, split_block, store_matrix

BLOCK = 1024  # channels a program, unless one head has more
FORWARD_TOKENS = 2  # a program
# Each backward program writes partial sums of the parameters' gradients, so it takes more tokens.
BACKWARD_PROGRAMS, FEWEST_TOKENS, MOST_TOKENS = 528, 8, 64


@triton.jit
def tokenwise(
    sequence_ptrs: tl.tuple,  # [batch, T, H, N]
    parameter_ptrs: tl.tuple,  # [batch, H, N]
    added_ptr: tl.tensor | None,  # to the first result
    result_ptrs: tl.tuple,
    partial_ptrs: tl.tuple | None,  # [batch, programs along T, H, N]
    T: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    N: tl.constexpr,
    FORMULA: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,  # at least N
) -> None:
    """Walk a block of heads through so many of one row's tokens."""
    SUMS: tl.constexpr = 0 if partial_ptrs is None else len(partial_ptrs)
    (place, heads), channels = split_block(tl.program_id(0), BLOCK_H, H), block_columns(0, BLOCK_N, N)
    row, first = (place // tl.cdiv(T, tokens)).to(tl.int64), place % tl.cdiv(T, tokens) * tokens
    parameters, sums = load_all(parameter_ptrs, row, heads, channels), ()
    for _ in tl.static_range(SUMS):
        sums += (tl.zeros([BLOCK_H, BLOCK_N], tl.float32),)

    for t in range(first, tl.minimum(first + tokens, T)):
        results, added = FORMULA(load_all(sequence_ptrs, row * T + t, heads, channels), parameters, channels), ()
        results = (results[0] + load_matrix(added_ptr, row * T + t, heads, channels),) + results[1:]
        for m in tl.static_range(len(result_ptrs)):
            store_matrix(result_ptrs[m], row * T + t, heads, channels, results[m])
        for m in tl.static_range(SUMS):
            added += (sums[m] + results[len(result_ptrs) + m],)
        sums = added
    for m in tl.static_range(SUMS):
        store_matrix(partial_ptrs[m], place, heads, channels, sums[m])


class Formula(NamedTuple):
    """One of formulas.py, and the names of its arrays. The first sequence also comes back, as the `final_state`."""

    name: str
    sequences: tuple[str, ...]
    parameters: tuple[str, ...]
    results: tuple[str, ...]

    def forward(self, arrays: Arrays, save: bool) -> Plan:
        writes = {"result_ptrs": tuple(like(name, arrays[self.sequences[0]]) for name in self.results)}
        launch = self._launch(self.name, arrays, FORWARD_TOKENS, {"sequence_ptrs": self.sequences}, writes)
        return [launch, Compute("final_state", lambda _, x: x, self.sequences[:1])]

    def backward(self, arrays: Arrays) -> Plan:
        batch, T, H, N = arrays[self.sequences[0]].shape
        tokens = triton.cdiv(batch * T * triton.cdiv(H, _blocks(H, N)[0]), BACKWARD_PROGRAMS)
        tokens = min(max(tokens, FEWEST_TOKENS), MOST_TOKENS)
        partials = tuple(Buffer(f"d{x}", (batch, triton.cdiv(T, tokens), H, N), "float32") for x in self.parameters)
        reads = {"sequence_ptrs": (*(f"d{x}" for x in self.results), *self.sequences), "added_ptr": "dfinal_state"}
        writes = {"result_ptrs": tuple(like(f"d{x}", arrays[x]) for x in self.sequences), "partial_ptrs": partials}
        launch = self._launch(f"{self.name}_gradients", arrays, tokens, reads, writes)
        return [launch, *(update(x.name, lambda _, y: y.sum(1)) for x in partials)]

    def _launch(self, name: str, arrays: Arrays, tokens: int, reads: dict, writes: dict) -> Launch:
        batch, T, H, N = arrays[self.sequences[0]].shape
        block_h, block_n = _blocks(H, N)
        scalars = {"T": T, "tokens": tokens, "H": H, "N": N, "BLOCK_H": block_h, "BLOCK_N": block_n}
        grid, warps = (batch * triton.cdiv(T, tokens) * triton.cdiv(H, block_h),), 4 if block_n <= 2 * BLOCK else 16
        reads, scalars = reads | {"parameter_ptrs": self.parameters}, scalars | {"FORMULA": getattr(formulas, name)}
        return Launch(tokenwise, grid, reads, writes, scalars, warps)


def _blocks(H: int, N: int) -> tuple[int, int]:
    block_n = triton.next_power_of_2(N)
    return min(triton.next_power_of_2(H), triton.cdiv(BLOCK, block_n)), block_n
