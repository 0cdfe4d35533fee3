"""Calls chained through the state equal one call."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, call, cotangents, differentiate, exact, job, sized, tokens

from jaxlin.kernels import passes
from jaxlin.kernels.plans import Launch


@pytest.mark.parametrize("cuts", [(0, 37, 96), (0, 1, 2, 96)], ids=["37+59", "1+1+94"])
@pytest.mark.any_op
def test_chained_calls(sample, implementation, cuts):
    def chained(initial_state, **sequences):
        outs, state = [], initial_state
        for start, stop in itertools.pairwise(cuts):
            piece = tokens(sequences, slice(start, stop))
            out, state = call(**piece, initial_state=state, implementation=implementation)
            outs.append(out)
        return jnp.concatenate(outs, -3), state

    arrays = sample(T=96, lead=sized((), (2,)))
    dout, dstate = cotangents(arrays)
    step = jax.jit(differentiate, static_argnums=0)
    for seeds in (dout, dstate), (None, dstate):
        assert_close(step(chained, arrays, seeds), exact(arrays, seeds))


# The kernels update the state in place when decoding, and on Hopper in RWKV7's wide heads.
in_place = pytest.mark.parametrize(("T", "K"), [(3, 16), pytest.param(130, 128, marks=pytest.mark.gpu)])


@in_place
def test_a_donated_state_leaves_the_other_inputs_intact(sample, kernels, T, K):
    arrays = sample(T=T, K=K, V=K)
    on_device = jax.tree.map(jnp.array, arrays)
    state = on_device.pop("initial_state")
    step = jax.jit(lambda S, x: call(**x, initial_state=S, implementation=kernels), donate_argnums=0)
    out, state = step(state, on_device)
    assert_close(exact(arrays), {"out": out, "state": state})
    assert all(np.array_equal(x, arrays[name]) for name, x in on_device.items())


@in_place
def test_a_state_that_is_not_donated_stays_intact(sample, kernels, T, K):
    arrays = sample(T=T, K=K, V=K)
    plan = passes.forward(job("rwkv7", T, K, K), False)
    assert any(x.start for step in plan if isinstance(step, Launch) for x in jax.tree.leaves(step.writes))
    state = jnp.array(arrays["initial_state"])
    final = call(**arrays | {"initial_state": state}, implementation=kernels)[1]
    assert_close({"state": final}, {"state": exact(arrays)["state"]})
    np.testing.assert_array_equal(state, arrays["initial_state"])
