"""Retention's decays, and its explicit T x T form."""

import functools

import jax
import numpy as np
import pytest
from harness import assert_close, assert_identical, check, sample, sized

import jaxlin


def test_the_defaults_give_retnets_parallel_form_and_stay_causal(implementation):
    """From head 3 on, gamma is 1 in bfloat16."""
    H = sized(5, 32)
    q, k, v, _, _ = sample("retention", T=100, K=16, V=16, lead=(), H=H).values()
    gamma, distance = 1 - 2.0 ** (-5 - np.arange(H)), np.subtract.outer(np.arange(100), np.arange(100))
    scores = np.einsum("ihk,jhk->hij", np.float64(q), np.float64(k)) / 4 * np.tril(gamma[:, None, None] ** distance)
    out, _ = jaxlin.retention(q, k, v, implementation=implementation)
    assert_close({"out": out}, {"out": np.einsum("hij,jhv->ihv", scores, np.float64(v))})

    k[-1], v[-1] = k[0], v[0]
    assert_identical(jaxlin.retention(q, k, v, implementation=implementation)[0][:-1], out[:-1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("log_gamma", [0, -0.6065, -2, -1e4, -np.inf, [-0.01, -1, -5]], ids=str)
def test_any_decay(implementation, log_gamma, dtype):
    check(implementation, sample("retention", dtype=dtype, lead=(1,), H=3, log_gamma=log_gamma))


def test_the_decay_gradient_does_not_drift_with_length(implementation):
    check(
        implementation,
        sample("retention", T=sized(700, 4096), K=16, V=16, lead=(), H=3, log_gamma=[-0.3, -0.01, -1e-4]),
    )


@pytest.mark.parametrize("T", [257, 512, 700])
def test_the_gradient_of_q_replays_whole_and_ragged_intervals(kernels, T):
    check(kernels, sample("retention", T=T, lead=(), H=sized(1, 3)))


@pytest.mark.on_kernels
def test_retnets_real_heads(implementation):
    check(implementation, sample("retention", T=sized(33, 70), K=256, V=428, lead=(), H=1))


def test_a_state_that_outweighs_its_tokens(kernels):
    arrays = sample("retention", T=40, K=128, V=100, lead=(1,), H=2)
    del arrays["initial_state"]
    check(kernels, arrays, resets=np.arange(40) == 3)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.exhaustive)])
def test_the_decay_gradient_stays_fine_where_time_is_cut(kernels, dtype):
    """A head's terms can add up to nearly 0, so the error must be far below the limit where they do not."""
    arrays = sample("retention", T=800, K=80, V=24, dtype=dtype, lead=(), H=sized(1, 2), log_gamma=-0.002)
    check(kernels, arrays, tolerances={"dlog_gamma": 5e-5})


def test_a_device_that_may_hold_only_some_heads_must_be_given_their_decays():
    def mapped(function, shape):
        mesh = jax.make_mesh(shape, ("time", "heads"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
        specs = jax.P("time", "heads"), jax.P("heads")
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs))(x, log_gamma)

    def layer(x, log_gamma, **options):
        return jaxlin.retention(x, x, x, log_gamma=log_gamma, implementation="reference", **options)

    x, log_gamma = np.ones((8, 4, 1), "float32"), jaxlin.retnet_log_gamma(4)
    split, want = functools.partial(layer, time_axis_name="time"), layer(x, None)[0]
    np.testing.assert_allclose(mapped(split, (2, 2))[0], want, 1e-6)
    np.testing.assert_allclose(mapped(lambda x, _: split(x, None), (2, 1))[0], want, 1e-6)
    with pytest.raises(ValueError, match=r"over \('heads',\), got None.* jaxlin.retnet_log_gamma\(H\)"):
        mapped(lambda x, _: split(x, None), (2, 2))
    with pytest.raises(ValueError, match="expected log_gamma inside a shard_map or pmap"):
        jax.pmap(lambda x: layer(x, None), in_axes=2, devices=jax.devices("cpu")[:2])(x.reshape(8, 2, 2, 1))
