"""What only a GPU can show: miscompiles, races, launch limits and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_identical, cotangents, differentiate, exact, run, run_traced, sample, tokens
from test_lowering import CONFIGURATIONS

import jaxlin


def crowded(op="rwkv7", K=64, V=64, dtype="bfloat16", log_w_dtype=None, packed=True):
    """Arguments with more heads than a GPU runs at once, and with mild and harsh chunks side by side."""
    rng = np.random.default_rng(8)
    arrays = sample(op, T=200, K=K, V=V, dtype=dtype, log_w_dtype=log_w_dtype, lead=(6,))
    if "log_w" in arrays:
        arrays["log_w"][rng.random((6, 200, 3)) < 0.01] = -7
    return arrays, {"resets": rng.random((6, 200)) < 0.01, "mask": rng.random((6, 200)) < 0.99} if packed else {}


def assert_right_when_crowded(implementation, arrays, options):
    def repeat(x):
        return jnp.broadcast_to(x, (24, *x.shape))

    @jax.jit
    def step(*operands):
        arrays, seeds, options = jax.tree.map(repeat, operands)
        got = jax.vmap(functools.partial(run_traced, implementation))(arrays, seeds, options)
        return {name: x[-1] for name, x in got.items()}, jnp.array([(x == x[0]).all() for x in got.values()]).all()

    results = [jax.device_get(step(arrays, cotangents(arrays), options)) for _ in range(10)]
    assert_close(results[0][0], exact(arrays, **options), arrays["v"].dtype.name)
    for got, copies_agree in results:
        assert copies_agree
        assert_identical(got, results[0][0])


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "K", "V", "dtype"), CONFIGURATIONS)
def test_portable_configurations_are_right_and_repeatable(op, K, V, dtype):
    assert_right_when_crowded("triton_portable", *crowded(op, K, V, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("log_w_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_fastest_kernels_are_right_and_repeatable(log_w_dtype, packed):
    assert_right_when_crowded("triton", *crowded(log_w_dtype=log_w_dtype, packed=packed))


def test_a_nan_stays_in_its_head(kernels):
    arrays = sample()
    clean = run(kernels, arrays)
    arrays["log_w"][0, 3, 1, 5] = np.nan
    got = run(kernels, arrays)
    assert np.isnan(got["state"][0, 1]).any()
    for name in got:
        heads = [np.moveaxis(x[name], 1 if "state" in name else 2, 1) for x in (got, clean)]
        assert_identical(*(np.delete(x.reshape(6, -1), 1, 0) for x in heads))


def last_head(implementation, x, log_w, a, rows, heads):
    """The results and gradients in the last of many copies of a head. Sharing arrays saves memory."""

    @jax.jit
    def step(*arrays):
        x, log_w, a = (jnp.broadcast_to(y, (rows, len(y), heads, 64)) for y in arrays)
        x *= jnp.arange(rows)[:, None, None, None] == rows - 1
        arrays = {"r": x, "k": x, "v": x, "log_w": log_w, "a": a, "b": a}
        seeds = x, jnp.ones((rows, heads, 64, 64), "float32")
        got = differentiate(lambda **y: jaxlin.rwkv7(**y, implementation=implementation), arrays, seeds)
        return {name: y[-1, -1] if name == "state" else y[-1, :, -1] for name, y in got.items()}

    return jax.device_get(step(x, log_w, a))


def one_head(T):
    arrays = sample(T=T, lead=(), H=1)
    return arrays["v"], arrays["log_w"], (arrays["a"] / 16).astype("bfloat16")


def test_more_heads_than_a_grid_axis_holds(gpu_kernels):
    assert_identical(last_head(gpu_kernels, *one_head(3), 21846, 3), last_head(gpu_kernels, *one_head(3), 1, 3))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    arrays = one_head(32768)
    for implementation in "triton", "triton_portable":  # in turn, since each takes most of an 80 GB card
        try:
            got = last_head(implementation, *arrays, 17, 64)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            pytest.skip("needs 65 GB of free GPU memory")
        assert_identical(got, last_head(implementation, *arrays, 1, 64))


def test_more_chunks_than_a_grid_axis_holds(gpu_kernels):
    T, piece = 1_048_592, sample(T=208, lead=(), H=1)
    arrays, seeds = tokens(piece, np.arange(-T, 0) % 208), cotangents(piece)
    got = run(gpu_kernels, arrays, (seeds[0][np.arange(-T, 0) % 208], seeds[1]), resets=np.arange(T) == T - 208)
    want = exact(piece, resets=np.arange(208) == 0)
    del want["dinitial_state"]
    assert_close({name: x if "state" in name else x[-208:] for name, x in got.items()}, want)


def test_memory_beyond_inputs_and_outputs(gpu_kernels):
    hopper = gpu_kernels == "triton" and jaxlin.device.compute_capability() == 90
    v = jax.ShapeDtypeStruct((8, 4096, 3, 64), "bfloat16")
    arrays = dict.fromkeys(("r", "k", "v", "log_w", "a", "b"), v)
    state = jax.ShapeDtypeStruct((8, 3, 64, 64), "float32")

    def op(**arrays):
        return jaxlin.rwkv7(**arrays, implementation=gpu_kernels)

    def arrays_held(function, *arguments, **keywords):
        compiled = jax.jit(function).lower(*arguments, **keywords).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (2 * v.size)

    assert arrays_held(op, **arrays) < 0.001
    held = arrays_held(lambda x, seeds: differentiate(op, x, seeds), arrays | {"initial_state": state}, (v, state))
    assert held < (4 if hopper else 6.1)
