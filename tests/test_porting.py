"""The conversions in docs/porting.md, as that page spells them."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, sample
from test_examples import ROOT, documented

import jaxlin

B, T, H, N = 2, 12, 3, 16
x = types.SimpleNamespace(**sample("rwkv6", T, N, N, "float32", H=H) | sample("rwkv7", T, N, N, "float32", H=H))
decay, log_log = np.exp(x.log_w), np.log(-x.log_w)


@functools.cache
def page():
    return types.SimpleNamespace(**documented("docs/porting.md"))


def value_major(state=0, bonus=False, tokens=range(T)):
    """The official loops, whose state is [V, K]: RWKV7's, or with the bonus RWKV6's."""
    state, outs = state + np.zeros((B, H, N, N)), []
    for t in tokens:
        r, w, k, v, a, b = (y[:, t, :, None] for y in (x.r, decay, x.k, x.v, x.a, x.b))
        read, state = state + v.mT @ (x.u[:, None] * k), state * w + v.mT @ k + (0 if bonus else state @ a.mT @ b)
        outs.append(((read if bonus else state) @ r.mT)[..., 0])
    return np.stack(outs, 1), state


def flat(*arrays):
    return [y.reshape(B, T, -1) for y in arrays]


def assert_same(got, want):
    want = {n: np.reshape(y, got[n].shape) for n, y in enumerate(want)}
    assert_close(dict(enumerate(got)), want, "float32")


def test_the_four_meanings_of_w():
    conversions = re.findall(r"\| `log_w=(.*)` \|$", (ROOT / "docs/porting.md").read_text(), re.MULTILINE)
    meanings = x.log_w, decay, log_log, -np.log(-np.exp(-0.5) / x.log_w - 1)
    for conversion, w in zip(conversions, meanings, strict=True):
        np.testing.assert_allclose(np.exp(eval(conversion, {"jax": jax, "jnp": jnp, "w": w})), decay, rtol=1e-6)


def test_rwkv7():
    S = x.initial_state
    (out, state), arrays = value_major(S), (x.r, log_log, x.k, x.v, x.a, x.b)
    assert_same(page().rwkv_ops_rwkv7(*arrays, S), (out, state))
    assert_same(page().official_rwkv7(*flat(*arrays), S, N), (out, state))
    assert_same(page().fla_rwkv7(x.r, x.log_w, *arrays[2:], initial_state=S.mT), (out, state.mT))


def test_rwkv6():
    S = x.initial_state
    (out, state), arrays = value_major(S, bonus=True), flat(x.r, x.k, x.v, log_log)
    assert_same(page().official_rwkv6(*arrays, x.u, S), (out, state))
    assert_same(page().rwkv_ops_rwkv6(*arrays, x.u.ravel(), S.mT, N), (out, state.mT))
    assert_same(page().fla_rwkv6(x.r, x.k, x.v, x.log_w, x.u, initial_state=S.mT), (out / N**0.5, state.mT))


def test_heads_before_time():
    arrays = {name: getattr(x, name).swapaxes(1, 2) for name in ("r", "k", "v", "log_w", "a", "b")}
    out, state = value_major()
    assert_same(page().head_first_rwkv7(**arrays), (out.swapaxes(1, 2), state.mT))


def test_cu_seqlens_with_an_empty_document_and_a_tail():
    (first, _), (second, state) = value_major(tokens=range(4)), value_major(tokens=range(4, 10))
    got = page().fla_rwkv7(x.r, x.log_w, x.k, x.v, x.a, x.b, **page().packing_from(jnp.array([0, 4, 4, 10]), T))
    assert_same(got, (np.hstack([first, second, 0 * first[:, :2]]), state.mT))


@pytest.mark.filterwarnings("ignore")
def test_against_rwkv_ops(monkeypatch):
    """Optional: `uv run --with rwkv-ops pytest tests/test_porting.py`."""
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERNEL_TYPE", "native")
    peer, S, mask = pytest.importorskip("rwkv_ops"), x.initial_state, np.float32(np.arange(T) % 5 > 0)
    seven, six = (x.r, log_log, x.k, x.v, x.a, x.b), (*flat(x.r, x.k, x.v, log_log), x.u, S)
    with jax.default_matmul_precision("highest"):
        assert_same(page().rwkv_ops_rwkv7(*seven, S), peer.rwkv7_op(*map(jnp.asarray, seven), S))
        assert_same(page().rwkv_ops_rwkv6(*six, N), peer.rwkv6_op(*six, output_final_state=True, head_size=N))
        masked = peer.rwkv7_op(*map(jnp.asarray, seven), mask=np.tile(mask, (B, 1)))[1]
    assert_same(page().fla_rwkv7(x.r, x.log_w, *seven[2:], mask=mask == 1)[1:], [masked.mT])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", ["rwkv7", "rwkv6", "retention"])
def test_against_fla(op):
    """Optional: `uv run --extra cuda13 --with "fla-core[cuda]" pytest tests/test_porting.py`."""
    torch, peer = pytest.importorskip("torch"), getattr(pytest.importorskip(f"fla.ops.{op}"), f"fused_recurrent_{op}")
    ours, arrays = {
        "rwkv7": (functools.partial(page().fla_rwkv7, scale=N**-0.5), (x.r, x.log_w, x.k, x.v, x.a, x.b)),
        "rwkv6": (page().fla_rwkv6, (x.r, x.k, x.v, x.log_w, x.u)),
        "retention": (jaxlin.retention, (x.r, x.k, x.v)),
    }[op]
    arrays, borders, on_gpu = [y[:1] if y.ndim == 4 else y for y in arrays], [0, 5, T], lambda y: torch.tensor(y).cuda()
    states = x.initial_state * np.float32([1, 0])[:, None, None, None]
    options = {"initial_state": on_gpu(states), "cu_seqlens": on_gpu(borders), "output_final_state": True}
    out, states = (y.cpu().numpy() for y in peer(*map(on_gpu, arrays), **options))
    got = ours(*arrays, initial_state=x.initial_state[0], **page().packing_from(jnp.array(borders), T))
    assert_same(got, (out, states[-1]))
