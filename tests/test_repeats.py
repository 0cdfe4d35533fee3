"""RWKV7 where tokens repeat, which makes its chunked form ill-conditioned."""

import numpy as np
import pytest
from harness import check, cotangents, nudge_limits, repeated, with_nan

gpu = pytest.mark.gpu
# -a.b, the noise on the tokens, their period, and log_w.
REPEATS = [
    (0.05, 0.05, 1, -0.001),
    (0.95, 0.05, 1, -0.01),
    (1.0, 0, 1, -1e-4),
    (1.5, 0.05, 1, -0.001),
    (1.9, 0.05, 1, -0.001),
    (1.9, 1, 1, -0.001),
    (1.99, 0, 1, -0.001),
    (1.99, 0, 1, 0),
    (1.99, 0.05, 3, -0.001),
    (2, 0.6, 1, -1e-4),
    (1.5, 0.05, 1, -0.6),
]


def assert_right(implementation, arrays, seeds=None, **options):
    check(implementation, arrays, seeds, nudge_limits(arrays, seeds, **options), **options)


def each_head(cases, harsh=False, **sizes):
    """One call for each case. A harsh one has a channel that forgets quickly.

    There a reads the decayed state, as in KDA. Otherwise a state can grow without bound, and then the nudge is one
    random number, which the error passes by chance.
    """
    for rate, noise, period, log_w in cases:
        decays = np.where(harsh & (np.arange(sizes.get("K", 64)) == 3), -2, log_w)
        arrays = repeated(rate, noise, period=period, log_w=decays, **sizes)
        yield arrays | {"a": (arrays["a"] * np.exp(decays - log_w)).astype(arrays["a"].dtype)}


@pytest.mark.parametrize("harsh", [False, True])
@pytest.mark.pairs
def test_repeated_keys(implementation, harsh):
    on_a_gpu = implementation.startswith("triton")
    sizes = {"T": 512, "H": 4} if on_a_gpu else {"T": 128, "H": 1}
    for arrays in each_head(REPEATS if on_a_gpu else REPEATS[4::2], harsh, **sizes):
        assert_right(implementation, arrays)


@pytest.mark.parametrize(
    ("K", "V", "T", "dtype", "log_w_dtype"),
    [
        (8, 8, 300, "bfloat16", None),
        (16, 40, 300, "bfloat16", None),
        (24, 32, 1100, "float16", None),
        (64, 64, 1100, "bfloat16", "float32"),
        (128, 128, 300, "bfloat16", None),
        (96, 72, 1100, "float16", "float32"),
        (256, 160, 900, "bfloat16", None),
    ],
)
@pytest.mark.parametrize("harsh", [False, True])
def test_every_head_size_and_split_time(gpu_kernels, K, V, T, dtype, log_w_dtype, harsh):
    for arrays in each_head(REPEATS[1::2] + REPEATS[4::2], harsh, K=K, V=V, T=T, dtype=dtype, log_w_dtype=log_w_dtype):
        assert_right(gpu_kernels, arrays)


def test_float16_keys_that_repeat_exactly_do_not_drift(kernels):
    assert_right(kernels, repeated(1.99, 0, T=512, K=24, V=16, H=1, log_w=0, dtype="float16"))


def test_keys_that_are_decayed_ahead(kernels):
    assert_right(kernels, repeated(1.9, 0.05, T=96, K=16, V=130, H=1))


@pytest.mark.parametrize(("K", "T"), [(16, 100), *(pytest.param(K, 1100, marks=gpu) for K in (64, 128))])
def test_documents_gaps_and_a_repeated_cotangent(kernels, K, T):
    t = np.arange(T)
    options = {"resets": t % 400 == 75, "mask": t % 11 != 5}
    for harsh in False, True:
        (arrays,) = each_head([REPEATS[4]], harsh, K=K, V=K, T=T, H=2)
        dout, dstate = cotangents(arrays)
        assert_right(kernels, with_nan(arrays, options["mask"]), (dout[:, 0 * t], dstate), **options)


@gpu
@pytest.mark.parametrize("implementation", ["xla"], indirect=True)
def test_xla_on_a_gpu_does_not_round_its_products(implementation):
    assert_right(implementation, repeated(1.99, 0, T=512))
