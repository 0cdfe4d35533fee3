"""The RWKV7 and RWKV6 blocks, and their parameters."""

import functools
import importlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from harness import TOLERANCE, assert_close, assert_identical, error

from jaxlin import models
from jaxlin.layers import rwkv6, rwkv7

pytestmark = pytest.mark.usefixtures("short_chunks")
both = pytest.mark.parametrize("module", [rwkv7, rwkv6], ids=["rwkv7", "rwkv6"])
C, T = 64, 150
KEY = jax.random.key(0)


@functools.cache
def checkpoint(module):
    """Two blocks under the official names and shapes, with noise in every parameter."""
    rng, entries = np.random.default_rng(0), {}
    for layer in range(2):
        for name, x in module.init(jax.random.key(layer), C, layer, 2, head_size=32).items():
            shape = (1, 1, C) if x.ndim == 1 and "ln" not in name else x.shape
            entries[f"blocks.{layer}.{name}"] = np.float32(x + 0.1 * rng.normal(size=x.shape)).reshape(shape)
    shapes = {"emb.weight": (50, C), "head.weight": (50, C), "ln_out.weight": (C,), "ln_out.bias": (C,)}
    return entries | {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


@functools.partial(jax.jit, static_argnums=0)
def model(module, blocks, x, states=(None, None), **packing):
    shared, carried = [None] * (module is rwkv7), []
    for p, state in zip(blocks, states, strict=True):
        x, *shared, state = module.block(p, x, *shared, state, **packing)
        carried.append(state)
    return x, carried


def blocks_of(module, entries=None):
    return [module.load(entries or checkpoint(module), layer) for layer in range(2)]


def inputs(T=20):
    return np.float32(np.random.default_rng(1).normal(size=(T, C)))


@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_logits_equal_the_official_packages(module, dtype, tmp_path, monkeypatch):
    """Optional: `uv run --with rwkv --with torch pytest tests/test_layers.py`."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("rwkv")
    monkeypatch.setenv("RWKV_V7_ON", str(int(module is rwkv7)))
    monkeypatch.setenv("RWKV_JIT_ON", "0")
    monkeypatch.delitem(sys.modules, "rwkv.model", raising=False)
    path, tokens = tmp_path / "model.pth", np.random.default_rng(2).integers(50, size=T)
    tuned = np.float32(np.random.default_rng(3).normal(size=(2, 2, 32, 32))).round() * (module is rwkv6)
    states = {f"blocks.{layer}.att.time_state": x for layer, x in enumerate(tuned) if module is rwkv6}
    torch.save(
        {name: torch.tensor(x).to(getattr(torch, dtype)) for name, x in (checkpoint(module) | states).items()}, path
    )
    official = importlib.import_module("rwkv.model").RWKV(str(path.with_suffix("")), "cpu fp32")
    want = official.forward(tokens.tolist(), None, full_output=True)[0].numpy()

    entries = {name: x for name, x in torch.load(path, weights_only=True).items() if name not in states}
    with jax.default_matmul_precision("highest"):
        got = models.apply(loaded := models.load(path), tokens, dtype=jnp.float32)[0]
    assert_identical(module.load(entries, 0), {name: loaded[f"blocks.0.{name}"] for name in module.layout(0)})
    # The official RWKV6 normalises its embeddings in the checkpoint's dtype.
    assert_close({"logits": got}, {"logits": want}, dtype if module is rwkv6 else "float32")


@both
def test_prefill_then_a_step_and_packed_documents_equal_plain_calls(module):
    x, blocks, t = inputs(), blocks_of(module), np.arange(20)
    with jax.default_matmul_precision("highest"):
        first, states = model(module, blocks, x[:10])
        second, fresh = model(module, blocks, x[10:], states)[0], model(module, blocks, x[10:])[0]
        step = model(module, blocks, x[10:11], states)[0]
        whole, packed = (model(module, blocks, x, segment_ids=ids)[0] for ids in (0 * t, t // 10))
    got = {"whole": whole, "step": step, "packed": packed}
    want = {"whole": np.vstack([first, second]), "step": second[:1], "packed": np.vstack([first, fresh])}
    assert_close(got, want, "float32")


@pytest.mark.parametrize("module", [rwkv7, pytest.param(rwkv6, marks=pytest.mark.exhaustive)])
def test_zero_keys_and_masked_nans_leave_every_gradient_finite(module):
    x, blocks, mask = inputs().astype("bfloat16"), blocks_of(module), np.arange(20) != 7
    x[7], blocks[0]["att.key.weight"] = np.nan, jnp.zeros((C, C))
    out, pull = jax.vjp(lambda blocks: model(module, blocks, x, mask=mask)[0], blocks)
    assert out.dtype == x.dtype
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(pull(out)))


@both
def test_a_fresh_block_passes_its_input_on(module):
    x, p = inputs(), module.init(KEY, C, 1, 3)
    np.testing.assert_array_equal(module.block(p, x, *[x] * (module is rwkv7))[0], x)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("att.k_a", None, "lacks blocks.1.att.k_a"),
        ("ffn.s1", np.zeros(3), "has no place for blocks.1.ffn.s1"),
        (
            "ffn.value.weight",
            np.zeros((256, C)),
            "blocks.1.ffn.value.weight must have shape [H*N, F] = (64, 256), got (256",
        ),
        ("att.time_state", np.zeros((2, 32, 32)), "pass State(recurrence=time_state.mT)"),
        ("att.w0", np.zeros((2, 1, C)), "blocks.1.att.w0 must have shape [H*N] = (64,), got (2, 1, 64)"),
    ],
)
def test_a_bad_entry_is_named(name, value, message):
    entries = checkpoint(rwkv7) | {f"blocks.1.{name}": value}
    with pytest.raises(ValueError, match=re.escape(message)):
        rwkv7.load({name: x for name, x in entries.items() if x is not None}, 1)


@both
@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "float8_e4m3fn", "complex64"])
def test_quantised_weights_are_refused(module, dtype):
    entries = checkpoint(module) | {"blocks.1.att.key.weight": np.ones((C, C), dtype)}
    with pytest.raises(TypeError, match=rf"blocks\.1\.att\.key\.weight must be an array of .*, got {dtype}"):
        module.load(entries, 1)


def test_the_first_block_ignores_a_value_residual_and_the_others_need_v_first():
    entries = checkpoint(rwkv7) | {"blocks.0.att.v0": np.zeros((1, 1, C))}
    first, second = blocks_of(rwkv7, entries)
    assert "att.v0" not in first
    with pytest.raises(ValueError, match="takes the first block's v_first"):
        rwkv7.block(second, inputs())


def test_a_safetensors_file_loads_in_its_own_dtype(tmp_path):
    entries = {name: x.astype("bfloat16") for name, x in checkpoint(rwkv7).items()}
    safetensors.numpy.save_file(entries, tmp_path / "model.safetensors")
    got = rwkv7.load(safetensors.numpy.load_file(tmp_path / "model.safetensors"), 1)
    assert {x.dtype.name for x in got.values()} == {"bfloat16"}
    assert_identical(got, rwkv7.load(entries, 1))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.zeros(C), {}, "x must have shape [..., T, C = 64], got (64,)"),
        (np.zeros((5, 32)), {}, "x must have shape [..., T, C = 64], got (5, 32)"),
        (np.zeros((5, C), int), {}, "x must be bfloat16, float16 or float32"),
        (np.zeros((5, C)), {"mask": np.ones(4, bool)}, "mask must have shape [..., T] = (5,), got (4,)"),
    ],
)
def test_a_bad_call_is_explained(x, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        rwkv6.block(blocks_of(rwkv6)[0], x, **options)


@both
def test_a_numpy_input_is_left_alone(module):
    x = inputs()
    jax.eval_shape(lambda p: module.block(p, x, *[x] * (module is rwkv7)), blocks_of(module)[1])
    np.testing.assert_array_equal(x, inputs())


@pytest.mark.gpu
@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernels_give_the_scans_gradients(module, dtype):
    """The group norm magnifies rounding at a document's first tokens: in bfloat16 the scan itself is 4% off."""

    def gradients(dtype, implementation):
        def loss(p):
            out = module.block(p, x.astype(dtype), segment_ids=np.arange(T) // 70, implementation=implementation)[0]
            return (out.astype("float32") * x).sum()

        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(loss))(p)

    rng, x = np.random.default_rng(0), np.tile(inputs(T), 2)
    p = {name: np.float32(y + 0.05 * rng.normal(size=y.shape)) for name, y in module.init(KEY, 2 * C, 0, 2).items()}
    want, rounded = gradients("float32", "reference"), gradients(dtype, "reference")
    limits = {name: max(2 * error(rounded[name], want[name]), 5 * TOLERANCE[dtype]) for name in p}
    assert_close(gradients(dtype, "triton"), want, **limits)
