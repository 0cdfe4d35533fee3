"""Checks on arguments. Each error names the op, the argument, what was expected and what came."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxlin.kernels.recurrences import Recurrence

_KINDS: dict[str, tuple[tuple[DTypeLike, ...], str]] = {
    "float": ((jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64), "bfloat16, float16 or float32"),
    "bool": ((jnp.bool_,), "bool"),
    "int": ((jnp.integer,), "of an integer dtype"),
}


def array(op: str, name: str, x: ArrayLike, kind: str) -> jax.Array:
    """x as a JAX array of a "float", "bool" or "int" dtype."""
    if not isinstance(x, ArrayLike) and not hasattr(x, "__jax_array__"):
        raise TypeError(f"{op}: {name} must be a JAX or NumPy array, got {type(x).__name__}. Use jnp.asarray.")
    if kind == "int" and isinstance(x, int | np.ndarray | np.integer):
        _fits(op, name, np.asarray(x))
    x = jnp.asarray(x)
    dtypes, expected = _KINDS[kind]
    if not any(jnp.issubdtype(x.dtype, dtype) for dtype in dtypes):
        raise TypeError(f"{op}: {name} must be {expected}, got {x.dtype}. Convert it with .astype.")
    return x


def _fits(op: str, name: str, x: np.ndarray) -> None:
    """JAX would drop the upper half of 64-bit integers, and so make different ids equal."""
    if x.dtype.kind in "iu" and x.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        if beyond := [n for n in (int(x.min()), int(x.max())) if not limits.min <= n <= limits.max]:
            raise ValueError(
                f"{op}: {name} must fit {limits.dtype}, got {beyond[0]}. Number the documents from 0, or set "
                "jax_enable_x64."
            )


def sequences(recurrence: Recurrence, **given: ArrayLike) -> dict[str, jax.Array]:
    """Check the arrays against their declared axes. `k` decides the sizes, then `v`."""
    op, declared = recurrence.name, recurrence.sequences
    arrays = {name: array(op, name, given[name], "float") for name in declared}
    lead, sizes = arrays["k"].shape[:-3], dict[str, int]()
    for name in dict.fromkeys(["k", "v", *declared]):
        axes, shape = "T" + declared[name], arrays[name].shape
        if len(shape) == len(lead) + len(axes):
            sizes = dict(zip(axes, shape[len(lead) :], strict=True)) | sizes
        wanted = (*lead, *(sizes.get(axis, axis) for axis in axes))
        if shape != wanted:
            expected = f"[..., {', '.join(axes)}]" + (f" = {wanted}".replace("'", "") if sizes else "")
            swapped = shape == (*lead, wanted[len(lead) + 1], wanted[len(lead)], *wanted[len(lead) + 2 :])
            hint = "Time comes before heads." if swapped else "k and v give the sizes."
            hint = hint if sizes else "Split its channels into heads."
            raise ValueError(f"{op}: {name} must have shape {expected}, got {shape}. {hint}")
    if "G" in sizes and (sizes["H"] % sizes["G"] if sizes["G"] else sizes["H"]):
        raise ValueError(f"{op}: k's heads must divide v's {sizes['H']}, got {sizes['G']}. Several heads share a key.")
    return arrays


def broadcast(op: str, name: str, x: jax.Array, lead: tuple[int, ...], **axes: int) -> jax.Array:
    """x with the named trailing axes exactly, broadcast over the leading ones."""
    tail = tuple(axes.values())
    own_lead = x.shape[: max(x.ndim - len(tail), 0)]
    fits = len(own_lead) <= len(lead) and all(n in (1, m) for n, m in zip(own_lead[::-1], lead[::-1], strict=False))
    if x.shape[len(own_lead) :] != tail or not fits:
        transposed = len(tail) > 1 and tail[-1] != tail[-2] and x.shape[-2:] == (tail[-1], tail[-2])
        hint = "Swap its last two axes." if transposed else "Only its leading axes broadcast."
        raise ValueError(
            f"{op}: {name} must have shape [{', '.join(['...', *axes])}] = {lead + tail}, got {x.shape}. {hint}"
        )
    return jnp.broadcast_to(x, lead + tail)


def parameter(op: str, name: str, x: ArrayLike, **axes: int) -> jax.Array:
    """A floating array with exactly the named axes."""
    x = array(op, name, x, "float")
    if x.shape != tuple(axes.values()):
        expected = f"[{', '.join(axes)}] = {tuple(axes.values())}"
        raise ValueError(f"{op}: {name} must have shape {expected}, got {x.shape}. Use vmap for one in each row.")
    return x


def scalar(op: str, name: str, x: ArrayLike) -> None:
    if not isinstance(x, ArrayLike) or jnp.iscomplexobj(x):
        raise TypeError(f"{op}: {name} must be a real number, got {x!r}.")
    if np.ndim(x):
        raise ValueError(f"{op}: {name} must be a scalar, got shape {np.shape(x)}. Multiply the output by it instead.")
