"""Addressing and masks for the portable kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import documents
from .packing import DELETED, LAST_SHIFT


class Rows(NamedTuple):
    """Some rows of a row-major matrix. Only `first` can pass 2^31."""

    first: tl.tensor
    offsets: tl.tensor
    loaded: tl.tensor  # the others read as 0
    stored: tl.tensor


class Columns(NamedTuple):
    """Some columns of a row-major matrix. Those past `width` read as 0."""

    places: tl.tensor
    width: tl.tensor


@triton.jit
def _pointers(ptr: tl.tensor, rows: Rows, columns: Columns) -> tl.tensor:
    return ptr + rows.first * columns.width + (rows.offsets[:, None] * columns.width + columns.places[None, :])


@triton.jit
def load(ptr: tl.tensor, rows: Rows, columns: Columns) -> tl.tensor:
    inside = rows.loaded[:, None] & (columns.places < columns.width)[None, :]
    return tl.load(_pointers(ptr, rows, columns), inside, 0.0)


@triton.jit
def store(ptr: tl.tensor | None, rows: Rows, columns: Columns, x: tl.tensor) -> None:
    """Without an array, x is not even computed. With one, the cache may drop it first: it is rarely read soon."""
    if ptr is not None:
        inside = rows.stored[:, None] & (columns.places < columns.width)[None, :]
        tl.store(_pointers(ptr, rows, columns), x.to(ptr.dtype.element_ty), inside, cache_modifier=".cs")


@triton.jit
def load_vector(ptr: tl.tensor | None, row: tl.tensor, columns: Columns, wanted: tl.tensor = True) -> tl.tensor:
    """One row in float32, or zeros if it is not wanted or there is no array."""
    if ptr is None:
        return tl.zeros(columns.places.shape, tl.float32)
    else:
        pointers = ptr + tl.cast(row, tl.int64) * columns.width + columns.places
        return tl.load(pointers, columns.places < tl.where(wanted, columns.width, 0), 0.0).to(tl.float32)


@triton.jit
def store_vector(ptr: tl.tensor, row: tl.tensor, columns: Columns, x: tl.tensor) -> None:
    pointers = ptr + tl.cast(row, tl.int64) * columns.width + columns.places
    tl.store(pointers, x.to(ptr.dtype.element_ty), columns.places < columns.width)


@triton.jit
def block_columns(block: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr) -> Columns:
    return Columns(tl.arange(0, BLOCK) + block * BLOCK, WIDTH)


@triton.jit
def split_block(place: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A number that counts fastest through blocks of columns: what is left of it, and those columns."""
    return place // tl.cdiv(WIDTH, BLOCK), block_columns(place % tl.cdiv(WIDTH, BLOCK), BLOCK, WIDTH)


@triton.jit
def state_block(
    place: tl.tensor, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> tl.tuple:
    """The head, the number of the block of K, and the columns of one block of a state."""
    place, values = split_block(place, BLOCK_V, V)
    block = place % tl.cdiv(K, BLOCK_K)
    return place // tl.cdiv(K, BLOCK_K), block, block_columns(block, BLOCK_K, K), values


@triton.jit
def partial_rows(tokens: Rows, block: tl.tensor, count: tl.tensor) -> Rows:
    """The same tokens in one block's partial sum, in an array [batch, T, H, count, V]."""
    return Rows(tokens.first * count + block, tokens.offsets * count, tokens.loaded, tokens.stored)


@triton.jit
def matrix_rows(matrix: tl.tensor, places: tl.tensor, HEIGHT: tl.constexpr) -> Rows:
    """Rows of one matrix in a stack of them."""
    return Rows(tl.cast(matrix, tl.int64) * HEIGHT, places, places < HEIGHT, places < HEIGHT)


@triton.jit
def load_words(
    packing_ptrs: tl.tuple,
    head: tl.tensor,
    chunk: tl.tensor,
    i: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Those of a chunk's tokens i."""
    return tl.load(packing_ptrs[0] + (tl.cast(head // H, tl.int64) * tl.cdiv(T, CHUNK) + chunk) * CHUNK + i)


@triton.jit
def chunk_rows(
    packing_ptrs: tl.tuple | None,
    head: tl.tensor,
    chunk: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    CHUNK: tl.constexpr,
    HEIGHT: tl.constexpr = 1,
) -> tl.tuple:
    """One head's rows of a chunk of [batch, T, H, width] arrays, HEIGHT times over, and their packing words.

    `head` counts through batch and H. Masked tokens and those past the end read as 0, which makes them inert.
    """
    i, row = tl.arange(0, HEIGHT * CHUNK) % CHUNK, tl.cast(head // H, tl.int64)
    if packing_ptrs is None:
        word = tl.full(i.shape, CHUNK - 1, tl.int32) << LAST_SHIFT
    else:
        word = load_words(packing_ptrs, head, chunk, i, T, H, CHUNK)
    exists, first = i < T - chunk * CHUNK, row * T + chunk * CHUNK
    if documents.are_given(packing_ptrs):  # T counts places
        tokens_ptr, row_length = packing_ptrs[1] + first, tl.load(packing_ptrs[2] + 3)
        exists, first = tl.load(tokens_ptr + i) >= 0, row * row_length + tl.load(tokens_ptr)
    return Rows(first * H + head % H, i * H, exists & (word & DELETED == 0), exists), word


@triton.jit
def load_matrix(ptr: tl.tensor | None, n: tl.tensor, rows: Columns, columns: Columns) -> tl.tensor:
    """A block of the n-th float32 matrix in a stack. None stands for zeros."""
    if ptr is None:
        return tl.zeros([rows.places.shape[0], columns.places.shape[0]], tl.float32)
    else:
        return load(ptr, matrix_rows(n, rows.places, rows.width), columns)


@triton.jit
def load_all(ptrs: tl.tuple, n: tl.tensor, rows: Columns, columns: Columns) -> tl.tuple:
    """`load_matrix` for each of these arrays, in float32."""
    blocks = ()
    for m in tl.static_range(len(ptrs)):
        blocks += (load_matrix(ptrs[m], n, rows, columns).to(tl.float32),)
    return blocks


@triton.jit
def store_matrix(ptr: tl.tensor | None, n: tl.tensor, rows: Columns, columns: Columns, x: tl.tensor) -> None:
    store(ptr, matrix_rows(n, rows.places, rows.width), columns, x)


@triton.jit
def in_band(j: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """For each row, which of the tokens j lie from its `low` to its `high`."""
    return (low[:, None] <= j[None, :]) & (j[None, :] <= high[:, None])


@triton.jit
def band(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """x, zeroed outside the columns from `low` to `high` of each row."""
    return tl.where(in_band(tl.arange(0, x.shape[1]), low, high), x, 0.0)


@triton.jit
def rows_where(kept: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(kept[:, None], x, 0.0)
