"""Walking a sequence chunk by chunk."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

CHUNK = 64

Step = Callable[[jax.Array, list[jax.Array]], tuple[jax.Array, jax.Array]]


def matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    """A float32 product on every device: GPUs and TPUs would otherwise round the operands."""
    return jnp.matmul(x, y, precision=jax.lax.Precision.HIGHEST)


def scan_chunks(step: Step, state: jax.Array, arrays: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Carry `state` through [..., T, H, D] arrays, which `step` sees as [..., H, chunk, D] in the state's dtype.

    A chunk is a power of two long, and the last is padded with zeros. The backward pass keeps one state a chunk
    and recomputes the rest.
    """
    *lead, T, H, _ = arrays[0].shape
    size = min(CHUNK, 1 << (T - 1).bit_length())
    count = -(-T // size)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * len(lead) + [(0, count * size - T), (0, 0), (0, 0)])
        return jnp.moveaxis(x.reshape(*lead, count, size, H, x.shape[-1]), -4, 0)

    @jax.checkpoint
    def body(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, out = step(state, [x.astype(state.dtype).swapaxes(-2, -3) for x in chunk])
        return state, out.swapaxes(-2, -3)

    state, out = jax.lax.scan(body, state, [cut(x) for x in arrays])
    return jnp.moveaxis(out, 0, -4).reshape(*lead, count * size, H, out.shape[-1])[..., :T, :, :], state
