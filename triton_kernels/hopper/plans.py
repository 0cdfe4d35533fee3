"""What the plans of the Hopper kernels share. These kernels see each state padded to whole tiles."""

import dataclasses
from typing import Any

import triton

from .. import packing
from ..arrays import padded
from ..plans import ZEROS, Buffer, Compute, Job, Launch, Plan, update
from ..stretches import UNIT, whole_parts
from .fragments import SIZE

TILE: int = SIZE.value
MOST_LEGS = 8


def suits(job: Job) -> bool:
    """Whether the GPU has the kernels, and the operands have one 16-bit dtype and rows that TMA takes."""
    fit = job.operand_dtypes in ({"bfloat16"}, {"float16"}) and job.K % 8 == job.V % 8 == 0
    return fit and job.gpu.hopper and job.recurrence.decay == "channel"


def saved_tiles(job: Job, name: str, count: int = 1) -> Buffer:
    """So many tiles for each head and chunk."""
    return Buffer(name, (job.batch, job.places + -job.places % TILE, job.H, count * TILE), "bfloat16")


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A state of so many tiles along K and V. Each has a program, unless the kernel is `wide` and takes them all."""

    job: Job
    keys: int = 1
    values: int = 1
    wide: bool = False

    @property
    def programs(self) -> int:
        return self.job.heads * (1 if self.wide else self.keys * self.values)

    @property
    def legs(self) -> int:
        """Into how many legs of relay.py to cut time: several if the last wave would leave much idle."""
        waves = self.programs / ((1 if self.wide else 2) * self.job.gpu.multiprocessors)
        wanted = 1 if self.job.documents else min(MOST_LEGS, self.job.T // (2 * UNIT.value))
        return whole_parts(self.job.T, wanted) if 1 < waves < 4 and 0 < waves % 1 < 0.75 and wanted > 1 else 1

    def walk(self, kernel: Any, reads: dict, writes: dict, **scalars: Any) -> Plan:
        """From the states `first` to `last`."""
        pad = Compute("padded", lambda xp, x: padded(xp, x, self.keys * TILE, self.values * TILE), ("first",))
        states = self._states("last", self.values * TILE)
        if self.legs > 1 or self.wide:  # the states are updated where they are
            states = dataclasses.replace(states, start="padded")
        else:
            reads = reads | {"first_ptr": "padded"}
        relay = Buffer("relay", (self.programs, 2), "int32", ZEROS) if self.legs > 1 else None
        writes = writes | {"relay_ptr": relay, "last_ptr": states}
        return [pad, *self._launch(kernel, self.legs, reads, writes, scalars), self._crop("last", self.job.V)]

    def summary(self, kernel: Any, inputs: tuple[str, ...], **scalars: Any) -> Plan:
        M = self._states("M", TILE if self.job.recurrence.low_rank else 1)
        writes = {"maps_ptr": M, "added_ptr": self._states("N", self.values * TILE)}
        launch = self._launch(kernel, 1, {"inputs": inputs}, writes, scalars)
        return [*launch, self._crop("M", self.job.K), self._crop("N", self.job.V)]

    def _states(self, name: str, width: int) -> Buffer:
        return dataclasses.replace(self.job, K=self.keys * TILE).states(name, width)

    def _crop(self, name: str, width: int) -> Compute:
        return update(name, lambda _, states: states[..., : self.job.K, :width])

    def _launch(self, kernel: Any, legs: int, reads: dict, writes: dict, scalars: dict) -> Plan:
        grid = self.programs, self.job.stretches, legs
        sizes = {"chunks": triton.cdiv(self.job.places, TILE), "H": self.job.H}
        reads, ragged = reads | {"packing_ptrs": packing.ARRAYS}, self.job.T if self.job.documents else None
        return [packing.plan(TILE), Launch(kernel, grid, reads, writes, scalars | sizes, ragged=ragged)]
