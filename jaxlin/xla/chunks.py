"""Walking a sequence in groups of chunks."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxlin import device

CHUNK = 64
GROUP_ELEMENTS = 2**21

Step = Callable[[jax.Array, list[jax.Array]], tuple[jax.Array, jax.Array]]


def _at_once(elements: int) -> int:
    """How many chunks of this size make a group. One stays in a CPU's cache, but leaves a GPU waiting on launches."""
    return 1 if device.default_device().platform == "cpu" else max(1, GROUP_ELEMENTS // elements)


def widest(*arrays: jax.Array) -> DTypeLike:
    """The dtype that holds them all, even where JAX is set to refuse promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def scan_chunks(
    step: Step, state: jax.Array, arrays: Sequence[jax.Array], dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Carry `state` through [..., T, H, D] arrays, which `step` sees as [chunks, ..., H, chunk, D] in its dtype.

    A chunk is a power of two long, and the last ones are padded with zeros. The backward pass keeps one state a group
    and recomputes the rest, and a checkpoint policy can save those states by name. `dtype` is the widest of the
    inputs' but the decay's.
    """
    *lead, T, H, _ = arrays[0].shape
    size = min(CHUNK, 1 << (T - 1).bit_length())
    chunks = -(-T // size)
    groups = -(-chunks // _at_once(arrays[0].size // T * size))
    shape = groups, -(-chunks // groups), size
    length = math.prod(shape)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * len(lead) + [(0, length - T), (0, 0), (0, 0)])
        return jnp.moveaxis(x.reshape(*lead, *shape, H, x.shape[-1]), (-5, -4), (0, 1))

    @jax.checkpoint
    def body(state: jax.Array, group: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        state, out = step(state, [x.astype(state.dtype).swapaxes(-2, -3) for x in group])
        return state, out.swapaxes(-2, -3)

    # By default, GPUs and TPUs would round the operands of float32 products. 16-bit results can bear a little of that.
    with jax.default_matmul_precision("high" if jnp.dtype(dtype).itemsize == 2 else "highest"):
        state, out = jax.lax.scan(lambda S, x: body(checkpoint_name(S, "jaxlin"), x), state, [cut(x) for x in arrays])
    return jnp.moveaxis(out, (0, 1), (-5, -4)).reshape(*lead, length, H, out.shape[-1])[..., :T, :, :], state
