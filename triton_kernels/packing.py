"""Documents and masked tokens as every kernel reads them: one int32 *word* for each token, in whole chunks.

A band `(low, high)` holds, for each row of a chunk-by-chunk matrix, the first and last column that count.
Every mask in these kernels is a band: triangles, documents and decay spans alike.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from .arrays import padded
from .plans import Array, Compute

# The low byte is 1 + the place in the chunk of the last reset up to this token, or 0 if there is none.
# The next byte is the place of the last token of the chunk that is in this token's document.
# The high byte is 1 + the place in the chunk of the last unmasked token before this one, or 0 if there is none.
LAST_SHIFT, PREVIOUS_SHIFT = tl.constexpr(8), tl.constexpr(24)
DELETED = tl.constexpr(1 << 16)  # this token is masked out
CHUNK_RESETS = tl.constexpr(1 << 17)  # some token of this chunk is a reset
CHUNK_DELETES = tl.constexpr(1 << 18)  # some token of this chunk is masked out

ARRAYS = "words", "tokens", "borders"  # a chunked recurrence's `packing_ptrs`. The last two are those of documents.py


def plan(chunk: int) -> Compute:
    """`words` [batch, chunks, chunk], from `resets` and `mask`."""
    return Compute("words", functools.partial(_words, chunk=chunk), ("resets", "mask"))


def _words(xp: Any, resets: Array, mask: Array, chunk: int) -> Array:
    batch, T = mask.shape
    resets, deleted = (padded(xp, x, T + -T % chunk).reshape(batch, -1, 1, chunk) for x in (resets, ~mask))
    j = xp.arange(chunk, dtype=xp.int32)[None, None, None]
    word = xp.amax(xp.where(resets & (j <= j.mT), j + 1, 0), -1)
    word |= xp.amin(xp.where(resets & (j > j.mT), j, chunk), -1) - 1 << LAST_SHIFT.value
    word |= xp.amax(xp.where(~deleted & (j < j.mT), j + 1, 0), -1) << PREVIOUS_SHIFT.value
    for flag, holds in (DELETED, deleted[:, :, 0]), (CHUNK_RESETS, resets.any(-1)), (CHUNK_DELETES, deleted.any(-1)):
        word |= xp.asarray(holds, dtype=xp.int32) * flag.value
    return word


@triton.jit
def document(word: tl.tensor) -> tl.tuple:
    """The band of each token's document. It starts at -1 if the document began before this chunk."""
    return (word & 0xFF) - 1, (word >> LAST_SHIFT) & 0xFF


@triton.jit
def is_reset(word: tl.tensor, place: tl.tensor) -> tl.tensor:
    return document(word)[0] == place


@triton.jit
def reads_state(word: tl.tensor) -> tl.tensor:
    """Whether each token sees the state that enters the chunk."""
    return (word & 0xFF) == 0


@triton.jit
def writes_state(word: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Whether each token reaches the state that leaves the chunk."""
    return document(word)[1] == CHUNK - 1


@triton.jit
def meets_state(word: tl.tensor, QUERIES: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return reads_state(word) if QUERIES else writes_state(word, CHUNK)


@triton.jit
def carried(x: tl.tensor, word: tl.tensor) -> tl.tensor:
    """x if the state that enters the chunk also leaves it, or else 0."""
    return tl.where(tl.max(word & CHUNK_RESETS) == 0, x, 0.0)
