"""RWKV7 on PyTorch tensors, from the kernels and the launch plans that JAX runs.

Needs an NVIDIA GPU and PyTorch, which jaxlin does not install.
"""

from typing import Any

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from jaxlin.kernels import passes
from jaxlin.kernels.hopper import descriptors
from jaxlin.kernels.plans import GPU, Arrays, Buffer, Compute, Launch, Plan, saved
from jaxlin.kernels.recurrences import RWKV7

INPUTS = *RWKV7.sequences, "initial_state"


def each(function: Any, x: Any) -> Any:
    """A kernel's argument is None, one array, or a tuple of arguments."""
    return tuple(each(function, y) for y in x) if isinstance(x, tuple) else None if x is None else function(x)


def launch(step: Launch, arrays: Arrays) -> Arrays:
    written = {}

    def descriptor(x: torch.Tensor) -> TensorDescriptor:
        return TensorDescriptor(x, *descriptors.form(x.shape, x.element_size(), step.ragged))

    def allocate(buffer: Buffer) -> torch.Tensor:
        x = torch.empty(buffer.shape, dtype=getattr(torch, buffer.dtype))
        if buffer.start is not None:
            start = arrays.get(buffer.start)
            x[...] = 0 if start is None else start
        written[buffer.name] = x
        return x

    arguments = {name: each(torch.Tensor.contiguous, x) for name, x in step.operands(arrays).items()}
    arguments |= {name: each(allocate, buffers) for name, buffers in step.writes.items() if buffers}
    arguments = {name: x if "_ptr" in name else each(descriptor, x) for name, x in arguments.items()}
    step.kernel[step.grid](**arguments, **step.scalars, num_warps=step.warps, num_stages=step.stages)
    return written


def execute(plan: Plan, given: Arrays) -> Arrays:
    """The arrays after the plan's steps. On one device, a plan has no `Exchange`."""
    arrays = dict(given)
    with given["v"].device, torch.cuda.device_of(given["v"]):
        for step in plan:
            if isinstance(step, Compute):
                arrays |= step.result(torch, arrays)
            elif isinstance(step, Launch):
                arrays |= launch(step, arrays)
    return arrays


class _RWKV7(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, resets: torch.Tensor | None, *inputs: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        arrays: dict[str, Any] = dict(zip(INPUTS, inputs, strict=True))
        arrays |= {} if resets is None else {"resets": resets, "mask": torch.ones_like(resets)}
        card = torch.cuda.get_device_properties(arrays["v"].device)
        gpu = GPU(10 * card.major + card.minor, card.multi_processor_count)
        context.job = passes.describe(RWKV7, arrays, gpu, has_state=arrays["initial_state"] is not None)
        found = execute(passes.forward(context.job, save=any(context.needs_input_grad)), arrays)
        kept = arrays | saved(found)
        context.names = list(kept)
        context.save_for_backward(*kept.values())
        return found["out"], found["final_state"]

    @staticmethod
    def backward(context: Any, dout: torch.Tensor, dstate: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        arrays = dict(zip(context.names, context.saved_tensors, strict=True))
        found = execute(passes.backward(context.job), arrays | {"dout": dout, "dfinal_state": dstate})
        return None, *(None if arrays[name] is None else found[f"d{name}"] for name in INPUTS)


def rwkv7(
    r: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    log_w: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    resets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`jaxlin.rwkv7`, without its checks: sequences are [B, T, H, K or V], and the state is float32 [B, H, K, V]."""
    return _RWKV7.apply(resets, r, log_w, k, v, a, b, initial_state)


if __name__ == "__main__":
    r, k, v, z, kk = (
        torch.randn(2, 500, 4, 64, dtype=torch.bfloat16, device="cuda").requires_grad_() for _ in range(5)
    )
    unit = torch.nn.functional.normalize(kk, dim=-1)
    out, state = rwkv7(r, k, v, log_w=-0.6065 * z.sigmoid(), a=-unit, b=unit / 2)
    (dk,) = torch.autograd.grad(out.float().square().mean(), k)
    print(f"out {tuple(out.shape)}, state {tuple(state.shape)}, norm of dk {dk.norm():.3f}")
