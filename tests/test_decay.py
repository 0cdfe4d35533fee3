"""Every log_w <= 0 is right."""

import numpy as np
import pytest
from harness import HEADS, TOKENS, assert_close, call, check, cotangents, exact, run, sample, sized


def spikes(base, value, places):
    log_w = np.full((TOKENS, 1, 1), base)
    log_w[places] = value
    return log_w


both_ops = pytest.mark.parametrize("op", ["rwkv7", "rwkv6"])

NOISE = np.random.default_rng(3).normal(size=(TOKENS, HEADS, 64))
DECAYS = {
    "spikes": spikes(-0.1, -200, [15, 16, 32]),
    "inf": spikes(-0.1, -np.inf, [10]),
    "harsh_between_mild_chunks": spikes(-0.01, -3, [TOKENS // 2 + 5]),
    "none": 0,
    "fastest_of_rwkv7": -0.6065,
    "just_mild": -0.75,
    "just_harsh": -0.76,
    "all_2": -2,
    "all_10": -10,
    "all_1e4": -1e4,
    "unbounded": -np.exp(NOISE + np.linspace(-6, 1, 64)),
    "one_harsh_channel": np.where(np.arange(64) == 37, -30, -0.01),
}


@pytest.mark.parametrize(
    ("dtype", "log_w_dtype"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float16", "float16"), ("float32", "float32")],
)
@pytest.mark.parametrize("decay", DECAYS)
@both_ops
@pytest.mark.pairs
def test_any_decay(implementation, op, decay, dtype, log_w_dtype):
    check(implementation, sample(op, dtype=dtype, lead=(1,), log_w_dtype=log_w_dtype, log_w=DECAYS[decay]))


@pytest.mark.parametrize("implementation", ["xla", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True)
def test_long_harsh_rwkv6_in_wide_ragged_float32_heads(implementation):
    log_w = -np.exp(np.random.default_rng(4).normal(size=(1024, sized(1, 4), 100)))
    check(
        implementation,
        sample("rwkv6", T=1024, K=100, V=120, dtype="float32", lead=(sized(1, 4),), H=sized(1, 4), log_w=log_w),
    )


@pytest.mark.on_kernels
def test_harsh_decays_in_wide_ragged_heads(implementation):
    log_w = -np.exp(np.random.default_rng(4).normal(size=(1, 70, 2, 100)))
    check(implementation, sample(T=70, K=100, V=120, lead=(1,), H=2, log_w=log_w))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@both_ops
@pytest.mark.on_kernels
def test_each_head_is_right_on_its_own(implementation, op, dtype):
    arrays = sample(op, dtype=dtype, lead=(1,), H=3, log_w=np.array([-0.01, -1, -5])[:, None])
    got, want = run(implementation, arrays), exact(arrays)
    for head in range(3):
        alone = [{name: x.take(head, -3 if "state" in name else -2) for name, x in y.items()} for y in (got, want)]
        assert_close(*alone, dtype)


@both_ops
def test_the_gradient_of_an_unbounded_decay_parameter(implementation, op):
    arrays = sample(op, lead=(1,), log_w=DECAYS["unbounded"])
    got, want = (
        {"dz": np.float64(x["dlog_w"]) * arrays["log_w"]} for x in (run(implementation, arrays), exact(arrays))
    )
    assert_close(got, want)


@both_ops
def test_a_slow_float32_decay_is_not_rounded_away(implementation, op):
    T = sized(768, 4096)
    arrays = sample(op, T=T, lead=(), H=1, log_w_dtype="float32", log_w=-0.001, k=0, a=0, b=0)
    _, state = call(**arrays, implementation=implementation)
    np.testing.assert_allclose(state, np.exp(-0.001 * T) * arrays["initial_state"], rtol=5e-4)


@pytest.mark.parametrize(("op", "fastest"), [("rwkv7", -0.5), ("rwkv6", 1)])
def test_the_decay_gradient_does_not_drift_with_length(implementation, op, fastest):
    log_w = -np.exp(np.random.default_rng(5).uniform(-8, fastest, size=(sized(768, 4096), 1, 64)))
    check(implementation, sample(op, T=len(log_w), lead=(), H=1, log_w=log_w))


@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_tiny_and_huge_cotangents(implementation, size):
    arrays = sample(lead=(1,), log_w=-0.75)
    seeds = tuple((x.astype("float32") * size).astype(x.dtype) for x in cotangents(arrays))
    got, want = run(implementation, arrays, seeds), exact(arrays, seeds)
    assert_close(*({name: np.float64(x) / size for name, x in y.items()} for y in (got, want)))


@pytest.mark.parametrize("sizes", [(5.6e3,) * 4, (1.8e-4,) * 4, (1, 1e15, 1, 1), (1e-15, 1, 1, 1)], ids=str)
def test_the_range_of_magnitudes(implementation, sizes):
    """Of r, k, v and the cotangent, under the strongest decay that takes the mild form."""
    arrays, (r, k, v, dout) = sample(T=64, lead=(), H=1, log_w=-0.75), sizes
    factors = {"r": r, "k": k, "v": v, "initial_state": k * v}
    arrays |= {name: (np.float32(arrays[name]) * x).astype(arrays[name].dtype) for name, x in factors.items()}
    seeds = tuple(
        (np.float32(x) * y).astype(x.dtype) for x, y in zip(cotangents(arrays), (dout, r * dout), strict=True)
    )
    got, want = run(implementation, arrays, seeds), exact(arrays, seeds)
    assert_close(*({name: np.float64(x[name]) / abs(want[name]).max() for name in x} for x in (got, want)))


@pytest.mark.parametrize("K", [2, 8, 16, 24])
def test_few_channels_that_hardly_decay(kernels, K):
    check(kernels, sample(T=128, K=K, V=32, lead=(1,), H=sized(1, 3), log_w=-0.001))


@both_ops
def test_keys_beyond_the_range_of_float16_queries(kernels, op):
    arrays = sample(op, T=40, lead=(), H=1, log_w=DECAYS["all_2"])
    arrays |= {"r": arrays["r"].astype("float16"), "k": (arrays["k"] * 1e6).astype("bfloat16")}
    assert_close({"out": call(**arrays, implementation=kernels)[0]}, {"out": exact(arrays)["out"]})
