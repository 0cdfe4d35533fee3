"""Calls of a few tokens: one kernel, with the state updated in place."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import SEQUENCES, assert_close, assert_identical, call, exact, tokens, with_nan
from jax_triton.triton_lib import CUSTOM_CALL_TARGET_NAME


def decode(implementation, arrays, packing):
    """One call for each token, inside `scan`."""

    def step(state, token):
        return call(**arrays | token | {"initial_state": state}, implementation=implementation)[::-1]

    each = {name: x for name, x in arrays.items() if name in SEQUENCES} | packing
    state, outs = jax.lax.scan(
        step, arrays["initial_state"], {n: x.swapaxes(0, 1)[:, :, None] for n, x in each.items()}
    )
    return outs[:, :, 0].swapaxes(0, 1), state


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_prefill_then_steps_equal_one_call(sample, implementation, dtype):
    arrays = sample(T=80, dtype=dtype, log_w_dtype="float32")
    prefilled, state = call(**tokens(arrays, slice(70)), implementation=implementation)
    rest = tokens(arrays, slice(70, 80)) | {"initial_state": state}
    decoded, state = jax.jit(functools.partial(decode, implementation))(rest, {})
    want = exact(arrays)
    assert_close(want, {"out": jnp.concatenate([prefilled, decoded], 1), "state": state}, dtype)


@pytest.mark.on_kernels
def test_each_row_resets_and_waits_on_its_own(sample, implementation):
    """Row 1 starts a new request over a state of NaN, and row 2 is idle throughout."""
    mask, resets = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]]), np.array([[0, 1, 0, 1], [0, 1, 0, 0], [1] * 4])
    packing = {"resets": resets == 1, "mask": mask == 1}
    arrays = with_nan(sample(T=4, lead=(3,)), packing["mask"])
    arrays["initial_state"][1] = np.nan
    want = exact(arrays, **packing)
    stepped = jax.jit(functools.partial(decode, implementation))(arrays, packing)
    for out, state in stepped, call(**arrays, **packing, implementation=implementation):
        assert_close(want, {"out": out, "state": state})
        assert_identical(state[2], arrays["initial_state"][2])
        assert not out[mask == 0].any()


@pytest.mark.parametrize(("T", "K", "V"), [(1, 3, 1), (8, 100, 120), (2, 256, 512)])
def test_a_few_tokens_of_any_width_from_no_state(sample, kernels, T, K, V):
    arrays = sample(T=T, K=K, V=V, dtype="float32", lead=(), H=2, log_w=np.linspace(-3, 0, K), log_gamma=[-np.inf, -1])
    del arrays["initial_state"]
    out, state = call(**arrays, scale=0.5, implementation=kernels)
    assert_close(exact(arrays, scale=0.5), {"out": out, "state": state}, "float32")


@pytest.mark.parametrize("scanned", [False, True])
def test_a_donated_state_is_never_copied(sample, gpu_kernels, scanned):
    arrays, packing = sample(T=3, lead=(64,), H=4), {"resets": np.zeros((64, 3), bool)}
    state = arrays.pop("initial_state")

    def step(state, arrays, packing):
        arrays = arrays | {"initial_state": state}
        return (
            decode(gpu_kernels, arrays, packing) if scanned else call(**arrays, **packing, implementation=gpu_kernels)
        )

    compiled = jax.jit(step, donate_argnums=0).lower(state, arrays, packing).compile()
    assert compiled.as_text().count(f'custom_call_target="{CUSTOM_CALL_TARGET_NAME}"') == 1
    assert not re.search(r"f32\[64,4,64,64\]\S* (copy|fusion)\(", compiled.as_text())
    assert compiled.memory_analysis().alias_size_in_bytes == state.nbytes
