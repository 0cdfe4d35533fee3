"""From a target to the function that runs an op there."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxlin import documents, reference, xla
from jaxlin.device import Target
from jaxlin.kernels.arrays import zero_if_reset_first
from jaxlin.kernels.plans import Arrays
from jaxlin.kernels.recurrences import RECURRENCES, Recurrence
from jaxlin.ops import rewriting
from jaxlin.packing import Packing, zero_masked

# Of the inputs, the state and the packing. Only the kernels take None for a state of zeros.
type Backend = Callable[[Arrays, Any, Packing | None], tuple[Any, jax.Array]]


def recurrence(declared: Recurrence, target: Target) -> Backend:
    if declared not in RECURRENCES.values() and target.implementation != "reference":
        host = recurrence(rewriting.host(declared), target)
        return functools.partial(rewriting.through, host, declared, target.in_jax)
    if target.in_jax:
        form = xla.FORMS[declared] if target.implementation == "xla" else functools.partial(reference.scan, declared)
        return functools.partial(documents.scan, functools.partial(_masked, form), declared)
    from jaxlin.triton import ops  # only now: Triton is slow to import, and exists only on Linux

    return functools.partial(ops.recurrence, declared, target=target)


def token_shift_mix(target: Target) -> Backend:
    if target.in_jax:
        return functools.partial(_masked, (xla if target.implementation == "xla" else reference).token_shift_mix)
    from jaxlin.triton import ops

    return functools.partial(ops.token_shift_mix, target=target)


def savable[T](target: Target, results: T) -> T:
    """The results, under the name that a `jax.checkpoint` policy saves them by. The kernels name their own."""
    return jax.tree.map(lambda x: checkpoint_name(x, "jaxlin"), results) if target.in_jax else results


def _masked(form: Backend, inputs: Arrays, state: jax.Array, packing: Packing | None) -> tuple[Any, jax.Array]:
    """Zero the masked tokens' outputs, and so their cotangents, which may be NaN. The kernels do both themselves."""
    out, state = form(inputs, state if packing is None else zero_if_reset_first(jnp, state, *packing[:2]), packing)
    return jax.tree.map(lambda x: zero_masked(x, packing), out), state
