"""One case's figures."""

import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.cases import Case, Inputs, floor_milliseconds, make_inputs
from benchmarks.libraries import from_jax, jaxlin_step, peer_contenders
from benchmarks.timing import Contender, milliseconds

AGREEMENT = 0.03  # a peer whose output is further than this from jaxlin's is computing something else


class Figures(NamedTuple):
    milliseconds: float
    floor: float
    memory: float  # in arrays the size of v
    first_call: float  # seconds
    peers: dict[str, float]  # NaN where it cannot run, or its output differs


def output(contender: Contender) -> jax.Array:
    result = contender.call()
    contender.wait(result)
    return jnp.from_dlpack(jax.tree.leaves(result)[0]).astype(jnp.float32).ravel()


def peer_milliseconds(peer: str, case: Case, inputs: Inputs, want: jax.Array) -> dict[str, float]:
    from triton import OutOfResources  # not earlier: the first call is timed with its import of Triton

    def agrees(contender: Contender) -> bool:
        try:
            gap = jnp.where(want == 0, 0, output(contender) - want)  # masked tokens output 0
        except OutOfResources:  # some of fla's configurations need more shared memory than there is
            return False
        return bool(jnp.linalg.norm(gap) < AGREEMENT * jnp.linalg.norm(want))

    return {
        name: min((milliseconds(each) for each in contenders if agrees(each)), default=float("nan"))
        for name, contenders in peer_contenders(peer, case, inputs).items()
    }


def measure(case: Case, peers: list[str]) -> Figures:
    inputs = jax.block_until_ready(make_inputs(case))
    start = time.perf_counter()
    compiled = jaxlin_step(case).lower(*inputs).compile()
    ours = from_jax(compiled, inputs)
    ours.wait(ours.call())
    first_call, memory = time.perf_counter() - start, compiled.memory_analysis()
    assert memory is not None
    extra = memory.temp_size_in_bytes / jax.tree.leaves(inputs.cotangents)[0].nbytes
    figures = Figures(milliseconds(ours), floor_milliseconds(case, inputs), extra, first_call, {})
    if peers:
        want = output(from_jax(compiled, inputs))
        for peer in peers:
            figures.peers.update(peer_milliseconds(peer, case, inputs, want))
    return figures
