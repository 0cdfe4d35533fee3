"""What only a GPU can show: miscompiles, races, launch limits and memory."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_close,
    assert_identical,
    call,
    cotangents,
    differentiate,
    exact,
    per_token,
    run,
    run_traced,
    tokens,
)
from jax_triton.triton_lib import CUSTOM_CALL_TARGET_NAME
from test_lowering import CONFIGURATIONS, loss, shapes

import jaxlin
from jaxlin.kernels import levels

HALF_DTYPES = [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "float16")]


def crowded(op="rwkv7", K=64, V=64, dtype="bfloat16", log_w_dtype=None, packed=True, T=300):
    """Arguments with more heads than a GPU runs at once, and with every form of chunk side by side."""
    rng = np.random.default_rng(8)
    arrays = harness.sample(op, T=T, K=K, V=V, dtype=dtype, log_w_dtype=log_w_dtype, lead=(6,))
    if "log_w" in arrays:
        arrays["log_w"][rng.random((6, T, 3)) < 0.01] = -7
    options = {"resets": rng.random((6, T)) < 0.01, "mask": rng.random((6, T)) < 0.99} if packed else {}
    return harness.with_careful_chunks(arrays), options


def assert_right_when_crowded(implementation, arrays, options, states=True, copies=24):
    seeds = cotangents(arrays)
    if not states:
        arrays, seeds = {name: x for name, x in arrays.items() if name != "initial_state"}, (seeds[0], None)

    def repeat(x):
        return jnp.broadcast_to(x, (copies, *x.shape))

    @jax.jit
    def step(*operands):
        arrays, seeds, options = jax.tree.map(repeat, operands)
        got = jax.vmap(functools.partial(run_traced, implementation))(arrays, seeds, options)
        return {name: x[-1] for name, x in got.items()}, jnp.array([(x == x[:1]).all() for x in got.values()]).all()

    results = [jax.device_get(step(arrays, seeds, options)) for _ in range(10)]
    limits = harness.nudge_limits(arrays, seeds, **options) if "a" in arrays and arrays["v"].itemsize == 2 else {}
    assert_close(results[0][0], exact(arrays, seeds, **options), arrays["v"].dtype.name, **limits)
    for got, copies_agree in results:
        assert copies_agree
        assert_identical(got, results[0][0])
    operands = jax.device_put((arrays, seeds, options))
    assert np.all(jax.device_get([step(*operands)[1] for _ in range(300)]))  # a race may show in one call of a hundred


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "K", "V", "dtype"), CONFIGURATIONS)
def test_portable_configurations_are_right_and_repeatable(op, K, V, dtype):
    assert_right_when_crowded("triton_portable", *crowded(op, K, V, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "K", "dtype", "log_w_dtype"),
    [
        *(("rwkv7", K, *dtypes) for K in (64, 128) for dtypes in HALF_DTYPES),
        *(("rwkv6", 64, *dtypes) for dtypes in HALF_DTYPES),
        *((op, 40, "bfloat16", None) for op in ("rwkv7", "rwkv6")),
        ("rwkv6", 128, "bfloat16", None),
        *(("retention", K, "bfloat16", None) for K in (64, 128, 256)),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("states", [False, True])
def test_the_fastest_kernels_are_right_and_repeatable(op, K, dtype, log_w_dtype, packed, states):
    assert_right_when_crowded("triton", *crowded(op, K, K, dtype, log_w_dtype, packed), states)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "K", "copies"), [("rwkv7", 64, 16), ("rwkv7", 128, 8), ("rwkv6", 64, 16), ("rwkv6", 128, 4)]
)
@pytest.mark.parametrize("packed", [False, True])
def test_relays_are_right_and_repeatable(op, K, copies, packed):
    """A few more programs than an H100 holds, in three legs."""
    assert_right_when_crowded("triton", *crowded(op, K, K, packed=packed, T=1540), packed, copies)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [1, 16])
def test_retention_in_slim_and_in_small_blocks_is_right_and_repeatable(copies):
    assert_right_when_crowded("triton", *crowded("retention", packed=False), copies=copies)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_wide_stretches_are_right_and_repeatable(packed):
    assert_right_when_crowded("triton", *crowded("rwkv7", 128, 128, packed=packed, T=900), copies=1)


@pytest.mark.parametrize("op", harness.ARGUMENTS)
@pytest.mark.parametrize("packed", [False, True])
def test_stretches_are_right_and_repeatable(gpu_kernels, op, packed):
    assert_right_when_crowded(gpu_kernels, *crowded(op, packed=packed, T=1700), copies=2)


def last_head(implementation, one, rows, heads):
    """The results and gradients in the last of many copies of a head. Sharing arrays saves memory."""

    def repeat(x):
        return jnp.broadcast_to(x, (rows, len(x), heads, 64))

    @jax.jit
    def step(one):
        x = jnp.where(jnp.arange(rows)[:, None, None, None] == rows - 1, repeat(one["v"]), 0)
        arrays = {name: x for name in "rqkv" if name in one} | {n: repeat(one["a"] / 16) for n in "ab" if n in one}
        arrays |= {"log_w": repeat(one["log_w"])} if "log_w" in one else {}
        shared = {name: one[name].repeat(heads, 0) for name in ("u", "log_gamma") if name in one}
        seeds = x, jnp.ones((rows, heads, 64, 64), "float32")
        got = differentiate(functools.partial(call, **shared, implementation=implementation), arrays, seeds)
        return {name: y[-1, -1] if name == "state" else y[-1, :, -1] for name, y in got.items()}

    return jax.device_get(step(one))


def test_more_heads_than_a_grid_axis_holds(sample, gpu_kernels):
    one = sample(T=40, lead=(), H=1)
    assert_identical(last_head(gpu_kernels, one, 21846, 3), last_head(gpu_kernels, one, 1, 3))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    for op, implementation in itertools.product(harness.ARGUMENTS, ("triton", "triton_portable")):
        one = harness.sample(op, T=32768, lead=(), H=1)
        try:  # in turn, since each takes most of an 80 GB card
            got = last_head(implementation, one, 17, 64)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            pytest.skip("needs 65 GB of free GPU memory")
        assert_identical(got, last_head(implementation, one, 2, 64))


def test_more_chunks_than_a_grid_axis_holds(sample, gpu_kernels):
    T, piece = 1_048_592, sample(T=208, lead=(), H=1)
    arrays, seeds = tokens(piece, np.arange(-T, 0) % 208), cotangents(piece)
    got = run(gpu_kernels, arrays, (seeds[0][np.arange(-T, 0) % 208], seeds[1]), resets=np.arange(T) == T - 208)
    want = exact(piece, resets=np.arange(208) == 0)
    assert_close({name: x[-208:] for name, x in per_token(got).items()}, per_token(want))
    assert_close(got, {"state": want["state"]})


@pytest.mark.parametrize(
    ("op", "on_hopper", "portable"), [("rwkv7", 4, 6.1), ("rwkv6", 2.1, 3.1), ("retention", 0.4, 0.4)]
)
@pytest.mark.parametrize("rows", [40, 128])  # too many heads to be worth cutting time, and as many as the benchmarks'
def test_memory_beyond_inputs_and_outputs(gpu_kernels, op, on_hopper, portable, rows):
    hopper = gpu_kernels == "triton" and jaxlin.device.compute_capability() == 90
    arrays = shapes(op, T=4096, rows=rows)
    v, state = arrays["v"], jax.ShapeDtypeStruct((rows, 2, 64, 64), "float32")
    function = functools.partial(call, implementation=gpu_kernels)

    def arrays_held(function, *arguments, **keywords):
        compiled = jax.jit(function).lower(*arguments, **keywords).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (2 * v.size)

    masks = 0 if hopper or op == "retention" else levels.masks(jnp, 1 if op == "rwkv6" else 2, False).nbytes
    assert arrays_held(function, **arrays) - masks / (2 * v.size) < 0.002
    held = arrays_held(lambda *x: differentiate(function, *x), arrays | {"initial_state": state}, (v, state))
    assert held < (on_hopper if hopper else portable)


@pytest.mark.gpu
def test_retentions_default_decay_and_scale_cost_no_launch():
    x = shapes("retention")["q"]
    assert " fusion(" not in jax.jit(jaxlin.retention).lower(x, x, x).compile().as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("learned", [False, True])
def test_retention_scans_for_the_gradient_of_its_decay_only_if_that_is_wanted(learned):
    def gradients(arrays):
        return {name: x for name, x in jax.grad(loss)(arrays).items() if learned or name != "log_gamma"}

    text = jax.jit(gradients).lower(shapes("retention", T=300)).compile().as_text()
    assert text.count(f'custom_call_target="{CUSTOM_CALL_TARGET_NAME}"') == 2 + learned
