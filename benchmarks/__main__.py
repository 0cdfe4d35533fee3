"""Print jaxlin's times beside those of the installed peers and the memory floor."""

import argparse
import importlib.util
import math
import os

import jax

from benchmarks import figures, sweep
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
    which.add_argument("--sweep", action="store_true", help="run the sweep's cases")
    parser.add_argument("--runs", type=int, default=1, help="of each case. The manual gives their median")
    parser.add_argument("--write", action="store_true", help="put the figures in docs/figures.csv")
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

    device, suite = jax.devices()[0].device_kind, "sweep" if arguments.sweep else "cases"
    print(f"{device}, JAX {jax.__version__}")
    for op in arguments.ops:
        print(f"\n{op:60}  jaxlin ms   floor ms  memory / v  first call s   peers' ms")
        named = {name: CASES[op][name] for name in arguments.cases if name in CASES[op]}
        for name, case in ({str(case): case for case in sweep.cases(op)} if arguments.sweep else named).items():
            runs = []
            for _ in range(arguments.runs):
                time, floor, memory, first_call, peers = measure(case, arguments.peers)
                label, others = "" if arguments.sweep else name, "".join(f"   {x} {t:.3f}" for x, t in peers.items())
                print(
                    f"{label:14}{case!s:46}{time:11.3f}{floor:11.3f}{memory:12.2f}{first_call:14.1f}{others}",
                    flush=True,
                )
                columns = {"jaxlin": time, "floor": floor, "memory": memory} | peers
                runs += [figures.Figure(device, suite, op, name, *x) for x in columns.items() if not math.isnan(x[1])]
            if arguments.write:
                figures.write(runs)


if __name__ == "__main__":
    main()
