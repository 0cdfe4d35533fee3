"""Cases that no kernel was tuned for: one change at a time from the headline shape, then changes drawn together."""

import csv
import math
import random
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.measure import Figures

FORWARD = {"backward": False}
CHANGES: list[dict[str, Any]] = [
    *({"B": B} for B in (1, 2, 3, 4, 5, 9, 13)),  # an H100 holds 264 heads at once
    *({"T": T} for T in (1, 17, 200, 1000)),
    *({"B": B, "T": T} for B, T in ((64, 65), (64, 1024), (1, 131072))),
    *({"H": H} for H in (12, 20, 40, 64)),
    *({"H": 2048 // K, "K": K} | direction for K in (32, 128, 256) for direction in ({}, FORWARD)),
    *({"dtype": dtype} | direction for dtype in ("float16", "float32") for direction in ({}, FORWARD)),
    *({"H": 2048 // K, "K": K, "dtype": "float32"} for K in (32, 128, 256)),
    *({option: True} for option in ("packed", "masked", "states", "vmap")),
    *({"B": B, "T": T} | FORWARD for B, T in ((1, 9), (64, 9), (1, 200), (1, 4096), (4, 4096), (9, 4096), (1, 131072))),
    *({"B": B, "T": 1, "decode": True} | FORWARD for B in (1, 64)),
]
DRAWS, MOST_ELEMENTS = 6, 2**27


def _drawn(rng: random.Random) -> dict[str, Any]:
    B, H, K = rng.choice((1, 2, 3, 7, 16, 33, 64)), rng.choice((12, 20, 32, 40, 64)), rng.choice((32, 64, 64, 128, 256))
    T = max(1, round(MOST_ELEMENTS / (B * H * K) / 2 ** rng.uniform(0, 4)))
    dtype = rng.choice(("bfloat16", "bfloat16", "float16", "float32"))
    option = rng.choice(("packed", "masked", "states", "vmap"))
    return {"B": B, "T": T, "H": H, "K": K, "dtype": dtype, option: True, "backward": rng.random() < 0.7}


def cases(op: str) -> list[Case]:
    rng, changes = random.Random(op), CHANGES
    if op == "rwkv7":
        changes = changes + [{"harsh": True} | other for other in ({}, FORWARD, {"B": 1}, {"H": 16, "K": 128})]
    if op == "token_shift_mix":  # it has no heads
        changes = [change for change in changes if "K" not in change]
    return [Case(op, **change) for change in changes + [_drawn(rng) for _ in range(DRAWS)]]


def write(file: Path, results: dict[Case, Figures]) -> None:
    """Milliseconds, from the case that is furthest above its floor. Each peer has the best of its forms."""

    def best(figures: Figures, peer: str) -> str:
        times = [time for name, time in figures.peers.items() if name.startswith(peer) and not math.isnan(time)]
        return f"{min(times):.3f}" if times else ""

    with file.open("w", newline="") as stream:
        table = csv.writer(stream, lineterminator="\n")
        table.writerow(["op", "case", "jaxlin", "floor", "jla", "fla"])
        for case, each in sorted(results.items(), key=lambda item: item[1].floor / item[1].milliseconds):
            table.writerow(
                [case.op, case, f"{each.milliseconds:.3f}", f"{each.floor:.3g}", best(each, "jla"), best(each, "fla")]
            )
