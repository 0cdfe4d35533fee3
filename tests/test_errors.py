"""Bad calls fail while tracing, and say which argument is wrong, what was expected and what came."""

import functools
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import assert_identical, check, sample

import jaxlin

GOOD = sample(T=9, K=16, V=8, H=4)
TOKENS = np.zeros((2, 9), bool)

BAD = [
    (
        {"log_w": GOOD["log_w"].swapaxes(1, 2)},
        "log_w must have shape [..., T, H, K] = (2, 9, 4, 16), got (2, 4, 9, 16). Time comes before heads.",
    ),
    ({"a": GOOD["a"][..., :8]}, "a must have shape [..., T, H, K] = (2, 9, 4, 16), got (2, 9, 4, 8)"),
    ({"v": GOOD["v"][:, :5]}, "v must have shape [..., T, H, V] = (2, 9, 4, 8), got (2, 5, 4, 8)"),
    ({"k": GOOD["k"][0, 0]}, "k must have shape [..., T, H, K], got (4, 16)"),
    ({"v": GOOD["v"].astype("int32")}, "v must be bfloat16, float16 or float32, got int32"),
    ({"r": GOOD["r"].astype("complex64")}, "r must be bfloat16, float16 or float32, got complex64"),
    ({"b": None}, "b must be a JAX or NumPy array, got NoneType"),
    (
        {"initial_state": GOOD["initial_state"].mT},
        "initial_state must have shape [..., H, K, V] = (2, 4, 16, 8), got (2, 4, 8, 16). Swap its last two axes.",
    ),
    ({"initial_state": np.zeros((3, 4, 16, 8))}, "= (2, 4, 16, 8), got (3, 4, 16, 8)"),
    ({"resets": TOKENS, "segment_ids": np.int32(TOKENS)}, "at most one of resets and segment_ids, got both"),
    ({"resets": np.int32(TOKENS)}, "resets must be bool, got int32"),
    ({"segment_ids": np.float32(TOKENS)}, "segment_ids must be of an integer dtype, got float32"),
    ({"mask": TOKENS.T}, "mask must have shape [..., T] = (2, 9), got (9, 2)"),
    ({"scale": np.ones(4)}, "scale must be a scalar, got shape (4,)"),
    ({"scale": None}, "scale must be a real number, got None"),
    ({"implementation": "cuda"}, "'xla', 'reference'), got 'cuda'"),
]


@pytest.mark.parametrize(("change", "message"), BAD, ids=[message[:40] for _, message in BAD])
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^rwkv7: .*{re.escape(message)}"):
        jax.eval_shape(lambda: jaxlin.rwkv7(**GOOD | change))


X = np.zeros((2, 9, 8))
BAD_ELSEWHERE = [
    ("rwkv6", sample("rwkv6", H=3) | {"u": np.zeros((64, 3))}, "u must have shape [H, K] = (3, 64), got (64, 3)"),
    ("retention", sample("retention", H=3) | {"log_gamma": -0.1}, "log_gamma must have shape [H] = (3,), got ()"),
    (
        "retention",
        sample("retention", 130, H=3) | {"q": X},
        "q must have shape [..., T, H, K] = (2, 130, 3, 64), got (2, 9, 8)",
    ),
    ("token_shift_mix", {"x": X[0, 0], "mix": X[0]}, "x must have shape [..., T, C], got (8,)"),
    ("token_shift_mix", {"x": X, "mix": X[0, 0]}, "mix must have shape [M, C] = (M >= 1, 8), got (8,)"),
    ("token_shift_mix", {"x": X, "mix": X[0], "delta": X[0]}, "delta must have x's shape (2, 9, 8), got (9, 8)"),
    ("token_shift_mix", {"x": X, "mix": X[0], "initial_state": X}, "[..., C] = (2, 8), got (2, 9, 8)"),
]


@pytest.mark.parametrize(("op", "arguments", "message"), BAD_ELSEWHERE, ids=[each[2][:30] for each in BAD_ELSEWHERE])
def test_bad_arguments_of_the_other_ops(op, arguments, message):
    with pytest.raises(ValueError, match=f"^{op}: .*{re.escape(message)}"):
        jax.eval_shape(lambda: getattr(jaxlin, op)(**arguments))


def test_a_call_in_another_librarys_order():
    with pytest.raises(TypeError, match="takes 3 positional arguments"):
        jaxlin.rwkv7(*(GOOD[name] for name in ("r", "log_w", "k", "v", "a", "b")))


@pytest.mark.parametrize("name", ["triton", "triton_portable", "interpret"])
@pytest.mark.parametrize(
    ("shape", "V", "message"),
    [
        ((2, 1, 512), 8, "K <= 256, got k with K = 512"),
        ((2, 1, 8), 513, "V <= 512, got v with V = 513"),
        ((2, 2**14, 256), 8, "H * max(K, V) < 4194304, got 4194304"),
        ((2**30, 1, 1), 1, "T < 1073741824, got 1073741824"),
    ],
)
def test_a_named_kernel_never_falls_back(name, shape, V, message):
    arrays = {each: jax.ShapeDtypeStruct(shape, "bfloat16") for each in ("r", "k", "log_w", "a", "b")}
    with pytest.raises(ValueError, match=re.escape(f'needs {message}. Use implementation="xla".')):
        op = functools.partial(jaxlin.rwkv7, implementation=name)
        jax.eval_shape(op, v=jax.ShapeDtypeStruct((*shape[:2], V), "bfloat16"), **arrays)


def test_more_rows_than_the_kernels_can_count_are_refused_under_vmap_too():
    x = jax.ShapeDtypeStruct((2**12, 2**20, 1, 8), "bfloat16")
    with pytest.raises(ValueError, match=re.escape("rows * H * max(T, 256) < 4294967296 on a device, got 4294967296")):
        jax.eval_shape(jax.vmap(lambda x: jaxlin.retention(x, x, x, implementation="interpret")), x)
    with pytest.raises(ValueError, match=re.escape("ceil(C / 8) < 2147483648 on a device, got 2147483648")):
        jax.eval_shape(lambda x: jaxlin.token_shift_mix(x[:, :, 0], x[0, 0], implementation="interpret"), x)


def test_the_default_takes_heads_too_wide_for_the_kernels(monkeypatch):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)
    check(None, sample(T=3, K=300, V=8))


@pytest.mark.parametrize(
    ("capability", "default"), [*((n, "xla") for n in (0, 75, 88, 101, 130)), *((n, "triton") for n in (80, 107, 120))]
)
def test_the_default_follows_the_device(monkeypatch, capability, default):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: capability)
    assert jaxlin.default_implementation() == default


def test_kernels_on_the_cpu_are_refused():
    with jax.default_device("cpu"), pytest.raises(ValueError, match=r"compute capability among 8\.0, .*, got cpu"):
        jaxlin.rwkv7(**GOOD, implementation="triton")


def test_xla_runs_where_triton_and_torch_cannot_be_imported():
    script = """
import sys
sys.modules.update(triton=None, jax_triton=None, torch=None)
import jax, jax.numpy as jnp, jaxlin
x = jnp.ones((1, 1, 4))
with jax.default_device("cpu"):
    print(jaxlin.rwkv7(x, x, x, log_w=-x, a=x, b=x)[0].sum())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "16.0\n"


@pytest.mark.parametrize("op", ["rwkv7", "token_shift_mix"])
def test_a_program_for_the_cpu_of_a_gpu_machine(monkeypatch, op):
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)
    arrays = jax.device_put(GOOD if op == "rwkv7" else {"x": X, "mix": X[0]}, jax.devices("cpu")[0])
    default, xla = (jax.jit(functools.partial(getattr(jaxlin, op), implementation=name)) for name in (None, "xla"))
    for function in default, jax.export.export(default, platforms=["cpu", "cuda"]):
        with pytest.raises(ValueError, match=r'need an NVIDIA GPU, got a program for cpu\. .*Use implementation="xla"'):
            function(**arrays)
    exported = jax.export.export(xla, platforms=["cpu"])(**arrays)
    assert_identical(exported.call(**arrays), xla(**arrays))
