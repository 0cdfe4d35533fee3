"""The declaration of each recurrence. The checks, the sharding, every back end and the tests read these.

For each head, with a state S of shape [K, V] and ' for transpose:

    S_t = diag(exp(log decay)) S_{t-1} + b_t (a_t' S_{t-1}) + k_t v_t'        out_t = query_t' S_t

Axes are letters: H for heads, G for key heads where several heads may read one, and K and V for their widths.
"""

import dataclasses
import functools
from typing import Literal


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """A "channel" or "head" decay is the sequence `log_w`, and a "constant" one the parameter `log_gamma`.

    Only a "low rank" transition has the term with `a` and `b`. A "delta" one has it with a = -decay k and b = beta k,
    and also writes beta k in place of k. A parameter `scale` multiplies each head's output.
    """

    name: str
    sequences: dict[str, str]  # the axes of each after [..., T]. The query comes first
    parameters: dict[str, str]
    decay: Literal["channel", "head", "constant"]
    transition: Literal["diagonal", "low rank", "delta"]
    bonus: bool = False  # whether the query reads S_{t-1} + diag(u) k_t v_t' in place of S_t
    normalize: bool = False  # whether the query and k first go to unit length

    @property
    def query(self) -> str:
        return next(iter(self.sequences))

    @property
    def low_rank(self) -> bool:
        return self.transition != "diagonal"


RWKV7 = Recurrence(
    "rwkv7", {"r": "HK", "log_w": "HK", "k": "HK", "v": "HV", "a": "HK", "b": "HK"}, {}, "channel", "low rank"
)
RWKV6 = Recurrence(
    "rwkv6", {"r": "HK", "log_w": "HK", "k": "HK", "v": "HV"}, {"u": "HK"}, "channel", "diagonal", bonus=True
)
RETENTION = Recurrence(
    "retention", {"q": "HK", "k": "HK", "v": "HV"}, {"log_gamma": "H", "scale": "H"}, "constant", "diagonal"
)
RECURRENCES = {each.name: each for each in (RWKV7, RWKV6, RETENTION)}  # those with kernels of their own


@functools.cache
def gated(delta: bool, each_channel: bool, normalize: bool) -> Recurrence:
    """The gated delta rule or GLA, with a decay for each channel or for each head."""
    sequences = {"q": "GK", "k": "GK", "v": "HV", "log_w": "HK" if each_channel else "H"} | (
        {"beta": "H"} if delta else {}
    )
    return Recurrence(
        "gated_delta_rule" if delta else "gla",
        sequences,
        {"scale": "H"},
        "channel" if each_channel else "head",
        "delta" if delta else "diagonal",
        normalize=normalize,
    )
