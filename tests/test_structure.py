"""A recurrence is declared once, a call goes straight down, and the kernels' plans need no framework."""

import inspect
import subprocess
import sys
from pathlib import Path

import harness
import jax
import numpy as np
import pytest
from test_lowering import shapes

import jaxlin
from jaxlin.kernels.recurrences import Recurrence
from jaxlin.ops import checks, recurrence
from jaxlin.triton import launch

GATED = Recurrence("gated", {"q": "GK", "k": "GK", "v": "HV", "log_w": "H"}, {}, "head", "diagonal")


def gated(mask=None, **arrays):
    common = {} if mask is None else {"mask": mask}
    return recurrence.run(GATED, checks.sequences(GATED, **arrays), {}, 1.0, common, None, "reference")


def test_a_declaration_with_a_gate_for_each_head_and_shared_keys_is_checked_sharded_and_scanned():
    rng = np.random.default_rng(0)
    (q, k), v = np.float32(rng.normal(size=(2, 2, 5, 2, 3))), np.float32(rng.normal(size=(2, 5, 4, 6)))
    arrays = {"q": q, "k": k, "v": v, "log_w": -rng.random((2, 5, 4), "float32")}
    mask, S, want = np.arange(5) != 2, np.zeros((2, 4, 3, 6)), np.zeros(v.shape)
    for t in np.flatnonzero(mask):
        S = np.exp(arrays["log_w"][:, t, :, None, None]) * S + k[:, t].repeat(2, 1)[..., None] * v[:, t, :, None]
        want[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t].repeat(2, 1), S)

    mesh = jax.make_mesh((2, 2), ("rows", "heads"), devices=jax.devices("cpu"))
    out, state = gated(mask, **jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("rows", None, "heads"))))
    harness.assert_close({"out": out, "state": state}, {"out": want, "state": S}, "float32")
    assert state.sharding.spec == jax.P("rows", "heads", None, None)
    with pytest.raises(
        ValueError, match=r"^gated: log_w must have shape \[\.\.\., T, H\] = \(2, 5, 4\), got \(2, 5, 2\)"
    ):
        gated(**arrays | {"log_w": q[..., 0]})
    with pytest.raises(ValueError, match=r"^gated: k's heads must divide v's 3, got 2"):
        gated(**arrays | {"v": v[:, :, :3], "log_w": v[:, :, :3, 0]})


@pytest.mark.parametrize(("dtype", "scale"), [("bfloat16", 1.0), ("float16", 0.5)])
def test_at_most_14_frames_lie_between_an_op_and_its_launches(monkeypatch, dtype, scale):
    package, depths = str(Path(jaxlin.__file__).parent), []
    monkeypatch.setattr(jaxlin.device, "compute_capability", lambda: 90)
    monkeypatch.setattr(jax, "device_count", lambda: 1)

    def count(**_):
        depths.append(sum(frame.filename.startswith(package) for frame in inspect.stack(0)))

    monkeypatch.setattr(launch.jt, "triton_call", count)
    jax.eval_shape(jax.grad(lambda x: jaxlin.rwkv7(**x, scale=scale)[0].sum()), shapes(dtype=dtype, T=1001))
    assert 0 < max(depths) <= 14


def test_the_plans_need_no_framework():
    script = """
import sys, types
sys.modules.update(jax=None, jaxlin=None, jax_triton=None, torch=None)
from triton_kernels import passes, plans, recurrences, token_shift_plans, tokenwise
x = types.SimpleNamespace(shape=(1, 4096, 2, 64), dtype="bfloat16")
job = passes.describe(recurrences.RWKV7, dict.fromkeys(recurrences.RWKV7.sequences, x), plans.GPU(90, 132), False)
print([(step.kernel.__name__, step.grid) for step in passes.forward(job, True) if isinstance(step, plans.Launch)])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent.parent, text=True)
    assert printed == "[('rwkv7_summary', (2, 16, 1)), ('chain', (8,)), ('rwkv7_forward', (2, 16, 1))]\n"
