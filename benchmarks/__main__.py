"""Print jaxlin's times beside those of the installed peers and the memory floor."""

import argparse
import importlib.util
import os
import time

import jax
import jax.numpy as jnp

from benchmarks.cases import CASES, Case, floor_milliseconds, make_inputs
from benchmarks.libraries import PEERS, from_jax, jaxlin_step
from benchmarks.timing import Contender, milliseconds

AGREEMENT = 0.03  # a peer whose output is further than this from jaxlin's is computing something else


def output(contender: Contender) -> jax.Array:
    result = contender.call()
    contender.wait(result)
    return jnp.from_dlpack(jax.tree.leaves(result)[0]).astype(jnp.float32).ravel()


def measure(case: Case, peers: list[str]) -> str:
    inputs = make_inputs(case)
    jax.block_until_ready(inputs.arrays)
    floor, start = floor_milliseconds(case, inputs), time.perf_counter()
    compiled = jaxlin_step(case).lower(*inputs).compile()
    ours = from_jax(compiled, inputs)
    ours.wait(ours.call())
    first_call = time.perf_counter() - start
    memory = compiled.memory_analysis()
    assert memory is not None

    extra = memory.temp_size_in_bytes / jax.tree.leaves(inputs.dout)[0].nbytes
    line = f"{milliseconds(ours):11.3f}{floor:11.3f}{extra:12.2f}{first_call:14.1f}"

    if case.decode:
        return line
    want = output(ours)
    for name, contenders in (each for peer in peers for each in PEERS[peer](case, inputs).items()):
        right = [c for c in contenders if jnp.linalg.norm(output(c) - want) < AGREEMENT * jnp.linalg.norm(want)]
        line += f"   {name} {min(map(milliseconds, right)):.3f}" if right else f"   {name} differs"
    return line


def main() -> None:
    installed = [name for name in PEERS if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = list(dict.fromkeys(name for cases in CASES.values() for name in cases))
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed, help="default: those installed")
    arguments = parser.parse_args()
    if missing := set(arguments.peers) - set(installed):
        parser.error(f"not installed: {', '.join(missing)}. See docs/benchmarks.md.")
    if "fla" in arguments.peers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave it some memory
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a GPU, and JAX runs on {jax.default_backend()}.")

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for op in arguments.ops:
        print(f"\n{op:16}{'B, T, H, K, V':24}  jaxlin ms   floor ms  memory / v  first call s   peers' ms")
        for name in (name for name in arguments.cases if name in CASES[op]):
            case = CASES[op][name]
            shape = f"{case.B}, {case.T}, {case.H}, {case.K}, {case.V or case.K}"
            print(f"{name:16}{shape:24}{measure(case, arguments.peers)}", flush=True)


if __name__ == "__main__":
    main()
