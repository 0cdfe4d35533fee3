"""A NaN leaves every other row and head untouched, bit for bit, and does not outlive its document."""

import functools

import harness
import jax
import numpy as np
import pytest
import test_token_shift_mix as shift
from harness import assert_identical, cotangents, differentiate, run
from test_time_axis import split


def assert_isolated(implementation, arrays, **options):
    """Poison each argument and each cotangent in turn, in row 0 and head 1."""
    seeds, (rows, _, H, _) = cotangents(arrays), arrays["v"].shape
    clean = run(implementation, arrays, seeds, **options)
    for name, x in (arrays | dict(enumerate(seeds))).items():
        if name in ("u", "log_gamma"):
            continue
        place = (0, 1, 5, 5) if name in ("initial_state", 1) else (0, 0, 1, 5)
        kept, x[place] = x[place], np.nan
        got = run(implementation, arrays, seeds, **options)
        x[place] = kept
        assert any(np.isnan(y).any() for y in got.values())
        for result in got:
            if result in ("du", "dlog_gamma"):
                assert_identical(*(np.delete(each[result], 1, 0) for each in (got, clean)))
            else:
                heads = (np.moveaxis(each[result], 1 if "state" in result else 2, 1) for each in (got, clean))
                assert_identical(*(np.delete(y.reshape(rows * H, -1), 1, 0) for y in heads))


@pytest.mark.on_kernels
def test_narrow_heads(sample, implementation):
    assert_isolated(implementation, sample(T=9, K=8, V=8, H=2))


@pytest.mark.gpu
@pytest.mark.parametrize("op", harness.ARGUMENTS)
@pytest.mark.parametrize(("T", "K", "packed"), [(130, 64, False), (130, 64, True), (130, 128, False), (838, 64, False)])
def test_wide_packed_and_long_heads(gpu_kernels, op, T, K, packed):
    options = {"resets": np.tile(np.arange(T) == 70, (2, 1)), "mask": np.ones((2, T), bool)} if packed else {}
    assert_isolated(gpu_kernels, harness.sample(op, T, K, K), **options)


@pytest.mark.any_op
def test_decoding(sample, implementation):
    arrays = sample(T=1, K=8, V=8, H=3)
    clean = harness.call(**arrays, implementation=implementation)
    arrays["k"][0, 0, 1, 5] = np.nan
    got = harness.call(**arrays, implementation=implementation)
    assert np.isnan(got[1][0, 1]).any()
    assert_identical(*([np.delete(np.reshape(y, (6, -1)), 1, 0) for y in each] for each in (got, clean)))


def test_the_token_shift(implementation):
    step = jax.jit(functools.partial(differentiate, functools.partial(shift.stacked, implementation)))
    arrays, seeds = shift.sample(T=5, C=20, M=2)
    clean = step(arrays, seeds)
    arrays["x"][1], arrays["initial_state"][1], seeds[0][:, 1], seeds[1][1] = np.nan, np.nan, np.nan, np.nan
    got = step(arrays, seeds)
    assert np.isnan(got["dx"][1]).all()
    assert_identical(
        *([x["out"][:, ::2], x["state"][::2], x["dx"][::2], x["dinitial_state"][::2]] for x in (got, clean))
    )


def assert_sealed(implementation, arrays, resets, place, clean_from, mask=True):
    """Spoil one token of each argument in turn, and of all at once, then the initial state."""
    T, seeds = arrays["v"].shape[1], cotangents(arrays)
    options = {"resets": np.isin(np.arange(T), resets)[None], "mask": np.broadcast_to(mask, (1, T))}
    names = [name for name in arrays if name in harness.SEQUENCES]
    want = harness.exact(arrays, seeds, **options)
    for spoilt in [*([name] for name in names if name not in "rq"), names, ["initial_state"]]:
        changed = {name: arrays[name].copy() for name in spoilt}
        for name, x in changed.items():
            x[0, 0 if name == "initial_state" else place] = np.inf if name == "v" else np.nan
        got = run(implementation, arrays | changed, seeds, **options)
        later = (
            {name: x[:, clean_from:] for name, x in harness.per_token(y).items()} | {"state": y["state"]}
            for y in (got, want)
        )
        harness.assert_close(*later)
        assert not np.isfinite(np.float32(got["out"][0, 0 if spoilt == ["initial_state"] else place + 1])).all()


@pytest.mark.parametrize(("resets", "clean_from"), [([40], 64), ([64, 80], 64)], ids=["within", "at_a_border"])
@pytest.mark.pairs
def test_a_reset_ends_a_nan_by_the_next_chunk(sample, implementation, resets, clean_from):
    assert_sealed(implementation, sample(T=90, K=16, V=8, lead=(1,), H=1), resets, 35, clean_from)


@pytest.mark.gpu
@pytest.mark.parametrize("op", harness.ARGUMENTS)
@pytest.mark.parametrize(("K", "dtype"), [(64, "bfloat16"), (128, "float16"), (160, "bfloat16")])
def test_a_reset_ends_a_nan_in_wide_heads_and_across_stretches(gpu_kernels, op, K, dtype):
    arrays, mask = harness.sample(op, 838, K, K, dtype, (1,), 2), np.arange(838) % 50 != 20
    harsh = {"log_w": np.full_like(arrays["log_w"], -0.8)} if "log_w" in arrays else {}
    for resets, place, clean_from in ([40, 128], 10, 64), ([128, 140], 10, 128), ([300], 10, 320), ([30, 50], 35, 64):
        for each in arrays, arrays | harsh:
            assert_sealed(gpu_kernels, each, resets, place, clean_from, mask)


@pytest.mark.parametrize("implementation", ["xla", "interpret"], indirect=True)
def test_a_reset_ends_a_nan_across_devices(sample, implementation):
    arrays, resets = sample(T=96, K=16, V=8, lead=(1,), H=1), np.arange(96)[None] == 40
    want = harness.call(**arrays, resets=resets, implementation="reference")
    arrays["v"][0, 5] = np.inf
    function = functools.partial(harness.call, implementation=implementation)
    out, state = jax.jit(functools.partial(split, function, 3))(arrays | {"resets": resets})
    harness.assert_close({"out": out[:, 64:], "state": state}, {"out": want[0][:, 64:], "state": want[1]})
