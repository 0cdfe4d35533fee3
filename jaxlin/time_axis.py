"""Context parallelism: a sequence whose time axis is split over the devices of a mesh axis.

Each device's tokens map the state that enters them to M S + N. Devices exchange only these maps. M is [..., K, K], or
one column if it is diagonal.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def check(op: str, name: str | None) -> None:
    names = jax.sharding.get_abstract_mesh().manual_axes
    if name is not None and name not in names:
        around = f"one of {tuple(names)}" if names else "but there is none around this call"
        raise ValueError(
            f"{op}: time_axis_name must be an axis of a shard_map or pmap, {around}, got {name!r}. "
            "Under plain jit, leave it out."
        )


def identity(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """The M of this shape that changes nothing."""
    return jnp.broadcast_to(jnp.ones(1, dtype) if shape[-1] == 1 else jnp.eye(shape[-1], dtype=dtype), shape)


def mapped(M: jax.Array, x: jax.Array) -> jax.Array:
    """M x. After a reset M is 0, which must end a NaN too."""
    reset = M == 0 if M.shape[-1] == 1 else (M == 0).all((-2, -1), keepdims=True)
    x = jnp.where(reset & ~jnp.isfinite(x), 0, x)
    return M * x if M.shape[-1] == 1 else jnp.matmul(M, x, precision=jax.lax.Precision.HIGHEST)


def incoming(M: jax.Array, N: jax.Array, name: str, reverse: bool = False) -> jax.Array:
    """What the earlier devices' maps, or in reverse the later ones', make of a state of zeros.

    Each round doubles how many maps a device has composed, so D devices take about log2(D) rounds.
    """
    devices = range(jax.lax.axis_size(name))[:: -1 if reverse else 1]
    if len(devices) == 1:
        return jnp.zeros_like(N)

    def received(x: jax.Array, distance: int) -> jax.Array:
        return jax.lax.ppermute(x, name, list(zip(devices, devices[distance:], strict=False)))

    rounds = (len(devices) - 2).bit_length()
    for n in range(rounds):
        N += mapped(M, received(N, 2**n))
        if n + 1 < rounds:
            M = mapped(M, received(M, 2**n))
    return received(N, 1)


def token_before(x: jax.Array, mask: jax.Array | None, first: jax.Array, name: str) -> jax.Array:
    """The last unmasked token of x [..., T, C] on the earlier devices, or else `first`."""
    if mask is None:
        found, last = jnp.ones_like(x[..., 0, :1], bool), x[..., -1, :]
    else:
        place = jnp.where(mask, jnp.arange(mask.shape[-1]), 0).max(-1)[..., None, None]
        found, last = mask.any(-1, keepdims=True), jnp.take_along_axis(x, place, -2)[..., 0, :]
    first = on_first_device(first, name)
    return first + incoming((~found).astype(first.dtype), jnp.where(found, last.astype(first.dtype), first), name)


def on_first_device(state: jax.Array, name: str) -> jax.Array:
    return jnp.where(jax.lax.axis_index(name) == 0, state, 0)


def from_last_device(state: jax.Array, name: str) -> jax.Array:
    return jax.lax.psum(jnp.where(jax.lax.axis_index(name) == jax.lax.axis_size(name) - 1, state, 0), name)
