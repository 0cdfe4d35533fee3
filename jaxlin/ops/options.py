"""The options that all ops share, settled at the entrance."""

import functools
import importlib
import typing
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlin import device, reference
from jaxlin.ops import checks
from jaxlin.packing import Packing, pack, zero_if_reset_first, zero_masked

Implementation = Literal["triton", "triton_portable", "interpret", "xla", "reference"]
IN_JAX = ("xla", "reference")

MAX_T = 2**30  # the kernels count tokens in 32 bits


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


def settle(
    op: str, options: dict[str, jax.Array], tokens: tuple[int, ...], dtype: DTypeLike, **axes: int
) -> tuple[jax.Array, Packing | None]:
    """The initial state [..., *axes] and the packing, for tokens of the shape [..., T]."""
    lead, T = tokens[:-1], tokens[-1]
    packing = pack(**{n: checks.broadcast(op, n, x, lead, T=T) for n, x in options.items() if n != "initial_state"})
    if "initial_state" not in options:
        return jnp.zeros((*lead, *axes.values()), dtype), packing
    state = checks.broadcast(op, "initial_state", options["initial_state"].astype(dtype), lead, **axes)
    return zero_if_reset_first(state, packing), packing


def state_dtype(inputs: Iterable[jax.Array]) -> DTypeLike:
    return jnp.float64 if any(x.dtype == jnp.float64 for x in inputs) else jnp.float32


def backend(op: str, implementation: Implementation, compute_capability: int, has_state: bool) -> Callable[..., Any]:
    """The function of (inputs, state, packing) that runs this op. Unless `has_state`, the state is zeros."""
    if implementation in IN_JAX:
        module = reference if implementation == "reference" else importlib.import_module(f"jaxlin.xla.{op}")
        return functools.partial(_with_masked_outputs, getattr(module, op))
    # Imported only now, since Triton is slow to import and exists only on Linux.
    kernels = getattr(importlib.import_module(f"jaxlin.triton.{op}"), op)
    target = device.NO_GPU if implementation == "interpret" else compute_capability
    return lambda inputs, state, packing: kernels(inputs, state if has_state else None, packing, implementation, target)


def _with_masked_outputs(
    function: Callable[..., Any], inputs: tuple[jax.Array, ...], state: jax.Array, packing: Packing | None
) -> tuple[Any, jax.Array]:
    """Zero the masked tokens' outputs, and so their cotangents, which may be NaN. The kernels do both themselves."""
    out, state = function(inputs, state, packing)
    return jax.tree.map(lambda x: zero_masked(x, packing), out), state


def implementation(
    op: str, name: Implementation | None, inputs: dict[str, jax.Array], too_large: str | None
) -> Implementation:
    """The implementation to run. One that was named either can run these inputs here or raises.

    `too_large` says which limit of the kernels the inputs pass, if any.
    """
    float64 = [each for each, x in inputs.items() if x.dtype == jnp.float64]
    problem = f"bfloat16, float16 or float32, got {float64[0]} in float64" if float64 else too_large
    names = typing.get_args(Implementation)
    if name is not None and name not in names:
        raise ValueError(f"{op}: implementation must be None or one of {names}, got {name!r}.")
    if name is None:
        return "xla" if problem else device.default_implementation()
    if name in IN_JAX:
        return name
    if problem:
        raise ValueError(f'{op}: implementation="{name}" needs {problem}. Use implementation="xla".')
    if name != "interpret" and device.default_implementation() != "triton":
        raise ValueError(
            f'{op}: implementation="{name}" needs an NVIDIA GPU of compute capability 8.0 or later, got '
            f'{device.default_device().device_kind}. Use implementation="xla", or "interpret" to debug the kernels.'
        )
    return name
