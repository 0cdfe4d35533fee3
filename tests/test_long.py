"""Few heads and many tokens: time is cut into stretches that run side by side."""

import functools

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, call, check, cotangents, exact, run, sized, tokens, with_nan
from test_lowering import shapes

from jaxlin.kernels.hopper.plans import Tiling
from jaxlin.xla import chunks

T = 3 * 256 + 70  # four stretches, the last one ragged
H = sized(1, 2)
SLOW = -np.geomspace(1e-4, 0.02, 64)  # so that every stretch matters to the last


def long(op, **changes):
    slow = {"log_w": SLOW[: changes.get("K", 64)], "log_gamma": [-0.001, -0.004][: changes.get("H", H)]}
    return harness.sample(op, **{"T": T, "lead": (1,), "H": H} | slow | changes)


ops = pytest.mark.parametrize("op", harness.ARGUMENTS)


@pytest.mark.parametrize(
    ("heads", "T", "count"),
    [(2, T, 4), (32, 32768, 8), (32, 768, 1), (66, 4096, 4), (67, 4096, 1), (1, 2**20, 256), (12, 5000, 20)],
)
def test_stretches_fill_the_gpu_and_none_is_empty(heads, T, count):
    assert harness.job("rwkv7", T, H=heads).stretches == count


@pytest.mark.parametrize(
    ("warpgroups", "T", "legs"), [(264, 4096, 1), (265, 4096, 8), (288, 1540, 3), (288, 1000, 1), (512, 4096, 1)]
)
def test_a_relay_runs_where_the_last_wave_would_be_thin(warpgroups, T, legs):
    assert Tiling(harness.job("rwkv7", T, H=warpgroups)).legs == legs


@ops
@pytest.mark.any_op
def test_xla_in_groups_of_chunks_as_on_an_accelerator(op, monkeypatch):
    """Two groups of three chunks, the last of which is all padding."""
    monkeypatch.setattr(chunks, "_at_once", lambda elements: 4)
    check("xla", long(op, T=301, K=8, V=8, dtype="float32"), resets=np.arange(301) == 100)


@ops
@pytest.mark.parametrize("states", [False, True])
@pytest.mark.any_op
def test_no_history_is_lost(kernels, op, states):
    arrays = long(op)
    dout, dstate = cotangents(arrays)
    if not states:
        del arrays["initial_state"]
    check(kernels, arrays, (dout, dstate if states else None))


@ops
def test_documents_and_gaps_that_cross_stretches(kernels, op):
    """One reset in the second stretch, a wholly masked third, and a harsh chunk in each."""
    resets, mask = np.arange(T) == 300, (np.arange(T) % 7 > 0) & ~np.isin(np.arange(T), range(500, 780))
    arrays = long(op, log_w=np.where((np.arange(T) % 200 == 99)[:, None, None], -1, SLOW), log_w_dtype="float32")
    check(kernels, with_nan(arrays, mask), resets=resets, mask=mask)


@ops
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [
        pytest.param(40, 24, "float32", marks=pytest.mark.exhaustive),
        pytest.param(128, 192, "bfloat16", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.any_op
def test_other_widths(kernels, op, K, V, dtype):
    check(kernels, long(op, K=K, V=V, dtype=dtype, H=1, log_w=-0.003, log_gamma=-0.003))


@ops
def test_the_passes_may_cut_time_differently(gpu_kernels, op):
    """`vmap` over the cotangents gives the backward pass enough rows to need no stretches."""
    arrays = long(op)
    dout, dstate = cotangents(arrays)
    step = jax.vmap(lambda x: harness.run_traced(gpu_kernels, arrays, (dout * x.astype(dout.dtype), dstate * x), {}))
    assert_close({name: x[-1] for name, x in jax.jit(step)(jnp.ones(40)).items()}, exact(arrays))


@ops
def test_a_million_tokens_agree_with_chained_calls(gpu_kernels, op):
    piece = long(op, T=1021, log_gamma=[-1e-5, -0.004])
    arrays = tokens(piece, np.arange(2**20) % 1021)

    def chained(**x):
        def step(state, piece):
            return call(**x | piece | {"initial_state": state}, implementation=gpu_kernels)[::-1]

        pieces = {name: x[name].reshape(-1, 1, 512, 2, 64) for name in x if name in harness.SEQUENCES}
        state, outs = jax.lax.scan(step, x["initial_state"], pieces)
        return outs.reshape(x["v"].shape), state

    seeds = arrays["v"], piece["initial_state"]
    want = jax.jit(functools.partial(harness.differentiate, chained))(arrays, seeds)
    want.pop("du", None)  # which the scan adds up in bfloat16
    assert_close(run(gpu_kernels, arrays, seeds), jax.device_get(want))


@ops
def test_memory_grows_no_faster_than_time(gpu_kernels, op):
    def held(T):
        step = jax.grad(lambda x: call(**x, implementation=gpu_kernels)[0].sum())
        return jax.jit(step).lower(shapes(op, T=T, rows=1)).compile().memory_analysis().temp_size_in_bytes

    assert held(327680) <= 10 * held(32768)


@ops
def test_vmap_over_so_many_rows_that_time_is_no_longer_split(op):
    def loss(arrays):
        axes = {name: 0 if name in harness.SEQUENCES else None for name in arrays}
        return jax.vmap(lambda x: call(**x, implementation="interpret")[0], (axes,))(arrays).sum()

    arrays = shapes(op, T=T, rows=100)
    assert jax.eval_shape(jax.grad(loss), arrays) == arrays
