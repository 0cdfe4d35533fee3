"""The kernels that an A100 (sm_80) or an RTX 4090 (sm_89) gets, run on the GPU at hand, which takes older PTX too."""

import functools
import re

import jax
import numpy as np
import pytest
import test_formulas as formulas
import test_token_shift_mix as token_shift
from harness import ARGUMENTS, assert_close, call, check, exact, sample, with_nan
from jax_triton.triton_lib import triton_kernel_call_lib

from jaxlin import device

pytestmark = pytest.mark.gpu
each_op = pytest.mark.parametrize("op", ARGUMENTS)


@pytest.fixture(autouse=True, params=[80, 89], ids="sm_{}".format)
def older_card(request, monkeypatch, compiled):
    """`compiled` empties the kernels' caches. JAX's own do not know the card, so they go too, before and after."""
    older, here, make, targets = request.param, device.compute_capability(), triton_kernel_call_lib.TritonKernel, []
    if here < older:
        pytest.skip(f"sm_{here} cannot run PTX for sm_{older}")

    def for_this_card(name, warps, ctas, shared, ptx, ir, capability, *rest):
        targets.append(re.search(r"\.target (\w+)", ptx)[1])
        return make(name, warps, ctas, shared, ptx, ir, here, *rest)

    monkeypatch.setattr(device, "compute_capability", lambda: older)
    monkeypatch.setattr(triton_kernel_call_lib, "TritonKernel", for_this_card)
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert set(targets) == {f"sm_{older}"}


def packing(T):
    rng = np.random.default_rng(5)
    return {"resets": rng.random((2, T)) < 0.03, "mask": rng.random((2, T)) < 0.9}


@each_op
def test_packed_training(op):
    options = packing(200)
    check("triton", with_nan(sample(op, T=200, log_w_dtype="float32"), options["mask"]), **options)


@each_op
def test_training_in_float32(op):
    check("triton", sample(op, dtype="float32"))


@pytest.mark.parametrize(("op", "K", "V"), [("rwkv7", 128, 128), ("rwkv6", 100, 136), ("retention", 256, 512)])
def test_wide_heads_in_float16(op, K, V):
    check("triton", sample(op, K=K, V=V, dtype="float16", lead=(1,), H=2))


@each_op
def test_time_cut_into_stretches(compiled, op):
    check("triton", sample(op, T=1100, lead=(1,), H=2))
    assert "chain" in [kernel.name for kernel in compiled]


@each_op
def test_decoding(compiled, op):
    arrays, options = sample(op, T=2), {"resets": np.eye(2, dtype=bool), "mask": np.tri(2, dtype=bool)}
    out, state = call(**arrays, **options, implementation="triton")
    assert_close(exact(arrays, **options), {"out": out, "state": state})
    assert [kernel.name for kernel in compiled] == ["step"]


def test_the_token_shift():
    function = functools.partial(token_shift.stacked, "triton")
    token_shift.check(function, *token_shift.sample(), resets=token_shift.RESETS, mask=token_shift.MASK)


@pytest.mark.parametrize("formula", [("layer_norm", 1, 2), ("operands", 7, 6), ("readout", 3, 2)], ids=str)
def test_fused_formulas(formula):
    formulas.check(formula[0], "triton", *formulas.arguments(*formula[1:], (2, 17, 20, 40), "bfloat16"))
