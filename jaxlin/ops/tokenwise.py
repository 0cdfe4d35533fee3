"""The formulas of xla/formulas.py, fused where there are kernels. Only the layers call them."""

import functools

import jax

from jaxlin import device, sharding
from jaxlin.ops import options
from jaxlin.sharding import vary_like
from jaxlin.xla import formulas
from jaxlin.xla.formulas import Arrays

FEWEST_TOKENS = 16  # the kernels read the parameters once for each row
WIDEST_HEAD = 8192  # a program holds a whole one


def tokenwise(
    name: str, arrays: Arrays, parameters: Arrays, implementation: options.Implementation | None
) -> tuple[Arrays, jax.Array]:
    """A formula of arrays [..., T, H, N] and parameters [H, N], computed in float32, in the first array's dtype.

    That array comes back too. If later code takes it from here, the kernel adds up its gradient in passing.
    """
    (T, _, N), first = arrays[0].shape[-3:], {"x": arrays[0]}
    implementation = options.implementation("layers", implementation, first, None)
    fits = arrays[0].size and FEWEST_TOKENS <= T < options.MAX_T and N <= WIDEST_HEAD
    return _run(name, arrays, parameters, options.target("layers", implementation if fits else "xla", None))


@functools.partial(jax.jit, static_argnames=("name", "target"))
def _run(name: str, arrays: Arrays, parameters: Arrays, target: device.Target) -> tuple[Arrays, jax.Array]:
    local = functools.partial(_locally, name)
    return sharding.on_shards(local, target, ("...THN", "HN"), "...THN", arrays, parameters)()


def _locally(name: str, target: device.Target, arrays: Arrays, parameters: Arrays) -> tuple[Arrays, jax.Array]:
    first, dtype = arrays[0], options.state_dtype(arrays)

    @jax.checkpoint  # or the backward pass would keep each float32 step
    def in_jax(*operands: Arrays) -> Arrays:
        results = getattr(formulas, name)(*jax.tree.map(lambda x: x.astype(dtype), operands))
        return tuple(y.astype(first.dtype) for y in results)

    if target.in_jax:
        return in_jax(arrays, parameters), first
    results = len(jax.eval_shape(in_jax, arrays, parameters))
    operands = arrays, tuple(jax.lax.broadcast(x.astype(dtype), first.shape[:-3]) for x in parameters)
    from jaxlin.triton import ops  # only now: Triton is slow to import, and exists only on Linux

    return ops.tokenwise(name, results, *vary_like(operands, operands), target)
