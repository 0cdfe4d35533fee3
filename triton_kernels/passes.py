"""The plans of a recurrence's two passes. examples/pytorch.py runs them without JAX.

    forward:   the inputs, initial_state, resets, mask               ->  out, final_state, saved_...
    backward:  the inputs, resets, mask, saved_..., dout, dfinal_state  ->  d<input>, dinitial_state

Every array has one leading axis, the batch, parameters included. States are float32. `resets` and `mask` are bool
[batch, T], both or neither, and a masked token is never a reset. With the `tokens` and `borders` of documents.py too,
states are [batch, N, H, K, V].
"""

import dataclasses
from typing import Protocol

from . import chain, retention_plans, rwkv_plans, step
from .arrays import zero_if_reset_first
from .hopper import rwkv6_plans, rwkv7_plans, rwkv7_wide_plans
from .plans import GPU, Arrays, Compute, Job, Plan, dtype_name
from .recurrences import Recurrence
from .stretches import UNIT

MAX_SIZE = 2**32  # below this, programs and saved states can be counted in 32 bits


class Kernels(Protocol):
    """A module of plans. Both passes take each stretch's state, or its gradient, from `first` to `last`."""

    def suits(self, job: Job) -> bool: ...

    def count_stretches(self, job: Job) -> int: ...

    def summary(self, job: Job, reverse: bool) -> Plan:
        """Each stretch's `M` and `N`: see stretches.py."""

    def forward(self, job: Job, save: bool) -> Plan: ...

    def backward(self, job: Job) -> Plan: ...


KERNELS: tuple[Kernels, ...] = rwkv7_plans, rwkv7_wide_plans, rwkv6_plans, rwkv_plans, retention_plans  # fastest first


def describe(recurrence: Recurrence, arrays: Arrays, gpu: GPU, has_state: bool, across_devices: bool = False) -> Job:
    """The job for arrays of these shapes and dtypes."""
    (batch, T, H, V), K, packed = arrays["v"].shape, arrays["k"].shape[-1], arrays.get("mask") is not None
    places, borders = arrays["mask"].shape[1] if packed else T, arrays.get("borders")
    if (size := batch * H * max(places, UNIT.value)) >= MAX_SIZE:
        raise ValueError(
            f"{recurrence.name}: the kernels need rows * H * max(T, {UNIT.value}) < {MAX_SIZE} on a device, got "
            f"{size}. The rows include those of vmap. Split them over several calls."
        )
    dtypes = {name: dtype_name(arrays[name]) for name in recurrence.sequences}
    flags = packed, has_state or across_devices, across_devices
    job = Job(recurrence, gpu, batch, T, H, K, V, dtypes, *flags, places, borders is not None)
    stretches = _kernels(job).count_stretches(job) if borders is None else borders.shape[1]
    return dataclasses.replace(job, stretches=stretches)


def forward(job: Job, save: bool) -> Plan:
    """`save` leaves what the backward pass needs."""
    if not (save or job.across_devices or job.documents) and job.T <= step.MOST_TOKENS:
        return step.plan(job)
    kernels, resets = _kernels(job), job.packed and not job.documents
    return [
        *[Compute("initial_state", zero_if_reset_first, ("initial_state", "resets", "mask"))] * resets,
        *chain.entering(job, kernels.summary(job, False), "initial_state", "first", False, job.across_devices),
        *kernels.forward(job, save),
        _ends(job, "final_state", -1),
    ]


def backward(job: Job) -> Plan:
    kernels = _kernels(job)
    return [
        *chain.entering(job, kernels.summary(job, True), "dfinal_state", "first", True, job.across_devices),
        *kernels.backward(job),
        _ends(job, "dinitial_state", 0),
    ]


def _ends(job: Job, name: str, stretch: int) -> Compute:
    """Where a pass ends: in this stretch, or in each document."""
    return Compute(name, lambda xp, last: xp.swapaxes(last, 1, 2) if job.documents else last[:, :, stretch], ("last",))


def _kernels(job: Job) -> Kernels:
    return next(each for each in KERNELS if each.suits(job))
