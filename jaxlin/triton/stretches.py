"""The passes of a recurrence, over stretches of time that run side by side, on one GPU and across devices.

Summarise each stretch as a map of states, chain the maps, then run each stretch from its own state.
kernels/stretches.py defines the maps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin import device, time_axis
from jaxlin.kernels.chain import chain
from jaxlin.kernels.stretches import UNIT
from jaxlin.packing import Packing, zero_if_reset_first
from jaxlin.triton import step, transforms
from jaxlin.triton.launch import launch
from jaxlin.triton.transforms import Arrays, State

FEWEST = 4  # stretches: with fewer, the summaries cost about what they save
MAX_SIZE = 2**32  # below this, programs and saved states can be counted in 32 bits


class Job(NamedTuple):
    """What every kernel of a recurrence is launched on."""

    compute_capability: int
    inputs: Arrays  # the first is [batch, T, H, K]
    V: int
    packing: Packing | None
    stretches: int = 1  # vmap can change this, so the structure of what a pass returns must not depend on it
    from_zeros: bool = False  # whether the first stretch is known to start from zeros
    across_devices: bool = False  # if not, nothing reads the map of the stretch that a pass ends in

    @property
    def K(self) -> int:
        return self.inputs[0].shape[-1]

    @property
    def T(self) -> int:
        return self.inputs[0].shape[1]

    @property
    def heads(self) -> int:
        """Of all rows."""
        return self.inputs[0].shape[0] * self.inputs[0].shape[2]

    def states(self, width: int | None = None) -> ShapeDtypeStruct:
        """A state for each stretch, or its like of another width."""
        batch, _, H, K = self.inputs[0].shape
        return ShapeDtypeStruct((batch, H, self.stretches, K, width or self.V), jnp.float32)


class Recurrence(Protocol):
    """A recurrence's kernels. States have an axis of stretches, and None stands for zeros."""

    def count_stretches(self, job: Job) -> int:
        """Into how many to cut time."""

    def summarise(self, job: Job, dout: jax.Array | None, saved: Any) -> tuple[jax.Array, jax.Array]:
        """Each stretch's M and N. Given `dout` and what `forward` saved, those of the state's gradient."""

    def forward(self, job: Job, states: State, save: bool) -> tuple[jax.Array, jax.Array, Any]:
        """The output, the states after the stretches and, if `save`, arrays [batch, ..., H, n] for `backward`."""

    def backward(self, job: Job, saved: Any, dout: jax.Array, dstates: State) -> tuple[Arrays, State]:
        """The gradients of the inputs, and of the states before the stretches."""


def apply(
    kernels: Recurrence, inputs: dict[str, jax.Array], state: State, packing: Packing | None, target: device.Target
) -> tuple[jax.Array, jax.Array]:
    """Run a recurrence on inputs that have the names of kernels/step.py."""
    return transforms.apply(Passes(kernels, tuple(inputs), target), tuple(inputs.values()), state, packing, target)


def whole_parts(T: int, wanted: int) -> int:
    """How many parts of whole units time falls into, up to so many. None of them is empty."""
    units = triton.cdiv(T, UNIT.value)
    return triton.cdiv(units, triton.cdiv(units, wanted))


def count(warps: int, T: int, fewest: int = FEWEST) -> int:
    """How many stretches, each walked by so many warps, fill the GPU. A multiprocessor holds eight."""
    wanted = min(8 * device.multiprocessors() // warps, triton.cdiv(T, UNIT.value))
    return 1 if wanted < fewest else whole_parts(T, wanted)


@dataclasses.dataclass(frozen=True)
class Passes:
    kernels: Recurrence
    names: tuple[str, ...]
    target: device.Target

    def forward(
        self, inputs: Arrays, state: State, packing: Packing | None, *, save: bool
    ) -> tuple[jax.Array, jax.Array, Any]:
        job, axis = self._job(inputs, packing), self._axis()
        if not save and axis is None and inputs[0].shape[1] <= step.MOST_TOKENS:
            return *step.step(dict(zip(self.names, inputs, strict=True)), state, packing, job.compute_capability), ()
        state = None if state is None else zero_if_reset_first(state, packing)
        job = job._replace(from_zeros=state is None and axis is None)
        out, states, saved = self.kernels.forward(job, entering(self.kernels, job, state, axis), save)
        return out, states[:, :, -1], saved

    def backward(
        self, inputs: Arrays, packing: Packing | None, saved: Any, dout: jax.Array, dstate: State
    ) -> tuple[Arrays, State]:
        job = self._job(inputs, packing)
        dstates = entering(self.kernels, job, dstate, self._axis(), dout, saved)
        gradients, dstates = self.kernels.backward(job, saved, dout, dstates)
        return gradients, None if dstates is None else dstates[:, :, 0]

    def _axis(self) -> str | None:
        """The mesh axis to exchange states along, if it has more than one device."""
        name = self.target.time_axis_name
        return None if name is None or jax.lax.axis_size(name) == 1 else name

    def _job(self, inputs: Arrays, packing: Packing | None) -> Job:
        job = Job(self.target.compute_capability, inputs, inputs[self.names.index("v")].shape[-1], packing)
        if (size := job.heads * max(job.T, UNIT.value)) >= MAX_SIZE:
            raise ValueError(
                f"jaxlin: the kernels need rows * H * max(T, {UNIT.value}) < {MAX_SIZE} on a device, got {size}. "
                "The rows include those of vmap. Split them over several calls."
            )
        return job._replace(stretches=self.kernels.count_stretches(job), across_devices=self._axis() is not None)


def entering(
    kernels: Recurrence, job: Job, first: State, axis: str | None, dout: jax.Array | None = None, saved: Any = None
) -> State:
    """The state that enters each stretch. Given `dout`, the gradient of the state that leaves it."""
    if job.stretches == 1 and axis is None:
        return None if first is None else first[:, :, None]
    (M, N), reverse = kernels.summarise(job, dout, saved), dout is not None
    if axis is not None:
        identity = time_axis.identity(M.shape[:2] + M.shape[3:], M.dtype)
        whole = _chain(job, M, None, identity, reverse)[1], _chain(job, M, N, first, reverse)[1]
        arriving = time_axis.incoming(*whole, axis, reverse)
        first = arriving if first is None else first + arriving
    return _chain(job, M, N, first, reverse)[0]


def walked(
    walk: Callable[[Job, jax.Array, jax.Array], jax.Array], job: Job, no_values: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """M and N from the states that a walk ends in: M's starts from the identity, with no values."""
    square = job._replace(V=job.K)
    identity, zeros = time_axis.identity(square.states().shape, jnp.float32), jnp.zeros(job.states().shape, jnp.float32)
    return walk(square, no_values, identity), walk(job, values, zeros)


def _chain(job: Job, M: jax.Array, N: State, first: State, reverse: bool) -> tuple[jax.Array, jax.Array]:
    """The states that enter the stretches, and the one that leaves the last."""
    states = job.states(M.shape[-1] if N is None else None)
    batch, H, stretches, K, V = states.shape
    reads = {"maps_ptr": M, "added_ptr": N, "first_ptr": first}
    writes = {"entering_ptr": states, "last_ptr": ShapeDtypeStruct((batch, H, K, V), states.dtype)}
    block_k, block_v = max(16, triton.next_power_of_2(K)), 16
    sizes = {"K": K, "V": V, "BLOCK_K": block_k, "BLOCK_V": block_v}
    sizes["PIECE"] = 0 if M.shape[-1] == 1 else min(block_k, 4096 // block_k)
    grid = (batch * H * triton.cdiv(V, block_v),)
    written = launch(chain, job.compute_capability, grid, reads, writes, stretches=stretches, REVERSE=reverse, **sizes)
    return written["entering_ptr"], written["last_ptr"]
