"""Lengths, widths, leading axes and dtypes."""

import harness
import jax.numpy as jnp
import numpy as np
import pytest
from harness import HEADS, assert_close, assert_identical, call, check, exact, run, sized


@pytest.mark.parametrize("T", [1, 63, 64, 65, 127])
@pytest.mark.pairs
def test_ragged_lengths(sample, implementation, T):
    check(implementation, sample(T=T, lead=sized((1,), (2,))))


def test_no_tokens_return_the_initial_state(sample, implementation):
    arrays = sample(T=0)
    got = check(
        implementation, arrays, segment_ids=np.zeros((2, 0), int), initial_segment_id=1, mask=np.ones((2, 0), bool)
    )
    assert_identical(got["state"], arrays["initial_state"])


@pytest.mark.any_op
def test_an_empty_batch(sample, implementation):
    assert check(implementation, sample(lead=(0,)))["state"].shape == (0, HEADS, 64, 64)


@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [
        (100, 120, "bfloat16"),
        (60, 100, "float32"),
        pytest.param(128, 192, "bfloat16", marks=pytest.mark.gpu),
        (8, 8, "bfloat16"),
        (3, 1, "float32"),
        (256, 64, "float32"),
        (256, 512, "bfloat16"),
    ],
)
def test_key_and_value_widths(sample, implementation, K, V, dtype):
    check(implementation, sample(T=sized(40, 70), K=K, V=V, dtype=dtype, lead=(1,), H=sized(1, 2)))


@pytest.mark.parametrize(
    ("dtype", "log_w_dtype"),
    [
        ("float32", "float32"),
        ("float16", "float16"),
        ("bfloat16", "float32"),
        ("bfloat16", "float16"),
        ("float16", "float32"),
    ],
)
def test_dtypes(sample, implementation, dtype, log_w_dtype):
    check(implementation, sample(dtype=dtype, lead=(1,), log_w_dtype=log_w_dtype))


@pytest.mark.parametrize(("op", "name"), [("rwkv7", "a"), ("rwkv7", "k"), ("rwkv6", "k"), ("retention", "k")])
@pytest.mark.on_kernels
def test_a_float32_input_among_16_bit_ones_keeps_its_precision(implementation, op, name):
    arrays = harness.sample(op, lead=(1,)) | {name: harness.sample(op, dtype="float32", lead=(1,))[name]}
    check(implementation, arrays, tolerances={"state": 2e-5, f"d{name}": 2e-5})


def test_xla_asks_for_whole_float32_products_in_both_passes(sample):
    """A CPU gives them unasked, so its results cannot show this."""
    arrays = sample(T=4, dtype="float32")
    text = harness.run_traced.lower("xla", arrays, harness.cotangents(arrays), {}).as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


@pytest.mark.parametrize("lead", [(), (2, 1, 2)])
@pytest.mark.any_op
def test_leading_axes(sample, implementation, lead):
    check(implementation, sample(T=40, lead=lead))


@pytest.mark.parametrize("which", [0, slice(1)], ids=["missing", "one"])
@pytest.mark.any_op
@pytest.mark.on_kernels
def test_the_initial_state_broadcasts_and_sums_its_gradient(sample, implementation, which):
    arrays = sample()
    check(implementation, arrays | {"initial_state": arrays["initial_state"][which]})


@pytest.mark.parametrize("uses_state", [False, True])
@pytest.mark.on_kernels
def test_the_initial_state_defaults_to_zeros(sample, implementation, uses_state):
    arrays = sample(initial_state=0)
    dout, dstate = harness.cotangents(arrays)
    want = exact(arrays, (dout, dstate * uses_state))
    del arrays["initial_state"], want["dinitial_state"]
    assert_close(run(implementation, arrays, (dout, dstate if uses_state else None)), want)


@pytest.mark.any_op
def test_numpy_inputs_with_fewer_tokens_than_heads_outside_jit(sample, implementation):
    arrays = sample(T=2, K=16, V=16, dtype="float32")
    out, state = call(**{name: np.float64(x) for name, x in arrays.items()}, implementation=implementation)
    assert_close(exact(arrays), {"out": out, "state": state}, "float32")


@pytest.mark.any_op
@pytest.mark.on_kernels
def test_a_traced_scale_and_its_gradient(sample, implementation):
    arrays = sample()
    out = exact(arrays)["out"].astype(jnp.bfloat16)  # as the cotangent, so that the terms of dscale do not cancel
    check(implementation, arrays | {"scale": np.float32(0.3)}, (out, arrays["initial_state"]))
