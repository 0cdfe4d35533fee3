"""Cases that no kernel was tuned for: one change at a time from the headline shape, then changes drawn together."""

import random
from typing import Any

from benchmarks.cases import Case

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
