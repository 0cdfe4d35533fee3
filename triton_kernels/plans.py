"""Launch plans: what to launch, on which grid and on which buffers, as data.

A plan is a list of steps over a dict of named arrays, and a pure function of sizes, dtypes and the GPU. A framework
runs the steps in order and adds each one's results to the dict. A name that is missing, or None, stands for zeros or
for an option that is not in use.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .recurrences import Recurrence

type Array = Any  # of any framework
type Arrays = Mapping[str, Array]
type Plan = list[Launch | Compute | Exchange]

ZEROS = "zeros"  # no array has this name


class GPU(NamedTuple):
    compute_capability: int
    multiprocessors: int
    portable: bool = False  # whether to pass over the kernels and tiles that are tuned for it

    @property
    def hopper(self) -> bool:
        return self.compute_capability == 90 and not self.portable


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array that a launch writes. It starts as a copy of the array named `start`, or else uninitialised."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    start: str | None = None


class Launch(NamedTuple):
    """A kernel, with its parameters by name. The others are None.

    An array goes to a parameter with `_ptr` in its name as a pointer, and to any other as a descriptor in the form of
    `hopper.descriptors.form`.
    """

    kernel: Any
    grid: tuple[int, ...]
    reads: dict[str, Any]  # names, or tuples of them
    writes: dict[str, Any]  # buffers, or tuples of them
    scalars: dict[str, Any]
    warps: int = 4
    stages: int = 1
    ragged: int | None = None  # the T of the descriptors that end where the program's document does

    def operands(self, arrays: Arrays) -> dict[str, Any]:
        """The arguments that are neither written nor scalars. A tuple keeps only the arrays that are there."""

        def bound(names: Any) -> Any:
            if isinstance(names, tuple):
                return tuple(x for x in map(bound, names) if x is not None) or None
            return arrays.get(names)

        others = (name for name in self.kernel.arg_names if name not in self.scalars and not self.writes.get(name))
        return dict.fromkeys(others) | {name: bound(names) for name, names in self.reads.items()}


class Compute(NamedTuple):
    """Work between launches, in what `jax.numpy` and `torch` have in common. `function` takes that module first."""

    name: str
    function: Callable[..., Array]
    operands: tuple[str, ...] = ()

    def result(self, xp: Any, arrays: Arrays) -> Arrays:
        operands = [arrays.get(name) for name in self.operands]
        return {self.name: None if any(x is None for x in operands) else self.function(xp, *operands)}


class Exchange(NamedTuple):
    """Where time is split over devices: make `state` the one that enters this device's tokens.

    M is their map, and N what they make of `state`. In `reverse`, the state's gradient comes from the later devices.
    """

    state: str
    M: str
    N: str
    reverse: bool


def update(name: str, function: Callable[..., Array]) -> Compute:
    return Compute(name, function, (name,))


def dtype_name(x: Array) -> str:
    return str(x.dtype).rpartition(".")[2]


def like(name: str, x: Array) -> Buffer:
    return Buffer(name, tuple(x.shape), dtype_name(x))


def saved(arrays: Arrays) -> dict[str, Array]:
    """What a forward plan leaves for the backward one. Each is [batch, ..., H, n], or a state."""
    return {name: x for name, x in arrays.items() if name.startswith("saved_") and x is not None}


@dataclasses.dataclass(frozen=True)
class Job:
    """All that the plans of a recurrence depend on."""

    recurrence: Recurrence
    gpu: GPU
    batch: int
    T: int
    H: int
    K: int
    V: int
    dtypes: dict[str, str]  # of the sequences
    packed: bool
    has_state: bool  # whether the forward pass starts from anything but zeros
    across_devices: bool  # if not, nothing reads the map of the stretch that a pass ends in
    places: int  # T, unless there are the documents of documents.py
    documents: bool
    stretches: int = 1  # a framework may run the passes on different batches, so nothing saved may depend on this

    @property
    def heads(self) -> int:
        """Of all rows."""
        return self.batch * self.H

    @property
    def operand_dtypes(self) -> set[str]:
        """Those of the sequences that the matrix products multiply."""
        return {dtype for name, dtype in self.dtypes.items() if name != "log_w"}

    def like(self, name: str, sequence: str) -> Buffer:
        axes = (getattr(self, axis) for axis in self.recurrence.sequences[sequence])
        return Buffer(name, (self.batch, self.T, *axes), self.dtypes[sequence])

    def gradients(self, *sequences: str) -> tuple[Buffer, ...]:
        return tuple(self.like(f"d{name}", name) for name in sequences)

    def states(self, name: str, width: int | None = None) -> Buffer:
        """A state for each stretch, or its like of another width."""
        return Buffer(name, (self.batch, self.H, self.stretches, self.K, width or self.V), "float32")
