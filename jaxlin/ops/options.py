"""The options that all ops share, settled at the entrance."""

import typing
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxlin import device
from jaxlin.ops import checks
from jaxlin.packing import Packing, pack, zero_if_reset_first

Implementation = Literal["triton", "triton_portable", "interpret", "xla", "reference"]

MAX_K, MAX_V = 256, 512
MAX_T, MAX_CHANNELS = 2**30, 2**25  # the kernels count tokens, and elements within a chunk, in 32 bits


def given(
    op: str,
    initial_state: ArrayLike | None,
    resets: ArrayLike | None,
    segment_ids: ArrayLike | None,
    mask: ArrayLike | None,
) -> dict[str, jax.Array]:
    """The array options that are not None, by name."""
    if resets is not None and segment_ids is not None:
        raise ValueError(f"{op}: expected at most one of resets and segment_ids, got both. Either marks documents.")
    arrays = {
        "initial_state": (initial_state, "float"),
        "resets": (resets, "bool"),
        "segment_ids": (segment_ids, "int"),
        "mask": (mask, "bool"),
    }
    return {name: checks.array(op, name, x, kind) for name, (x, kind) in arrays.items() if x is not None}


def settle(op: str, inputs: dict[str, jax.Array], options: dict[str, jax.Array]) -> tuple[jax.Array, Packing | None]:
    """The initial state [..., H, K, V], in float32 unless an input is float64, and the packing."""
    lead, (T, H, K), V = inputs["k"].shape[:-3], inputs["k"].shape[-3:], inputs["v"].shape[-1]
    dtype = jnp.float64 if any(x.dtype == jnp.float64 for x in inputs.values()) else jnp.float32
    per_token = {
        name: checks.broadcast(op, name, x, lead, T=T) for name, x in options.items() if name != "initial_state"
    }
    packing = pack(**per_token)
    if "initial_state" not in options:
        return jnp.zeros((*lead, H, K, V), dtype), packing
    state = checks.broadcast(op, "initial_state", options["initial_state"].astype(dtype), lead, H=H, K=K, V=V)
    return zero_if_reset_first(state, packing), packing


def implementation(op: str, name: Implementation | None, inputs: dict[str, jax.Array]) -> Implementation:
    """The implementation to run. One that was named either can run these inputs here or raises."""
    names = typing.get_args(Implementation)
    if name is not None and name not in names:
        raise ValueError(f"{op}: implementation must be None or one of {names}, got {name!r}.")
    if name is None:
        return "xla" if _beyond_kernels(inputs) else device.default_implementation()
    if name in ("xla", "reference"):
        return name
    if problem := _beyond_kernels(inputs):
        raise ValueError(f'{op}: implementation="{name}" needs {problem}. Use implementation="xla".')
    if name != "interpret" and device.default_implementation() != "triton":
        raise ValueError(
            f'{op}: implementation="{name}" needs an NVIDIA GPU of compute capability 8.0 or later, got '
            f'{device.default_device().device_kind}. Use implementation="xla", or "interpret" to debug the kernels.'
        )
    return name


def _beyond_kernels(inputs: dict[str, jax.Array]) -> str | None:
    """What the Triton kernels need and these inputs lack."""
    for name, x in inputs.items():
        letter, most = ("V", MAX_V) if name == "v" else ("K", MAX_K)
        if x.shape[-1] > most:
            return f"{letter} <= {most}, got {name} with {letter} = {x.shape[-1]}"
        if x.dtype == jnp.float64:
            return f"bfloat16, float16 or float32, got {name} in float64"
    T, H, K = inputs["k"].shape[-3:]
    if (channels := H * max(K, inputs["v"].shape[-1])) >= MAX_CHANNELS:
        return f"H * max(K, V) < {MAX_CHANNELS}, got {channels}"
    return f"T < {MAX_T}, got {T}" if T >= MAX_T else None
