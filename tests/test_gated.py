"""The gated delta rule and GLA. They run on RWKV7's and RWKV6's back ends, so this tests what they add."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import noise
from harness import NUDGE, NUDGES_ALLOWED, TOLERANCE, assert_close, devices_for, differentiate, error, only, sized

import jaxlin

KINDS = {"kda": (True, True), "gated deltanet": (True, False), "gla": (False, True), "mamba-2": (False, False)}
T, K, V, ROWS = sized((40, 16, 8, 1), (300, 128, 96, 2))
G, H = 2, 4


def softplus(x):
    return np.logaddexp(0, x)


DECAYS = {
    "sigmoid": lambda z: -softplus(-z),
    "kimi": lambda z: -np.linspace(1, 16, H)[:, None] * softplus(z + np.linspace(-6.9, -2.2, z.shape[-1])),
    "none or all": lambda z: np.where(z > 2, -np.inf, 0),
    "strong": lambda z: z - 20,
}


def sample(kind, dtype="float32", decay="sigmoid", T=T, G=G):
    """`q` and `k` have unit length, and the gates are in float32."""
    (delta, each_channel), rng = KINDS[kind], np.random.default_rng(0)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.normal(size=(2, ROWS, T, G, K)))
    log_w = DECAYS[decay](rng.normal(size=(ROWS, T, H, K if each_channel else 1)))
    gates = {"log_w": log_w if each_channel else log_w[..., 0], "initial_state": rng.normal(size=(ROWS, H, K, V))}
    gates |= {"beta": rng.uniform(0, 2, (ROWS, T, H))} if delta else {}
    arrays = {"q": q, "k": k, "v": rng.normal(size=(ROWS, T, H, V))}
    return {name: x.astype(jnp.dtype(dtype if name in arrays else "float32")) for name, x in (arrays | gates).items()}


def call(**arguments):
    return (jaxlin.gated_delta_rule if "beta" in arguments else jaxlin.gla)(**arguments)


def run(function, arrays):
    seeds = jax.tree.map(lambda x: noise(*x.shape).astype(jnp.bfloat16), jax.eval_shape(function, **arrays))
    return jax.device_get(jax.jit(functools.partial(differentiate, function))(arrays, seeds))


def exact(arrays, **options):
    with jax.enable_x64():
        return run(functools.partial(call, **options, implementation="reference"), jax.tree.map(np.float64, arrays))


def check(implementation, arrays, **options):
    got, dtype = run(functools.partial(call, **options, implementation=implementation), arrays), arrays["v"].dtype.name
    assert_close(got, exact(arrays, **options), dtype, **dict.fromkeys(["dlog_w", "dbeta"], 2.5 * TOLERANCE[dtype]))
    assert got["out"].dtype == dtype


@pytest.mark.parametrize("kind", KINDS)
def test_the_scan_follows_the_definition(kind):
    x = jax.tree.map(np.float64, sample(kind, T=5))
    out, state = np.zeros(x["v"].shape), x["initial_state"].copy()
    for row, t, h in np.ndindex(ROWS, 5, H):
        q, k, v = x["q"][row, t, h // (H // G)], x["k"][row, t, h // (H // G)], x["v"][row, t, h]
        D = np.diag(np.exp(x["log_w"][row, t, h]) * np.ones(K)) @ state[row, h]
        state[row, h] = D + (x["beta"][row, t, h] * np.outer(k, v - D.T @ k) if "beta" in x else np.outer(k, v))
        out[row, t, h] = K**-0.5 * q @ state[row, h]
    with jax.enable_x64():
        got = jax.device_get(call(**x, implementation="reference"))
    np.testing.assert_allclose(got[0], out, atol=1e-12)
    np.testing.assert_allclose(got[1], state, atol=1e-12)


CASES = [(*pair, dtype) for pair, dtype in zip(itertools.product(KINDS, DECAYS), itertools.cycle(TOLERANCE))]


@pytest.mark.parametrize(("kind", "decay", "dtype"), only(CASES, lambda *case: case in CASES[::5]))
def test_values_and_gradients(implementation, kind, decay, dtype):
    check(implementation, sample(kind, dtype, decay))


@pytest.mark.on_kernels
def test_normalising_beside_masked_nans_and_zero_keys(implementation):
    arrays, mask = sample("gated deltanet", "bfloat16"), np.arange(T) % 7 != 3
    for name in "qk":
        arrays[name] = (np.float32(arrays[name]) * 9).astype(jnp.bfloat16)
    arrays["k"][:, 5] = 0
    for name in arrays.keys() - {"initial_state"}:
        arrays[name][:, ~mask] = np.nan
    check(implementation, arrays, normalize=True, mask=mask, resets=np.arange(T) == 20, scale=0.7)


@pytest.mark.on_kernels
@pytest.mark.parametrize("kind", only(KINDS, "mamba-2".__eq__))
def test_a_state_for_each_document(implementation, kind):
    arrays = sample(kind, "bfloat16") | {"initial_state": noise(H, K, V)}
    check(implementation, arrays, cu_seqlens=np.array([0, 9, 9, T - 1]))


@pytest.mark.parametrize("beta", only([1.0, 1.9, 1.99], lambda beta: beta == 1))
def test_a_repeated_token(kernels, beta):
    arrays, rng = sample("gated deltanet", "bfloat16", T=sized(96, 512)), np.random.default_rng(2)
    arrays |= {name: arrays[name][:, :1] + 0 * arrays[name] for name in "qkv"}
    arrays |= {name: np.full_like(arrays[name], x) for name, x in {"beta": beta, "log_w": -0.001}.items()}
    nudged = {name: np.float64(arrays[name]) * rng.uniform(1 - NUDGE, 1 + NUDGE, arrays[name].shape) for name in "qkv"}
    moved, want = (exact(x, normalize=True) for x in (arrays | nudged, arrays))
    limits = {name: max(TOLERANCE["bfloat16"], NUDGES_ALLOWED * error(moved[name], want[name])) for name in want}
    assert_close(run(functools.partial(call, normalize=True, implementation=kernels), arrays), want, **limits)


@pytest.mark.parametrize("kind", only(KINDS, "kda".__eq__))
def test_decoding(kernels, kind):
    arrays = sample(kind, T=3)
    state, outs = arrays.pop("initial_state"), []
    want = call(**arrays, initial_state=state, implementation="reference")
    for t in range(3):
        out, state = call(
            **{name: x[:, t : t + 1] for name, x in arrays.items()}, initial_state=state, implementation=kernels
        )
        outs.append(out)
    assert_close({"out": np.concatenate(outs, 1), "state": state}, {"out": want[0], "state": want[1]}, "float32")


@pytest.mark.on_kernels
@pytest.mark.parametrize("kind", only(KINDS, "gated deltanet".__eq__))
def test_time_split_over_devices(implementation, kind):
    arrays, devices = sample(kind, T=16), devices_for(implementation)[:2]
    mesh = jax.make_mesh((len(devices),), ("time",), (jax.sharding.AxisType.Auto,), devices=devices)
    specs = {name: jax.P() if name == "initial_state" else jax.P(None, "time") for name in arrays}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=(specs["v"], jax.P()))
    def split(arrays):
        return call(**arrays, time_axis_name="time", implementation=implementation)

    assert_close(run(lambda **x: split(x), arrays), exact(arrays), "float32")


@pytest.mark.parametrize("G", [1, 2])
def test_value_heads_on_an_explicit_mesh(G):
    arrays, mesh = sample("mamba-2", T=4, G=G), jax.make_mesh((2,), ("heads",), devices=jax.devices("cpu"))
    sharded = {"v": jax.device_put(arrays["v"], jax.NamedSharding(mesh, jax.P(None, None, "heads")))}
    got, want = (call(**x, implementation="reference") for x in (arrays | sharded, arrays))
    assert_close(*(dict(zip(("out", "state"), x, strict=True)) for x in (got, want)), "float32")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"q": (ROWS, 5, 3, K), "k": (ROWS, 5, 3, K)}, "k's heads must divide v's 4, got 3"),
        ({"q": (ROWS, 5, 0, K), "k": (ROWS, 5, 0, K)}, "k's heads must divide v's 4, got 0"),
        ({"q": (ROWS, 5, H, K)}, "q must have shape [..., T, G, K]"),
        ({"beta": (ROWS, 5, H, 1)}, "beta must have shape [..., T, H]"),
        ({"log_w": (ROWS, 5, G, K)}, "log_w must have shape [..., T, H, K]"),
        ({"log_w": (H,)}, "log_w must have shape [..., T, H]"),
    ],
)
def test_a_bad_shape_is_named(shapes, message):
    with pytest.raises(ValueError, match=f"^gated_delta_rule: {re.escape(message)}"):
        jax.eval_shape(call, **sample("kda", T=5) | {name: noise(*shape) for name, shape in shapes.items()})
