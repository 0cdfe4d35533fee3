"""`cu_seqlens`: a first and a last state for each packed document."""

import functools
import re

import blocks
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_token_shift_mix as shift
from harness import assert_close, assert_identical, differentiate, sized, with_nan

pytestmark = pytest.mark.usefixtures("short_chunks")
T, K = sized((75, 16), (300, 64))
# An empty document, one longer than a piece, and padding at both ends.
BORDERS = np.array([[0, 3, 3, T], [2, 70, 71, T - 2]])
MASK = np.arange(T) % 9 != 4
INSIDE = (BORDERS[:, :-1, None] <= np.arange(T)) & (np.arange(T) < BORDERS[:, 1:, None])  # [rows, N, T]


def one_by_one(function, mask, initial_state, **arrays):
    """Each document as a call of its own, with all other tokens masked."""

    def alone(inside, state):
        return function(**arrays, initial_state=state, mask=inside & mask[None])

    outs, states = jax.vmap(alone, (1, 1), (0, 1))(INSIDE, initial_state)
    return outs.sum(0), states


def case(sample):
    arrays = sample(T=T, K=K, V=K, H=1, initial_state=0)
    arrays["initial_state"] = blocks.noise(2, 3, 1, K, K)
    return arrays, (harness.cotangents(arrays)[0], blocks.noise(2, 3, 1, K, K, seed=1))


@pytest.mark.any_op
def test_documents_equal_separate_calls_and_are_sealed(sample, implementation):
    arrays, seeds = case(sample)
    arrays = with_nan(arrays, INSIDE.any(1) & MASK)
    run = functools.partial(harness.run, implementation, seeds=seeds, cu_seqlens=BORDERS, mask=MASK)
    scan = functools.partial(one_by_one, functools.partial(harness.call, implementation="reference"), MASK)
    with jax.enable_x64():
        want = jax.device_get(jax.jit(functools.partial(differentiate, scan))(jax.tree.map(np.float64, arrays), seeds))
    got = run(arrays)
    assert_close(got, want)
    assert_identical(got["state"][0, 1], arrays["initial_state"][0, 1])

    arrays["k"][1, 10], arrays["initial_state"][1, 0] = np.nan, np.inf
    spoilt, others = run(arrays), np.arange(T) >= np.array([[0], [70]])
    assert np.isnan(spoilt["state"][1, 0]).any()
    assert_identical(*({name: y[others] for name, y in harness.per_token(x).items()} for x in (spoilt, got)))
    assert_identical(*([x[name][1, 1:] for name in ("state", "dinitial_state")] for x in (spoilt, got)))


@pytest.mark.gpu
@pytest.mark.pairs
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("K", "V"), [(64, 64), (24, 40), (128, 128), (136, 256)])
def test_many_documents_with_harsh_and_careful_chunks(sample, gpu_kernels, K, V, dtype):
    arrays = harness.with_careful_chunks(sample(T=700, K=K, V=V, dtype=dtype, H=2))
    if "log_w" in arrays:
        arrays["log_w"][:, [130, 270]] = -7
    borders = np.array([[0, 0, 1, 65, 129, 600, 700], [5, 64, 64, 300, 301, 650, 650]])
    arrays["initial_state"], dstate = blocks.noise(2, 2, 6, 2, K, V)
    harness.check(gpu_kernels, arrays, (harness.cotangents(arrays)[0], dstate), cu_seqlens=borders)


def test_a_scale_in_float16_under_vmap_and_checkpoint_on_a_mesh(kernels):
    arrays = harness.sample("rwkv6", T=T, K=K, V=K, H=1, dtype="float16")
    u, state = arrays.pop("u"), arrays.pop("initial_state")[0]
    devices = harness.devices_for(kernels)[:2]
    rows = jax.NamedSharding(jax.make_mesh((len(devices),), ("rows",), devices=devices), jax.P("rows"))

    def loss(implementation, arrays, borders):
        row = functools.partial(harness.call, u=u, initial_state=state, scale=0.5, implementation=implementation)
        return harness.total(jax.vmap(jax.checkpoint(lambda x, y: row(**x, cu_seqlens=y)))(arrays, borders))

    gradients = jax.jit(jax.grad(loss, 1), static_argnums=0)
    got = gradients(kernels, *jax.device_put((arrays, BORDERS), rows))
    assert_close(got, gradients("reference", arrays, BORDERS))


def test_one_state_for_all_documents_gets_the_gradient_of_each():
    arrays, seeds = case(functools.partial(harness.sample, "retention", dtype="float32"))
    tuned = arrays["initial_state"][0, 0]
    each, shared = (
        harness.run("reference", arrays | {"initial_state": state}, seeds, cu_seqlens=BORDERS)
        for state in (np.broadcast_to(tuned, (2, 3, *tuned.shape)), tuned)
    )
    assert_close(shared, each | {"dinitial_state": each["dinitial_state"].sum((0, 1))}, "float32")


@pytest.mark.parametrize(
    "implementation",
    ["xla", pytest.param("interpret", marks=pytest.mark.exhaustive), pytest.param("triton", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_the_token_shift(implementation):
    arrays, (seed, _) = shift.sample(T, 8, 2, "float32")
    arrays = {"x": arrays["x"][:2], "mix": arrays["mix"], "initial_state": blocks.noise(2, 3, 8)}
    packed = functools.partial(shift.stacked, implementation, cu_seqlens=BORDERS, mask=MASK)
    scan = functools.partial(one_by_one, functools.partial(shift.stacked, "reference"), MASK)
    seeds = seed[:, :2], blocks.noise(2, 3, 8, seed=1)
    with jax.enable_x64():  # which must not widen the indices
        assert_close(*(jax.jit(functools.partial(differentiate, f))(arrays, seeds) for f in (packed, scan)), "float32")


@pytest.mark.parametrize("kind", harness.only(blocks.MODULES, "retnet".__eq__))
def test_a_block_on_an_explicit_mesh(kind):
    x, borders = blocks.noise(2, 6, blocks.C), np.array([0, 2, 5])
    call = jax.jit(functools.partial(blocks.block, kind, blocks.parameters(kind), implementation="reference"))
    tuned = jax.tree.map(lambda y: y[0], call(x, mask=np.ones(6, bool))[1])
    alone = [call(x, tuned, mask=(start <= np.arange(6)) & (np.arange(6) < stop)) for start, stop in [(0, 2), (2, 5)]]
    want = alone[0][0] + alone[1][0], jax.tree.map(lambda *y: jnp.stack(y, 1), alone[0][1], alone[1][1])
    x[:, 5] = np.nan
    mesh = jax.make_mesh((2, 2), ("rows", "time"), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows", "time")))
    got = call(sharded, jax.device_get(tuned), cu_seqlens=borders)
    assert_close(blocks.by_path(got), blocks.by_path(want), "float32")


def test_traced_borders_are_clipped_and_no_tokens_leave_the_states_alone():
    def counts(borders, T=4):
        x = jnp.ones((T, 1, 1))
        arguments = {"log_gamma": jnp.zeros(1), "initial_state": jnp.full((1, 1, 1), 10.0), "cu_seqlens": borders}
        return harness.call(q=x, k=x, v=x, **arguments, implementation="reference")[1].ravel()

    assert jax.jit(counts)(np.array([-5, 3, 1, 99])).tolist() == [13, 10, 11]
    assert counts(np.zeros(3, "uint8"), 0).tolist() == [10, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens": np.array([0, 5, 3])}, "cu_seqlens must rise from 0 or more to at most T = 9, got [0 5 3]"),
        ({"cu_seqlens": jnp.array([0, 10])}, "cu_seqlens must rise"),
        ({"cu_seqlens": np.array([-1, 2])}, "cu_seqlens must rise"),
        ({"cu_seqlens": np.array([0])}, "cu_seqlens must have shape [..., N + 1] for N >= 1, got (1,)"),
        ({"cu_seqlens": np.array([0.0, 2])}, "cu_seqlens must be of an integer dtype"),
        ({"resets": np.zeros(9, bool)}, "expected cu_seqlens without resets and segment_ids"),
        ({"time_axis_name": "t"}, "expected cu_seqlens without time_axis_name"),
        ({}, "with cu_seqlens, initial_state must have shape [..., N, H, K, V] = (2, 2, 1, 4, 4), or no leading"),
    ],
)
def test_bad_borders_are_refused_under_jit_too(options, message):
    arguments = harness.sample(T=9, K=4, V=4, H=1) | {"cu_seqlens": np.array([0, 4, 9])} | options
    with pytest.raises((TypeError, ValueError), match=f"^rwkv7: {re.escape(message)}"):
        jax.eval_shape(lambda: harness.call(**arguments))
