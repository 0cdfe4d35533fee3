"""The kernels as a back end: each op's plans, made a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxlin import documents
from jaxlin.device import Target
from jaxlin.kernels import passes, token_shift_plans
from jaxlin.kernels.plans import Arrays, Job
from jaxlin.kernels.recurrences import Recurrence
from jaxlin.kernels.tokenwise import Formula
from jaxlin.packing import Packing
from jaxlin.triton.transforms import Op, apply

STATES = "initial_state", "final_state", "saved_state"


def recurrence(
    declared: Recurrence, inputs: Arrays, state: jax.Array | None, packing: Packing | None, *, target: Target
) -> tuple[jax.Array, jax.Array]:
    inputs, gpu, has_state = dict(inputs), target.gpu, state is not None
    across_devices = target.time_axis_name is not None and jax.lax.axis_size(target.time_axis_name) > 1
    if declared.decay == "constant":  # XLA folds this choice where both are constants. A stack would cost a launch
        log_gamma, scale = (inputs.pop(name)[..., None] for name in ("log_gamma", "scale"))
        inputs["constants"] = jnp.where(np.tile([True, False], scale.shape), log_gamma, scale)

    def job(arrays: Arrays) -> Job:
        return passes.describe(declared, arrays, gpu, has_state, across_devices)

    op = Op(
        lambda arrays, save: passes.forward(job(arrays), save),
        lambda arrays: passes.backward(job(arrays)),
        ("out",),
        "v",
        dict.fromkeys(STATES, -3),
    )
    places = (
        None if packing is None or packing.cu_seqlens is None else documents.places(packing.cu_seqlens, packing.mask)
    )
    (out,), state = apply(op, inputs, state, places or packing, target)
    return out, state


def token_shift_mix(
    inputs: Arrays, state: jax.Array, packing: Packing | None, *, target: Target
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    outputs = tuple(f"out{m}" for m in range(inputs["mix"].shape[-2]))
    op = Op(token_shift_plans.forward, token_shift_plans.backward, outputs, "x", {}, heads=-1)
    return apply(op, inputs, state, packing, target)


def tokenwise(
    name: str, results: int, sequences: tuple[jax.Array, ...], parameters: tuple[jax.Array, ...], target: Target
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The results, and the first sequence."""
    counts = {"sequence": len(sequences), "parameter": len(parameters), "out": results}
    formula = Formula(name, *(tuple(f"{kind}{n}" for n in range(count)) for kind, count in counts.items()))
    inputs = dict(zip(formula.sequences + formula.parameters, sequences + parameters, strict=True))
    op = Op(formula.forward, formula.backward, formula.results, "sequence0", {}, checkpoint_name=f"jaxlin.{name}")
    return apply(op, inputs, None, None, target)
