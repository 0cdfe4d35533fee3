"""Context parallelism: a sequence whose time axis is split over the devices of a mesh axis.

Each device's tokens map the state that enters them to M S + N. Devices exchange only these maps. M is [..., K, K], or
one column if it is diagonal.
"""

import jax
import jax.numpy as jnp


def check(op: str, name: str | None) -> None:
    names = jax.sharding.get_abstract_mesh().manual_axes
    if name is not None and name not in names:
        around = f"one of {tuple(names)}" if names else "but there is none around this call"
        raise ValueError(
            f"{op}: time_axis_name must be an axis of a shard_map or pmap, {around}, got {name!r}. "
            "Under plain jit, leave it out."
        )


def mapped(M: jax.Array, x: jax.Array) -> jax.Array:
    """M x. After a reset M is 0, which must end a NaN too."""
    reset = M == 0 if M.shape[-1] == 1 else (M == 0).all((-2, -1), keepdims=True)
    x = jnp.where(reset & ~jnp.isfinite(x), 0, x)
    return M * x if M.shape[-1] == 1 else jnp.matmul(M, x, precision=jax.lax.Precision.HIGHEST)


def entering(M: jax.Array, N: jax.Array, own: jax.Array | None, name: str, reverse: bool = False) -> jax.Array:
    """The state that enters this device's tokens, or in reverse the gradient of the one that leaves them.

    `own` is the state that the sequence starts from, `on_first_device`, and N what this device's tokens make of it.
    Each round doubles how many maps a device has composed, so D devices take about log2(D) rounds.
    """
    devices = range(jax.lax.axis_size(name))[:: -1 if reverse else 1]
    if len(devices) == 1:
        return jnp.zeros_like(N) if own is None else own

    def received(x: jax.Array, distance: int) -> jax.Array:
        return jax.lax.ppermute(x, name, list(zip(devices, devices[distance:], strict=False)))

    rounds = (len(devices) - 2).bit_length()
    for n in range(rounds):
        N += mapped(M, received(N, 2**n))
        if n + 1 < rounds:
            M = mapped(M, received(M, 2**n))
    return received(N, 1) if own is None else own + received(N, 1)


def token_before(x: jax.Array, mask: jax.Array | None, first: jax.Array, name: str) -> jax.Array:
    """The last unmasked token of x [..., T, C] on the earlier devices, or else `first`."""
    if mask is None:
        found, last = jnp.ones_like(x[..., 0, :1], bool), x[..., -1, :]
    else:
        place = jnp.where(mask, jnp.arange(mask.shape[-1]), 0).max(-1)[..., None, None]
        found, last = mask.any(-1, keepdims=True), jnp.take_along_axis(x, place, -2)[..., 0, :]
    first = on_first_device(first, name)
    return entering((~found).astype(first.dtype), jnp.where(found, last.astype(first.dtype), first), first, name)


def on_first_device(state: jax.Array, name: str) -> jax.Array:
    return jnp.where(jax.lax.axis_index(name) == 0, state, 0)


def from_last_device(state: jax.Array, name: str) -> jax.Array:
    return jax.lax.psum(jnp.where(jax.lax.axis_index(name) == jax.lax.axis_size(name) - 1, state, 0), name)
