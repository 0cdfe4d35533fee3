"""Print jaxlin's times beside those of the installed peers and the memory floor."""

import argparse
import importlib.util
import os
import time

import jax
import jax.numpy as jnp

from benchmarks.cases import CASES, Case, floor_milliseconds, make_inputs
from benchmarks.libraries import PEERS, compile_jaxlin, from_jax
from benchmarks.timing import Contender, milliseconds

AGREEMENT = 0.03  # a peer whose output is further than this from jaxlin's is computing something else


def output(contender: Contender) -> jax.Array:
    result = contender.call()
    contender.wait(result)
    return jnp.from_dlpack(result[0]).astype(jnp.float32).ravel()


def measure(case: Case, peers: list[str]) -> list[str]:
    inputs = make_inputs(case)
    jax.block_until_ready(inputs.arrays)
    start = time.perf_counter()
    compiled = compile_jaxlin(case, inputs)
    ours = from_jax(compiled, inputs)
    ours.wait(ours.call())
    first_call = time.perf_counter() - start
    memory = compiled.memory_analysis()
    assert memory is not None

    cells = [f"{milliseconds(ours):.3f}"]
    want = output(ours)
    for name in peers:
        contenders = PEERS[name](case, inputs)
        right = [c for c in contenders if jnp.linalg.norm(output(c) - want) < AGREEMENT * jnp.linalg.norm(want)]
        cells.append(f"{min(map(milliseconds, right)):.3f}" if right else "differs")
    extra = memory.temp_size_in_bytes / inputs.dout.nbytes
    return [*cells, f"{floor_milliseconds(case, inputs):.3f}", f"{extra:.2f}", f"{first_call:.1f}"]


def main() -> None:
    installed = [name for name in PEERS if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed, help="default: those installed")
    arguments = parser.parse_args()
    if missing := set(arguments.peers) - set(installed):
        parser.error(f"not installed: {', '.join(missing)}. See docs/benchmarks.md.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for fla
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a GPU, and JAX runs on {jax.default_backend()}.")

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    columns = ["jaxlin ms", *(f"{name} ms" for name in arguments.peers), "floor ms", "memory / v", "first call s"]
    print(f"{'case':14}{'B, T, H, K':20}" + "".join(f"{column:>13}" for column in columns))
    for name in arguments.cases:
        case = CASES[name]
        shape = f"{case.B}, {case.T}, {case.H}, {case.K}"
        print(f"{name:14}{shape:20}" + "".join(f"{cell:>13}" for cell in measure(case, arguments.peers)), flush=True)


if __name__ == "__main__":
    main()
