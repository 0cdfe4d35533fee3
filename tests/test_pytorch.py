"""Optional: examples/pytorch.py gives JAX's bits. `uv run --extra cuda13 --with torch pytest tests/test_pytorch.py`."""

import harness
import numpy as np
import pytest


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("T", "H", "K", "dtype", "packed"),
    [
        pytest.param(300, 3, 64, "bfloat16", False, id="plain"),
        pytest.param(1100, 3, 40, "float16", True, id="stretches"),
        pytest.param(1100, 140, 64, "bfloat16", False, id="relay"),
        pytest.param(1100, 2, 128, "bfloat16", False, id="wide"),
        pytest.param(300, 3, 64, "float32", True, id="portable"),
    ],
)
def test_the_same_bits_as_jax(T, H, K, dtype, packed):
    torch = pytest.importorskip("torch")
    from examples import pytorch

    def tensor(x):
        return torch.tensor(np.float32(x), dtype=getattr(torch, x.dtype.name), device="cuda")

    arrays = harness.with_careful_chunks(harness.sample("rwkv7", T, K, K, dtype, H=H))
    options = {"resets": np.tile(np.arange(T) % 90 == 50, (2, 1))} if packed else {}
    inputs = {name: tensor(x).requires_grad_() for name, x in arrays.items()}
    out, state = pytorch.rwkv7(**inputs, **{name: tensor(x) for name, x in options.items()})
    torch.autograd.backward((out, state), [tensor(x) for x in harness.cotangents(arrays)])
    got = {"out": out, "state": state} | {f"d{name}": x.grad for name, x in inputs.items()}
    got = {name: x.detach().float().cpu().numpy() for name, x in got.items()}
    harness.assert_identical(got, harness.run("triton", arrays, **options))
