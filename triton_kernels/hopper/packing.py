"""A chunk's packing words, and deleting its masked tokens. `words` is None without packing."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..packing import CHUNK_DELETES, DELETED
from .fragments import SIZE, pack, rows_where
from .states import load_vector
from .tiles import as_dtype, get, load, publish, put


class Words(NamedTuple):
    """A chunk's words of ../packing.py."""

    rows: gl.tensor
    first: gl.tensor
    last: gl.tensor


@gluon.jit
def load_words(packing_ptrs: gl.tuple, chunk: gl.tensor, chunks: gl.tensor, H: gl.constexpr) -> Words:
    """Load these a chunk ahead, but not just before a `tma.load`, which would wait. Past either end they repeat."""
    chunk = (gl.program_id(0) // H).to(gl.int64) * chunks + gl.minimum(gl.maximum(chunk, 0), chunks - 1)
    first_ptr = packing_ptrs[0] + chunk * SIZE
    return Words(load_vector(packing_ptrs[0], chunk), gl.load(first_ptr), gl.load(first_ptr + SIZE - 1))


@gluon.jit
def delete_masked(tiles: gl.tuple, words: Words | None) -> None:
    """Zero the masked tokens' rows, which makes them inert."""
    if words is not None:
        if words.first & CHUNK_DELETES != 0:
            for n in gl.static_range(len(tiles)):
                put(tiles[n], unmasked(get(tiles[n]) if tiles[n].dtype == gl.float32 else load(tiles[n]), words))
            publish()


@gluon.jit
def to_operands(tiles: gl.tuple, DTYPE: gl.constexpr, words: Words | None) -> None:
    """Make values that have arrived in DTYPE ready for the tensor cores."""
    if DTYPE == gl.bfloat16:
        delete_masked(tiles, words)
    else:
        for n in gl.static_range(len(tiles)):
            put(tiles[n], unmasked(pack(get(as_dtype(tiles[n], DTYPE))), words))
        publish()


@gluon.jit
def unmasked(x: gl.tensor, words: Words | None) -> gl.tensor:
    return x if words is None else rows_where(words.rows & DELETED == 0, x)
