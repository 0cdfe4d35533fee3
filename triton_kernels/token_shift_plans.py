"""The token shift's plans: one launch each way.

The arrays are named as in passes.py. `x` and `delta` are [batch, T, 1, C], `mix` [batch, M, C] and the states
[batch, C]. The results are `out0`, `out1` and so on.
"""

import triton

from . import packing
from .plans import Arrays, Buffer, Compute, Launch, Plan, like, update
from .token_shift import CHUNK, token_shift_backward, token_shift_forward

# A program's tokens. Each backward one writes partial sums of the gradient of mix, so it takes more.
FORWARD_TOKENS, BACKWARD_TOKENS = 2, CHUNK.value
BLOCK = 512  # channels a program


def forward(arrays: Arrays, save: bool) -> Plan:
    batch, M, C = arrays["mix"].shape
    mixed, last = tuple(like(f"out{m}", arrays["x"]) for m in range(M)), Buffer("final_state", (batch, C), "float32")
    return [
        Compute("saved_state", lambda _, state: state, ("initial_state",)),
        *_launch(token_shift_forward, FORWARD_TOKENS, arrays, {}, {"mixed_ptrs": mixed, "last_ptr": last}),
    ]


def backward(arrays: Arrays) -> Plan:
    (batch, M, C), T = arrays["mix"].shape, arrays["x"].shape[1]
    reads = {"dmixed_ptrs": tuple(f"dout{m}" for m in range(M)), "dlast_ptr": "dfinal_state"}
    writes = {f"d{name}_ptr": like(f"d{name}", arrays[name]) for name in ("x", "delta") if name in arrays}
    writes["dmix_ptr"] = Buffer("dmix", (batch, triton.cdiv(T, BACKWARD_TOKENS), M, C), "float32")
    writes["dstate_ptr"] = Buffer("dinitial_state", (batch, C), "float32")
    launch = _launch(token_shift_backward, BACKWARD_TOKENS, arrays, reads, writes)
    return [*launch, update("dmix", lambda _, partials: partials.sum(1))]


def _launch(kernel: triton.JITFunction, tokens: int, arrays: Arrays, reads: dict, writes: dict) -> Plan:
    batch, T, _, C = arrays["x"].shape
    block = min(BLOCK, triton.next_power_of_2(C))
    if (programs := batch * triton.cdiv(T, tokens) * triton.cdiv(C, block)) >= 2**31:
        raise ValueError(
            f"token_shift_mix: the kernels need rows * ceil(T / {tokens}) * ceil(C / {block}) < {2**31} on a "
            f"device, got {programs}. The rows include those of vmap. Split them over several calls."
        )
    reads |= {"x_ptr": "x", "mix_ptr": "mix", "delta_ptr": "delta", "state_ptr": "saved_state", "packing_ptr": "words"}
    scalars = {"T": T, "C": C, "TOKENS": tokens, "BLOCK": block}
    return [packing.plan(CHUNK.value), Launch(kernel, (programs,), reads, writes, scalars)]
