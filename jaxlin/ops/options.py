"""The options that all ops share, settled at the entrance."""

import typing
from collections.abc import Iterable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxlin import device, time_axis
from jaxlin.device import IN_JAX
from jaxlin.kernels.plans import GPU
from jaxlin.ops import checks

Implementation = Literal["triton", "triton_portable", "interpret", "xla", "reference"]

MAX_T = 2**30  # the kernels count tokens in 32 bits


def given(
    op: str,
    initial_state: ArrayLike | None,
    resets: ArrayLike | None,
    segment_ids: ArrayLike | None,
    mask: ArrayLike | None,
    initial_segment_id: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
) -> dict[str, jax.Array]:
    """The array options that are not None, by name."""
    if resets is not None and segment_ids is not None:
        raise ValueError(f"{op}: expected at most one of resets and segment_ids, got both. Either marks documents.")
    if initial_segment_id is not None and segment_ids is None:
        raise ValueError(f"{op}: expected segment_ids beside initial_segment_id, got None. Pass both or neither.")
    if cu_seqlens is not None and (resets is not None or segment_ids is not None):
        raise ValueError(f"{op}: expected cu_seqlens without resets and segment_ids, got both. Each marks documents.")
    arrays = {
        "initial_state": (initial_state, "float"),
        "resets": (resets, "bool"),
        "segment_ids": (segment_ids, "int"),
        "initial_segment_id": (_typed_like(initial_segment_id, segment_ids), "int"),
        "mask": (mask, "bool"),
        "cu_seqlens": (cu_seqlens, "int"),
    }
    options = {name: checks.array(op, name, x, kind) for name, (x, kind) in arrays.items() if x is not None}
    if initial_state is not None:
        check_document_is_known(op, options)
    return options


def _typed_like(n: ArrayLike | None, ids: ArrayLike | None) -> ArrayLike | None:
    """A Python int has no dtype, and the default one cannot hold every uint32."""
    unsigned = getattr(ids, "dtype", None) in (np.uint32, np.uint64)
    return np.uint32(n) if type(n) is int and unsigned and 0 <= n < 2**32 else n


def check_document_is_known(op: str, options: dict[str, jax.Array]) -> None:
    """For a call that goes on from a state."""
    if "segment_ids" in options and "initial_segment_id" not in options:
        raise ValueError(
            f"{op}: expected initial_segment_id beside segment_ids and initial_state, got None. Pass the id of the "
            "last unmasked token that the state saw or, if the state starts this call's first document, that one's id."
        )


def check_borders(op: str, cu_seqlens: ArrayLike | None, T: int, time_axis_name: str | None) -> None:
    """After `given`. Values are checked only where they are known while tracing."""
    if cu_seqlens is None:
        return
    if time_axis_name is not None:
        raise ValueError(f"{op}: expected cu_seqlens without time_axis_name, got both. Use segment_ids there.")
    if np.ndim(cu_seqlens) == 0 or np.shape(cu_seqlens)[-1] < 2:
        raise ValueError(f"{op}: cu_seqlens must have shape [..., N + 1] for N >= 1, got {np.shape(cu_seqlens)}.")
    if not isinstance(cu_seqlens, jax.core.Tracer):
        borders = np.asarray(cu_seqlens, np.int64)
        if (np.diff(borders, prepend=0, append=T) < 0).any():
            raise ValueError(
                f"{op}: cu_seqlens must rise from 0 or more to at most T = {T}, got {borders}. They are the borders "
                "between documents, not their lengths."
            )


def state_lead(options: dict[str, jax.Array], tokens: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of a state, for tokens of the shape [..., T]."""
    return (*tokens[:-1], options["cu_seqlens"].shape[-1] - 1) if "cu_seqlens" in options else tokens[:-1]


def state(
    op: str, name: str, x: jax.Array, options: dict[str, jax.Array], tokens: tuple[int, ...], **axes: int
) -> jax.Array:
    """A state with these last axes, and all its leading ones."""
    lead = state_lead(options, tokens)
    if "cu_seqlens" in options and len(axes) < x.ndim != len(lead) + len(axes):  # its rows could pass for documents
        raise ValueError(
            f"{op}: with cu_seqlens, {name} must have shape [{', '.join(['...', 'N', *axes])}] = "
            f"{(*lead, *axes.values())}, or no leading axes, got {x.shape}."
        )
    return checks.broadcast(op, name, x, lead, **axes)


def broadcast(op: str, options: dict[str, jax.Array], tokens: tuple[int, ...], **axes: int) -> dict[str, jax.Array]:
    """The options for tokens of the shape [..., T], with all its leading axes. A state has `axes` after them."""

    def whole(name: str, x: jax.Array) -> jax.Array:
        if name == "initial_state":
            return state(op, name, x, options, tokens, **axes)
        tails = {"initial_segment_id": {}, "cu_seqlens": {"N + 1": x.shape[-1] if x.ndim else 0}}
        return checks.broadcast(op, name, x, tokens[:-1], **tails.get(name, {"T": tokens[-1]}))

    return {name: whole(name, x) for name, x in options.items()}


def state_axes(options: dict[str, jax.Array], own: str = "") -> str:
    return "..." + "N" * ("cu_seqlens" in options) + own


def axes(options: dict[str, jax.Array], state: str = "") -> dict[str, str]:
    """The options' axes, as `sharding.on_shards` takes them."""
    others = {"initial_state": state_axes(options, state), "initial_segment_id": "...", "cu_seqlens": "...N"}
    return {name: others.get(name, "...T") for name in options}


def state_dtype(inputs: Iterable[jax.Array]) -> DTypeLike:
    return jnp.float64 if any(x.dtype == jnp.float64 for x in inputs) else jnp.float32


def target(op: str, implementation: Implementation, time_axis_name: str | None) -> device.Target:
    capability = device.NO_GPU if implementation == "interpret" else device.compute_capability()
    time_axis.check(op, time_axis_name)
    gpu = GPU(capability, device.multiprocessors(), implementation != "triton")
    return device.Target(implementation, gpu, time_axis_name)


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
        known = ", ".join(str(n / 10) for n in device.PTX_VERSIONS)
        raise ValueError(
            f'{op}: implementation="{name}" needs an NVIDIA GPU of a compute capability among {known}, got '
            f'{device.default_device().device_kind}. Use implementation="xla", or "interpret" to debug the kernels.'
        )
    return name
