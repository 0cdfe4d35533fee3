"""Matrix products for the few rows of a decoding step. Reading the matrices takes all their time, so several share a
launch: the small ones then cost nothing, and the large ones have one start and one end between them.
"""

import dataclasses
from typing import Literal, NamedTuple

import triton
import triton.language as tl

from .plans import Array, Buffer, Compute, Launch, Plan
from .tiles import Columns, block_columns

MOST_ROWS = 64  # with more, the framework's products do better
TILE = 16384  # elements of a matrix that a program loads at once, for one row
FEWEST_RESULTS = 6144  # of a product on its own, for several rows: fewer would not give each multiprocessor a program

type Activation = Literal["tanh", "sigmoid", "squared relu"] | None


class Product(NamedTuple):
    """out = activation(x matrix), by names. A `.weight` is [out, in], as in PyTorch, and other matrices [in, out]."""

    out: str
    x: str
    matrix: str
    activation: Activation = None

    @property
    def transposed(self) -> bool:
        return self.matrix.endswith(".weight")

    def compute(self, xp: Array, x: Array, matrix: Array) -> Array:
        y = x @ (matrix.T if self.transposed else matrix)
        if self.activation == "squared relu":
            return xp.clip(y, min=0) ** 2
        return y if self.activation is None else xp.tanh(y) if self.activation == "tanh" else 1 / (1 + xp.exp(-y))


@dataclasses.dataclass(frozen=True)
class Share:
    """One product's part of a launch. Each program takes a block of the N results, and walks through the K inputs."""

    first: int  # program
    N: int
    K: int
    block_n: int
    block_k: int
    transposed: bool
    activation: Activation

    @property
    def stop(self) -> int:
        return self.first + triton.cdiv(self.N, self.block_n)


@dataclasses.dataclass(frozen=True)
class Shares:
    each: tuple[Share, ...]


@triton.jit
def _tile(ptr: tl.tensor, rows: Columns, columns: Columns, TRANSPOSED: tl.constexpr = False) -> tl.tensor:
    i, j = rows.places[:, None], columns.places[None, :]
    places = j * rows.width + i if TRANSPOSED else i * columns.width + j
    return tl.load(ptr + places, (i < rows.width) & (j < columns.width), 0.0)


@triton.jit
def _activated(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "tanh":
        y = 2 * tl.sigmoid(2 * y) - 1
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(y)
    elif ACTIVATION == "squared relu":
        y = tl.where(y < 0, 0.0, y * y)
    return y


@triton.jit
def _product(x_ptr: tl.tensor, matrix_ptr: tl.tensor, out_ptr: tl.tensor, rows: Columns, S: tl.constexpr) -> None:
    """The matrix is the left operand, since the tensor cores need 64 rows there."""
    results = block_columns(tl.program_id(0) - S.first, S.block_n, S.N)
    y = tl.zeros([S.block_n, rows.places.shape[0]], tl.float32)
    if rows.places.shape[0] == 1:
        terms = tl.zeros([S.block_n, S.block_k], tl.float32)
        for block in tl.range((S.K + S.block_k - 1) // S.block_k, loop_unroll_factor=4):
            inputs = block_columns(block, S.block_k, S.K)
            x = tl.load(x_ptr + inputs.places, inputs.places < S.K, 0.0).to(tl.float32)
            terms += _tile(matrix_ptr, results, inputs, not S.transposed).to(tl.float32) * x[None, :]
        y = tl.sum(terms, 1, keep_dims=True)
    else:
        for block in range((S.K + S.block_k - 1) // S.block_k):
            inputs = block_columns(block, S.block_k, S.K)
            y = tl.dot(_tile(matrix_ptr, results, inputs, not S.transposed), _tile(x_ptr, inputs, rows, True), y)
    i, j = results.places[:, None], rows.places[None, :]
    tl.store(out_ptr + j * S.N + i, _activated(y, S.activation), (i < S.N) & (j < rows.width))


@triton.jit
def few_row_products(
    x_ptrs: tl.tuple,
    matrix_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    rows: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    for n in tl.static_range(len(x_ptrs)):
        if (SHARES.each[n].first <= tl.program_id(0)) & (tl.program_id(0) < SHARES.each[n].stop):
            _product(x_ptrs[n], matrix_ptrs[n], out_ptrs[n], Columns(tl.arange(0, BLOCK_ROWS), rows), SHARES.each[n])


def plan(products: list[Product], shapes: dict[str, tuple[int, ...]], rows: int, dtype: str) -> Plan:
    """Products that need none of each other's results. `shapes` has the matrices', and all arrays are in `dtype`."""
    sizes = [shapes[each.matrix][:: -1 if each.transposed else 1] for each in products]
    if rows > 1 and (rows > MOST_ROWS or dtype != "bfloat16" or (len(sizes) == 1 and sizes[0][1] < FEWEST_RESULTS)):
        return [Compute(each.out, each.compute, (each.x, each.matrix)) for each in products]
    shares: list[Share] = []
    for each, (K, N) in zip(products, sizes, strict=True):
        blocks = _blocks(K, each.transposed) if rows == 1 else (64, min(128, max(16, triton.next_power_of_2(K))))
        shares.append(Share(shares[-1].stop if shares else 0, N, K, *blocks, each.transposed, each.activation))
    reads = {"x_ptrs": tuple(each.x for each in products), "matrix_ptrs": tuple(each.matrix for each in products)}
    outs = tuple(Buffer(each.out, (rows, share.N), dtype) for each, share in zip(products, shares, strict=True))
    block = 1 if rows == 1 else max(16, triton.next_power_of_2(rows))
    scalars = {"rows": rows, "BLOCK_ROWS": block, "SHARES": Shares(tuple(shares))}
    warps, stages = (8, 1) if rows == 1 else (4, 4 if block <= 32 else 3)
    return [Launch(few_row_products, (shares[-1].stop,), reads, {"out_ptrs": outs}, scalars, warps, stages)]


def _blocks(K: int, transposed: bool) -> tuple[int, int]:
    """Along N and K, for one row. The matrix's contiguous axis gets at least a whole sector of memory."""
    block_k = min(triton.next_power_of_2(K), 2048 if transposed else TILE // 16)
    return min(TILE // block_k, 64), block_k
