"""A step of `generate` on the fused kernels of kernels/decoding.py, for the models and the places that they suit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlin import device
from jaxlin.kernels.plans import Arrays
from jaxlin.layers import State, parts, rwkv7
from jaxlin.layers.parts import Parameters
from jaxlin.models import architecture, stack
from jaxlin.ops import options

WIDEST_HEAD, WIDEST_MODEL = 128, 16384  # a program holds a head's state, or a token's channels
FIELDS = "att_token", "recurrence", "ffn_token"


def suits(settings: stack.Settings, p: Parameters, state: Any) -> bool:
    """The kernels take whole matrices, so all must be on one device."""
    arrays = jax.tree.leaves((p, state))
    maybe_split = (
        isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.sharding.num_devices > 1) for x in arrays
    )
    if settings.kind is not rwkv7 or settings.mesh is not None or (jax.device_count() > 1 and any(maybe_split)):
        return False
    H, N = p[f"blocks.0.{rwkv7.HEADS}"].shape
    fits = N <= WIDEST_HEAD and H * N <= WIDEST_MODEL and settings.dtype in (jnp.bfloat16, jnp.float32)
    on_kernels = (settings.implementation or device.default_implementation()) not in device.IN_JAX
    return fits and on_kernels and state.hidden.size > 0 and not any(".lora_" in name for name in p)


def run(settings: stack.Settings, *arrays: Any) -> tuple[jax.Array, tuple[State, ...]]:
    """`stack.run` for one token, from states that have all their fields."""
    fused = jax.custom_batching.custom_vmap(functools.partial(_fused, settings))

    @fused.def_vmap
    def _(size: int, mapped: list[Any], *arrays: Any) -> Any:
        axes = jax.tree.map(lambda each: 0 if each else None, tuple(mapped))
        found = jax.vmap(functools.partial(stack.run, settings), axes, axis_size=size)(*arrays)
        return found, jax.tree.map(lambda _: True, found)

    return fused(*arrays)


def _fused(
    settings: stack.Settings, p: Parameters, x: jax.Array, states: tuple[State, ...], packing: dict[str, jax.Array]
) -> tuple[jax.Array, tuple[State, ...]]:
    lead = x.ndim - 2
    implementation = options.implementation(settings.subject, settings.implementation, {"x": x}, None)
    target = options.target(settings.subject, implementation, None)

    def rows(y: jax.Array) -> jax.Array:
        return y.reshape(-1, *y.shape[lead:])

    carry = {"x": rows(parts.layer_norm(p, "blocks.0.ln0", x, {"implementation": "xla"})[0][..., 0, :])}
    live, finals = {"live": rows(packing["mask"]).astype(jnp.int32)} if packing else {}, []
    for n, state in enumerate(states):
        given = {name: rows(getattr(state, name)) for name in FIELDS}
        found = _block(target, architecture.block(p, n) | carry | live | given)
        carry = {name: found[name] for name in ("x", "change", "v_first")}
        finals.append(state._replace(**{name: found[name].reshape(getattr(state, name).shape) for name in FIELDS}))
    return (carry["x"] + carry["change"]).reshape(x.shape), tuple(finals)


@functools.partial(jax.jit, static_argnums=0)  # so that blocks of one shape are traced and lowered once
def _block(target: device.Target, arrays: Arrays) -> Arrays:
    # Only now: Triton is slow to import, and exists only on Linux.
    from jaxlin.kernels import decoding
    from jaxlin.triton.compiling import Together
    from jaxlin.triton.launch import execute

    arrays = {
        name: y.astype(arrays["x"].dtype) if architecture.is_matrix(name, y.shape) else y for name, y in arrays.items()
    }
    found = execute(decoding.plan(arrays), arrays, target, Together(), "block")
    return {name: found[name] for name in ("x", "change", "v_first", *FIELDS)}
