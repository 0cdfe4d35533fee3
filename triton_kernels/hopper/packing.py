"""Masks for packed documents. `word` is a column of ../packing.py's words, or None without packing."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..packing import CHUNK_DELETES, CHUNK_RESETS, DELETED, document, reads_state, writes_state
from .tiles import ROWS, SIZE, band, keep_rows


@gluon.jit
def load_words(packing_ptr: gl.tensor, chunk: gl.tensor, chunks: gl.tensor):
    """A chunk's words, and the first of them again as a scalar, to branch on its flags."""
    first_ptr = packing_ptr + gl.minimum(gl.maximum(chunk, 0), chunks - 1) * SIZE
    return gl.load(first_ptr + gl.arange(0, SIZE, ROWS))[:, None], gl.load(first_ptr)


@gluon.jit
def has_resets(flags: gl.tensor | None):
    return False if flags is None else flags & CHUNK_RESETS != 0


@gluon.jit
def delete_masked(tiles: gl.tuple, word: gl.tensor | None, flags: gl.tensor | None):
    """Zero the masked tokens' rows, which makes them inert."""
    if word is not None:  # noqa: SIM102 (one test is at compile time, the other at run time)
        if flags & CHUNK_DELETES != 0:
            keep_rows(tiles, word & DELETED == 0)


@gluon.jit
def present(x: gl.tensor, word: gl.tensor | None):
    return x if word is None else gl.where(word & DELETED == 0, x, 0.0)


@gluon.jit
def readers(x: gl.tensor, word: gl.tensor | None):
    """The rows of x that see the incoming state."""
    return x if word is None else gl.where(reads_state(word), x, 0.0)


@gluon.jit
def writers(x: gl.tensor, word: gl.tensor | None):
    """The rows of x that reach the outgoing state."""
    return x if word is None else gl.where(writes_state(word, SIZE), x, 0.0)


@gluon.jit
def up_to(x: gl.tensor, high: gl.tensor, word: gl.tensor | None):
    """In each row, the columns from the start of its document to `high`."""
    return band(x, None if word is None else document(word)[0], high)


@gluon.jit
def on_from(x: gl.tensor, low: gl.tensor, word: gl.tensor | None):
    """In each row, the columns from `low` to the end of its document."""
    return band(x, low, None if word is None else document(word)[1])
