"""Calls chained through the state equal one call."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, call, cotangents, differentiate, exact, tokens


@pytest.mark.parametrize("cuts", [(0, 37, 96), (0, 1, 2, 96)], ids=["37+59", "1+1+94"])
def test_chained_calls(sample, implementation, cuts):
    def chained(initial_state, **sequences):
        outs, state = [], initial_state
        for start, stop in itertools.pairwise(cuts):
            piece = tokens(sequences, slice(start, stop))
            out, state = call(**piece, initial_state=state, implementation=implementation)
            outs.append(out)
        return jnp.concatenate(outs, -3), state

    arrays = sample(T=96)
    dout, dstate = cotangents(arrays)
    step = jax.jit(differentiate, static_argnums=0)
    for seeds in (dout, dstate), (None, dstate):
        assert_close(step(chained, arrays, seeds), exact(arrays, seeds))


def test_a_donated_state_leaves_the_other_inputs_intact(sample, implementation):
    arrays = sample()
    on_device = jax.tree.map(jnp.array, arrays)
    state = on_device.pop("initial_state")
    step = jax.jit(lambda S, x: call(**x, initial_state=S, implementation=implementation), donate_argnums=0)
    out, state = step(state, on_device)
    assert_close(exact(arrays), {"out": out, "state": state})
    assert all(np.array_equal(x, arrays[name]) for name, x in on_device.items())


def test_a_state_that_is_not_donated_stays_intact(sample, implementation):
    arrays = sample()
    state = jnp.array(arrays["initial_state"])
    jax.block_until_ready(call(**arrays | {"initial_state": state}, implementation=implementation))
    np.testing.assert_array_equal(state, arrays["initial_state"])
