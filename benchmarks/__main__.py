"""Print jaxlin's times beside those of the installed peers and the memory floor."""

import argparse
import importlib.util
import os
from pathlib import Path

import jax

from benchmarks import sweep
from benchmarks.cases import CASES
from benchmarks.libraries import PEERS, untune_fla
from benchmarks.measure import measure


def main() -> None:
    installed = [name for name in PEERS if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = list(dict.fromkeys(name for cases in CASES.values() for name in cases))
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--cases", nargs="+", choices=names, default=names)
    which.add_argument(
        "--sweep", type=Path, metavar="CSV", help="run the sweep's cases, and write them ranked to a file"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=installed, help="default: those installed")
    parser.add_argument("--untuned-fla", action="store_true", help="give each of fla's kernels one configuration")
    arguments = parser.parse_args()
    if missing := set(arguments.peers) - set(installed):
        parser.error(f"not installed: {', '.join(missing)}. See docs/benchmarks.md.")
    if "fla" in arguments.peers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # leave it the other half
    if jax.default_backend() != "gpu" and set(arguments.cases) - {"small-xla", "small-scan"}:
        parser.error(f"all cases but small-xla and small-scan need a GPU, and JAX runs on {jax.default_backend()}.")
    if arguments.untuned_fla:
        untune_fla()

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    results = {}
    for op in arguments.ops:
        print(f"\n{op:60}  jaxlin ms   floor ms  memory / v  first call s   peers' ms")
        named = [(name, CASES[op][name]) for name in arguments.cases if name in CASES[op]]
        for name, case in [("", case) for case in sweep.cases(op)] if arguments.sweep else named:
            results[case] = time, floor, memory, first_call, peers = measure(case, arguments.peers)
            others = "".join(f"   {peer} {each:.3f}" for peer, each in peers.items())
            print(f"{name:14}{case!s:46}{time:11.3f}{floor:11.3f}{memory:12.2f}{first_call:14.1f}{others}", flush=True)
            if arguments.sweep:
                sweep.write(arguments.sweep, results)


if __name__ == "__main__":
    main()
