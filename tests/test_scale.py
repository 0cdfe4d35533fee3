"""In float16, whatever fits once it is scaled comes out right."""

import functools

import harness
import jax
import numpy as np
import pytest
from harness import assert_close, check, cotangents, differentiate, exact, with_nan
from test_time_axis import split

# The scale, then factors on the query, on k and v, and on the output's cotangent.
CASES = {
    "the output overflows unscaled": (1e-3, 30, 30, 1),
    "the query's gradient overflows unscaled": (1 / 64, 0.01, 4, 1000),
    "the query overflows scaled": (16, 8000, 0.01, 0.01),
    "the cotangent overflows scaled": (-16, 0.01, 0.01, 8000),
    "the query underflows scaled": (1e-6, 0.1, 300, 1000),
    "the gradients underflow if scaled twice": (1e-3, 1, 1, 0.1),
}


def case(op, name, T=20, K=32):
    scale, query, key, seed = CASES[name]
    arrays = harness.sample(op, T, K, 16, "float16", (1,), 1, initial_state=0)
    dout, dstate = cotangents(arrays)
    factors = {"r": query, "q": query, "k": key, "v": key}
    arrays = {name: x * factors.get(name, 1) for name, x in arrays.items()}
    return arrays, (dout * seed, 0 * dstate), np.float32(scale)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("op", harness.ARGUMENTS)
def test_results_and_gradients(implementation, op, name):
    arrays, seeds, scale = case(op, name)
    check(implementation, arrays, seeds, scale=scale)


@pytest.mark.parametrize("scale", [0, 1 / 64])
def test_the_gradient_of_scale_beside_masked_nans(kernels, scale):
    arrays, (_, dstate), _ = case("rwkv6", "the query's gradient overflows unscaled")
    mask = np.arange(20) % 3 > 0
    dout = with_nan({"v": np.float16(100 * exact(arrays, mask=mask)["out"])}, mask)["v"]  # dscale's terms do not cancel
    check(kernels, with_nan(arrays, mask) | {"scale": np.float32(scale)}, (dout, dstate), mask=mask)


def test_an_overflow_on_one_device_of_a_time_axis():
    arrays, (dout, dstate), scale = case("rwkv6", "the query's gradient overflows unscaled")
    dout[:, :10] /= 1000
    function = functools.partial(harness.call, scale=scale, implementation="interpret")
    got = jax.jit(functools.partial(differentiate, lambda **x: split(function, 2, x)))(arrays, (dout, dstate))
    assert_close(got, exact(arrays, (dout, dstate), scale=scale), "float16")


def test_beside_a_float32_input_the_scaled_query_is_not_rounded(kernels):
    arrays = harness.sample("rwkv6", 4, 16, 16, "float32", (), 1)
    arrays["r"] = arrays["r"].astype("float16")
    out, _ = harness.call(**arrays, scale=0.3, implementation=kernels)
    assert_close({"out": out}, {"out": exact(arrays, scale=0.3)["out"]}, "float32")
