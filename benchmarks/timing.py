"""How everything is timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

ROUNDS = 5
ROUND_SECONDS = 0.05


class Contender(NamedTuple):
    """One way to run a case."""

    call: Callable[[], Any]  # starts the work, and returns the output first
    wait: Callable[[Any], Any]


def milliseconds(contender: Contender) -> float:
    """The median over five rounds of back-to-back calls, after a warm-up."""

    def seconds_a_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = contender.call()
        contender.wait(result)
        return (time.perf_counter() - start) / calls

    seconds_a_call(1)
    each = seconds_a_call(3)
    calls = max(3, round(ROUND_SECONDS / each)) if each < 10 * ROUND_SECONDS else 1
    return statistics.median(seconds_a_call(calls) for _ in range(ROUNDS)) * 1e3
