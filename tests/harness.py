"""Inputs, the float64 scan to compare with, and the one table of tolerances."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxlin

# norm(got - want) / norm(want), for each result and each gradient on its own.
TOLERANCE = {"float32": 2e-5, "bfloat16": 8e-3, "float16": 8e-3}
REPEATED_TOKENS = {"da": 4e-2, "db": 4e-2}

SEQUENCES = ("r", "k", "v", "log_w", "a", "b")


def sample(T=130, K=64, V=64, dtype="bfloat16", lead=(2,), H=3, log_w_dtype=None, seed=0, **given):
    """The arguments of `rwkv7` as a trained model makes them. `given` replaces some, and broadcasts."""
    rng = np.random.default_rng(seed)
    r, k, z, kk, rate = rng.normal(size=(5, *lead, T, H, K))
    kk /= np.linalg.norm(kk, axis=-1, keepdims=True)
    log_w = -0.6065 / (1 + np.exp(-z - np.linspace(-7, 2, K)))
    arrays = {"r": r, "k": k, "v": rng.normal(size=(*lead, T, H, V)), "log_w": log_w, "a": -kk}
    arrays |= {"b": kk / (1 + np.exp(-rate)), "initial_state": rng.normal(size=(*lead, H, K, V))}
    dtypes = {"initial_state": "float32", "log_w": log_w_dtype or dtype}
    return {
        name: np.broadcast_to(given.get(name, x), x.shape).astype(jnp.dtype(dtypes.get(name, dtype)))
        for name, x in arrays.items()
    }


def tokens(arrays, which):
    """The same arguments for some of the tokens."""
    return {name: x[..., which, :, :] if name in SEQUENCES else x for name, x in arrays.items()}


def cotangents(arrays):
    rng, (*lead, _, H, K), v = np.random.default_rng(1), arrays["k"].shape, arrays["v"]
    return rng.normal(size=v.shape).astype(v.dtype), rng.normal(size=(*lead, H, K, v.shape[-1])).astype("float32")


def differentiate(function, arrays, seeds):
    """The results of `function(**arrays)` and every gradient, by name."""
    (out, state), pull = jax.vjp(lambda arrays: function(**arrays), arrays)
    (gradients,) = pull((seeds[0].astype(out.dtype), seeds[1].astype(state.dtype)))
    return {"out": out, "state": state} | {f"d{name}": x for name, x in gradients.items()}


@functools.partial(jax.jit, static_argnums=0)
def _run(implementation, arrays, seeds, options):
    return differentiate(functools.partial(jaxlin.rwkv7, implementation=implementation, **options), arrays, seeds)


def run(implementation, arrays, seeds=None, **options):
    return jax.device_get(_run(implementation, arrays, seeds or cotangents(arrays), options))


def exact(arrays, seeds=None, **options):
    """`run` for the scan in float64, on the same rounded inputs."""
    with jax.enable_x64():
        wide = {name: np.asarray(x, "float64") for name, x in arrays.items()}
        return run("reference", wide, seeds or cotangents(arrays), **options)


def error(got, want):
    """The relative error. Where the truth is all but 0, the absolute error in millionths."""
    got, want = np.asarray(got, "float64"), np.asarray(want, "float64")
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-6)


def assert_close(got, want, dtype="bfloat16", **tolerances):
    errors = {name: float(error(got[name], want[name])) for name in want}
    assert all(e <= tolerances.get(name, TOLERANCE[dtype]) for name, e in errors.items()), errors


def assert_identical(got, want):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(np.float32(x), np.float32(y)), got, want)


def check(implementation, arrays, seeds=None, tolerances=None, **options):
    """Assert the values and dtypes of both results and of every gradient, and return them."""
    got = run(implementation, arrays, seeds, **options)
    assert_close(got, exact(arrays, seeds, **options), arrays["v"].dtype.name, **(tolerances or {}))
    dtypes = {"out": arrays["v"].dtype, "state": np.float32} | {f"d{name}": x.dtype for name, x in arrays.items()}
    assert {name: x.dtype for name, x in got.items()} == dtypes
    return got
