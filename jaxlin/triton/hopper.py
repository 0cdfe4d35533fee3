"""Launching the Hopper kernels of the recurrences."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jaxlin import device
from jaxlin.kernels.hopper.tiles import SIZE
from jaxlin.kernels.stretches import UNIT
from jaxlin.triton.launch import Buffers, launch
from jaxlin.triton.packing import words
from jaxlin.triton.stretches import Job, whole_parts
from jaxlin.triton.transforms import State

TILE: int = SIZE.value
MOST_LEGS = 8

# A state of 2 x 2 tiles, cut into the axes that a tile's registers have, in two orders.
ROWS_AND_COLUMNS = {"key tile": 2, "warp": 4, "half": 2, "row": 8, "value tile": 2, "group": 8, "lane": 4, "pair": 2}
REGISTERS = {
    name: ROWS_AND_COLUMNS[name] for name in ("key tile", "value tile", "warp", "group", "row", "lane", "half", "pair")
}


def suits(target: device.Target, *arrays: jax.Array) -> bool:
    """Whether the GPU has the kernels, and these arrays have one 16-bit dtype and rows that its copy engine takes."""
    fit = all(x.dtype == arrays[0].dtype and x.dtype.itemsize == 2 and x.shape[-1] % 8 == 0 for x in arrays)
    return fit and target.tuned_for_hopper


def legs(warpgroups: int, T: int) -> int:
    """Into how many legs of kernels/hopper/relay.py to cut time: several if the last wave would leave much idle."""
    waves = warpgroups / (2 * device.multiprocessors())
    wanted = min(MOST_LEGS, T // (2 * UNIT.value))
    return whole_parts(T, wanted) if 1 < waves < 4 and 0 < waves % 1 < 0.75 and wanted > 1 else 1


def padded(x: jax.Array, *widths: int) -> jax.Array:
    """With zeros up to these sizes of the last axes."""
    return jnp.pad(
        x,
        [(0, 0)] * (x.ndim - len(widths)) + [(0, n - m) for n, m in zip(widths, x.shape[-len(widths) :], strict=True)],
    )


def _reordered(states: jax.Array, old: dict[str, int], new: dict[str, int]) -> jax.Array:
    order = (1 + list(old).index(name) for name in new)
    return states.reshape(-1, *old.values()).transpose(0, *order).reshape(states.shape)


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Starts kernels that see each state padded to whole tiles, with a program for each tile."""

    job: Job
    keys: int = 1  # tiles
    values: int = 1

    @property
    def programs(self) -> int:
        return self.job.heads * self.keys * self.values

    @property
    def legs(self) -> int:
        return legs(self.programs, self.job.T)

    def saved(self, tiles: int) -> ShapeDtypeStruct:
        """So many tiles for each head and chunk."""
        batch, T, H, _ = self.job.inputs[0].shape
        return ShapeDtypeStruct((batch, T + -T % TILE, H, tiles * TILE), jnp.bfloat16)

    def walk(
        self, kernel: triton.JITFunction, first: State, reads: Buffers, writes: Buffers, **more: int
    ) -> tuple[Buffers, jax.Array]:
        """What the kernel wrote, and the states that it made of the `first` ones."""
        states, first = self._states(self.values * TILE), self._padded(first)
        if self.legs > 1:
            written = self._in_place(kernel, first, reads | {"first_ptr": None}, writes, **more)
        else:
            writes = writes | {"relay_ptr": None, "last_ptr": states}
            written = self._launch(kernel, 1, reads | {"first_ptr": first}, writes, **more)
        return written, self._cropped(written["last_ptr"], self.job.V)

    def summarise(
        self, kernel: triton.JITFunction, inputs: tuple[jax.Array, ...], diagonal: bool, **more: int
    ) -> tuple[jax.Array, jax.Array]:
        writes = {"maps_ptr": self._states(1 if diagonal else TILE), "added_ptr": self._states(self.values * TILE)}
        written = self._launch(kernel, 1, {"inputs": inputs}, writes, **more)
        return self._cropped(written["maps_ptr"], self.job.K), self._cropped(written["added_ptr"], self.job.V)

    def _states(self, width: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*self.job.states().shape[:3], self.keys * TILE, width), jnp.float32)

    def _padded(self, states: State) -> State:
        return None if states is None else padded(states, self.keys * TILE, self.values * TILE)

    def _cropped(self, states: jax.Array, width: int) -> jax.Array:
        return states[..., : self.job.K, :width]

    def _in_place(
        self, kernel: triton.JITFunction, first: State, reads: Buffers, writes: Buffers, **more: int
    ) -> Buffers:
        """A walk that updates the states where they are, as a relay does."""
        states = jnp.zeros(self._states(self.values * TILE).shape, jnp.float32) if first is None else first
        relay = jnp.zeros((self.programs, 2), jnp.int32) if self.legs > 1 else None
        return self._launch(kernel, self.legs, reads, writes | {"relay_ptr": relay, "last_ptr": states}, **more)

    def _launch(self, kernel: triton.JITFunction, legs: int, reads: Buffers, writes: Buffers, **more: int) -> Buffers:
        _, T, H, _ = self.job.inputs[0].shape
        grid, reads = (self.programs, self.job.stretches, legs), {"packing_ptr": words(self.job.packing, TILE), **reads}
        return launch(kernel, 90, grid, reads, writes, chunks=triton.cdiv(T, TILE), H=H, **more)


@dataclasses.dataclass(frozen=True)
class WideLauncher(Launcher):
    """One program takes all four tiles of a head, and keeps them in memory in the order of its registers."""

    keys: int = 2
    values: int = 2

    @property
    def programs(self) -> int:
        return super().programs // 4

    @property
    def legs(self) -> int:
        return legs(2 * self.programs, self.job.T)  # each has a multiprocessor to itself

    def walk(
        self, kernel: triton.JITFunction, first: State, reads: Buffers, writes: Buffers, **more: int
    ) -> tuple[Buffers, jax.Array]:
        first = jax.tree.map(lambda x: _reordered(x, ROWS_AND_COLUMNS, REGISTERS), self._padded(first))
        written = self._in_place(kernel, first, reads, writes, **more)
        return written, self._cropped(_reordered(written["last_ptr"], REGISTERS, ROWS_AND_COLUMNS), self.job.V)
