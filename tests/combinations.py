"""Which combinations of a test's parameters run by default. `--all-combinations` runs them all.

Each value of each parameter runs at least once, in the cheapest way. Marks change that:

    pairs         each op runs on the kernels too, for code in which they differ
    any_op        one op will do, for code that they all share
    on_kernels    "xla" is left out, since there this is JAX's own work, or code that another test runs
    exhaustive    this case does not run, since another shows the same

"reference" is the judge of the other implementations, so beside them it is left out. Tests on a GPU never are.
"""

import itertools
import zlib

from harness import ARGUMENTS


def wanted(item):
    """The values, and the pairs of them, that this case would cover."""
    values = list(enumerate(item.callspec._idlist))
    judge = item.callspec.params.get("implementation") == "reference" and "reference" in item.callspec._idlist
    plain = item.callspec.params.get("implementation") == "xla" and item.get_closest_marker("on_kernels")
    if judge or plain or item.get_closest_marker("exhaustive"):
        return set()
    if item.get_closest_marker("any_op"):
        return {(n, "an op" if value in ARGUMENTS else value) for n, value in values}
    paired = [x for x in values if x[1].startswith((*ARGUMENTS, "interpret")) and item.get_closest_marker("pairs")]
    return {*values, *itertools.combinations(paired, 2)}


def cost(item):
    """Compiling the XLA form takes longer than interpreting, and RWKV7 longest. Among equals, tests differ."""
    xla = "xla" in item.name.partition("[")[2]
    return xla and "rwkv" in item.name, xla, "rwkv7" in item.name.partition("[")[2], zlib.crc32(item.name.encode())


def left_out(items):
    tests = {}
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("gpu"):
            tests.setdefault(item.function, []).append(item)
        elif item.get_closest_marker("exhaustive") and not item.get_closest_marker("gpu"):
            yield item
    for cases in tests.values():
        cases.sort(key=cost)
        missing = set().union(*map(wanted, cases))
        while missing:
            best = max(cases, key=lambda item: len(wanted(item) & missing))
            missing -= wanted(best)
            cases.remove(best)
        yield from cases
