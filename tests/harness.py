"""Inputs, the float64 scan to compare with, and the one table of tolerances."""

import functools

import adjoint
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlin
from jaxlin.kernels import passes
from jaxlin.kernels.plans import GPU
from jaxlin.kernels.recurrences import RECURRENCES

# norm(got - want) / norm(want), for each result and each gradient on its own.
TOLERANCE = {"float32": 2e-5, "bfloat16": 8e-3, "float16": 8e-3}
DLOG_GAMMA = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}
H100 = GPU(90, 132)
NUDGE, NUDGES_ALLOWED = 0.003, 4  # for RWKV7 in 16 bits: see `nudge_limits`

# Each op's arrays. `scale` is an option, even where the back ends take it as a parameter.
ARGUMENTS = {
    op: tuple(name for name in (*each.sequences, *each.parameters, "initial_state") if name != "scale")
    for op, each in RECURRENCES.items()
}
SEQUENCES = tuple(dict.fromkeys(name for each in RECURRENCES.values() for name in each.sequences))


def sized(on_a_cpu, on_a_gpu):
    """The interpreter takes about 30 ms for each chunk of each head, so a CPU gets the least that shows a case."""
    return on_a_cpu if jax.default_backend() == "cpu" else on_a_gpu


def only(cases, by_default):
    """Parameters of which the others are `exhaustive`."""
    rows = (x if isinstance(x, tuple) else (x,) for x in cases)
    return [pytest.param(*row, marks=[] if by_default(*row) else pytest.mark.exhaustive) for row in rows]


TOKENS, HEADS = sized((70, 2), (130, 3))  # by default


def sample(op="rwkv7", T=TOKENS, K=64, V=64, dtype="bfloat16", lead=(2,), H=HEADS, log_w_dtype=None, seed=0, **given):
    """An op's arguments as a trained model makes them. `given` replaces some, and broadcasts."""
    rng = np.random.default_rng(seed)
    r, k, z, kk, rate = rng.normal(size=(5, *lead, T, H, K))
    kk /= np.linalg.norm(kk, axis=-1, keepdims=True)
    log_w = -0.6065 / (1 + np.exp(-z - np.linspace(-7, 2, K)))
    arrays = {"r": r, "q": r, "k": k, "v": rng.normal(size=(*lead, T, H, V)), "a": -kk, "b": kk / (1 + np.exp(-rate))}
    arrays |= {"initial_state": rng.normal(size=(*lead, H, K, V)), "u": rng.normal(size=(H, K))}
    arrays["log_w"] = -np.exp(z + np.linspace(-6, 1, K)) if op == "rwkv6" else log_w
    arrays["log_gamma"] = -np.geomspace(0.2, 0.002, H)
    dtypes = {"initial_state": "float32", "log_gamma": "float32", "log_w": log_w_dtype or dtype}
    return {
        name: np.broadcast_to(given.get(name, arrays[name]), arrays[name].shape).astype(
            jnp.dtype(dtypes.get(name, dtype))
        )
        for name in ARGUMENTS[op]
    }


def repeated(rate, noise, T=256, K=64, V=64, lead=(1,), H=3, period=1, seed=0, **given):
    """RWKV7's arguments where a few tokens repeat. As in a model, k lies along a and b, and -a.b is `rate`."""
    rng = np.random.default_rng(seed)

    def repeating(width):
        first = rng.normal(size=(*lead, period, H, width))
        return first[..., np.arange(T) % period, :, :] + noise * rng.normal(size=(*lead, T, H, width))

    r, k, v = repeating(K), repeating(K), repeating(V)
    kk = k / np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = {"r": r, "k": k, "v": v, "a": -kk, "b": rate * kk, "log_w": -0.001}
    return sample("rwkv7", T, K, V, lead=lead, H=H, seed=seed, **arrays | given)


def with_careful_chunks(arrays):
    """RWKV7's arguments with one key repeated through part of every third chunk, and the others' as they are."""
    if "a" not in arrays:
        return arrays
    t = np.arange(arrays["a"].shape[-3])
    first = np.where(t % 192 // 6 == 12, t // 6 * 6, t)
    return arrays | {name: arrays[name][..., first, :, :] for name in "ab"}


def call(**arguments):
    """The op that takes these arguments."""
    (op,) = (op for op, each in RECURRENCES.items() if each.sequences.keys() == arguments.keys() & SEQUENCES)
    return getattr(jaxlin, op)(**arguments)


def per_token(results):
    """The output and the gradients that have a time axis."""
    return {name: x for name, x in results.items() if name == "out" or name[1:] in SEQUENCES}


def tokens(arrays, which):
    """The same arguments for some of the tokens."""
    return {name: x[..., which, :, :] if name in SEQUENCES else x for name, x in arrays.items()}


def with_nan(arrays, mask):
    return {
        name: np.where(mask[..., None, None], x, np.full_like(x, np.nan)) if name in SEQUENCES else x
        for name, x in arrays.items()
    }


def cotangents(arrays):
    rng, (*lead, _, H, K), v = np.random.default_rng(1), arrays["k"].shape, arrays["v"]
    return rng.normal(size=v.shape).astype(v.dtype), rng.normal(size=(*lead, H, K, v.shape[-1])).astype("float32")


def total(results):
    """A loss."""
    return sum(x.astype("float32").sum() for x in jax.tree.leaves(results))


def job(op, T=200, K=64, V=64, dtype="bfloat16", rows=1, H=2, gpu=H100, **flags):
    """What the plans are made from."""
    declared = RECURRENCES[op]
    arrays = {name: jax.ShapeDtypeStruct((rows, T, H, V if name == "v" else K), dtype) for name in declared.sequences}
    return passes.describe(declared, arrays | flags, gpu, has_state=False)


def differentiate(function, arrays, seeds):
    """The results of `function(**arrays)` and every gradient, by name. A result whose seed is None goes unused."""

    def used(arrays):
        results = function(**arrays)
        return [None if seed is None else x for x, seed in zip(results, seeds, strict=True)], results

    results, pull, (out, state) = jax.vjp(used, arrays, has_aux=True)
    (gradients,) = pull(jax.tree.map(lambda seed, x: seed.astype(x.dtype), list(seeds), results))
    return {"out": out, "state": state} | {f"d{name}": x for name, x in gradients.items()}


@functools.partial(jax.jit, static_argnums=0)
def run_traced(implementation, arrays, seeds, options):
    return differentiate(functools.partial(call, implementation=implementation, **options), arrays, seeds)


def run(implementation, arrays, seeds=None, **options):
    return jax.device_get(run_traced(implementation, arrays, seeds or cotangents(arrays), options))


def exact(arrays, seeds=None, **options):
    """`run` for the scan in float64, on the same rounded inputs."""
    wide, seeds = {name: np.asarray(x, "float64") for name, x in arrays.items()}, seeds or cotangents(arrays)
    if adjoint.suits(wide, options):
        return adjoint.run(wide, seeds, **options)
    with jax.enable_x64():
        return run("reference", wide, seeds, **options)


def error(got, want):
    """The relative error. Where the truth is all but 0, the absolute error in millionths."""
    got, want = np.asarray(got, "float64"), np.asarray(want, "float64")
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-6)


def nudge_limits(arrays, seeds=None, **options):
    """The tolerances for inputs so ill-conditioned that rounding them already moves the scan by more."""
    rng = np.random.default_rng(2)
    nudged = {
        name: np.float64(arrays[name]) * rng.uniform(1 - NUDGE, 1 + NUDGE, arrays[name].shape) for name in "rkvab"
    }
    moved, want = (exact(x, seeds or cotangents(arrays), **options) for x in (arrays | nudged, arrays))
    return {name: max(TOLERANCE["bfloat16"], NUDGES_ALLOWED * error(moved[name], want[name])) for name in want}


def assert_close(got, want, dtype="bfloat16", **tolerances):
    tolerances = {"dlog_gamma": DLOG_GAMMA[dtype]} | tolerances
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


def devices_for(implementation):
    return jax.devices() if implementation.startswith("triton") else jax.devices("cpu")


def summed_gradient(transform, implementation, loss, shared, rows):
    """The gradient of `loss(shared, *rows)` in `shared`, with the rows spread by one of JAX's transformations."""
    devices, axes = devices_for(implementation)[:2], (None, *[0] * len(rows))
    if transform == "vmap(grad)":
        return jax.jit(jax.vmap(jax.grad(loss), axes))(shared, *rows).sum(0)
    if transform == "grad(vmap)":
        return jax.jit(jax.grad(lambda x: jax.vmap(loss, axes)(x, *rows).sum()))(shared)
    if transform == "pmap":
        rows = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), rows)
        return np.sum(jax.device_get(jax.pmap(jax.grad(loss), in_axes=axes, devices=devices)(shared, *rows)), 0)
    mesh = jax.make_mesh((len(devices),), ("rows",), (jax.sharding.AxisType.Auto,), devices=devices)
    specs = jax.P(), *[jax.P("rows")] * len(rows)
    total = jax.shard_map(lambda *x: jax.lax.psum(loss(*x), "rows"), mesh=mesh, in_specs=specs, out_specs=jax.P())
    return jax.jit(jax.grad(total))(shared, *rows)
