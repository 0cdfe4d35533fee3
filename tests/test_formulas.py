"""The blocks' fused formulas."""

import functools

import jax
import numpy as np
import pytest
from harness import assert_close, summed_gradient

from jaxlin.ops.tokenwise import tokenwise

# Each formula with its numbers of arrays and parameters.
FORMULAS = [("layer_norm", 1, 2), ("operands", 7, 6), ("readout", 2, 2), ("readout", 3, 2)]


def arguments(arrays, parameters, shape, dtype="float32"):
    normal = np.random.default_rng(0).normal
    return tuple(normal(size=(arrays, *shape)).astype(dtype)), tuple(np.float32(normal(size=(parameters, *shape[-2:]))))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(formula, implementation, arrays, parameters):
    (results, first), pull = jax.vjp(lambda *x: tokenwise(formula, *x, implementation), arrays, parameters)
    seeds = tuple(x[..., ::-1] for x in arrays[: len(results)]), first
    return dict(enumerate(jax.tree.leaves((results, pull(seeds)))))


def check(formula, implementation, *given):
    with jax.enable_x64():
        want = jax.device_get(run(formula, "reference", *jax.tree.map(np.float64, given)))
    assert_close(run(formula, implementation, *given), want, given[0][0].dtype.name)


@pytest.mark.parametrize("formula", FORMULAS, ids=str)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 17, 20, 40), "bfloat16"), ((16, 1, 2100), "float32")])
def test_results_and_gradients(kernels, formula, shape, dtype):
    check(formula[0], kernels, *arguments(*formula[1:], shape, dtype))


def test_a_key_of_zeros(kernels):
    arrays, parameters = arguments(7, 6, (16, 2, 8))
    arrays[1][3] = 0
    check("operands", kernels, arrays, parameters)


@pytest.mark.parametrize("transform", ["grad(vmap)", "shard_map"])
def test_a_shared_parameters_gradient_is_summed(kernels, transform):
    def loss(implementation, weight, x):
        return (tokenwise("layer_norm", (x,), (weight, bias), implementation)[0][0] ** 2).sum()

    rows, (weight, bias) = arguments(1, 2, (4, 16, 1, 8))
    got = summed_gradient(transform, kernels, functools.partial(loss, kernels), weight, rows)
    assert_close({"dweight": got}, {"dweight": jax.grad(loss, 1)("xla", weight, *rows)}, "float32")
