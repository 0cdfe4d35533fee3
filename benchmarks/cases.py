"""The named shapes, and the inputs that every library gets."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jaxlin

BYTES_A_SECOND = 3.0e12  # a device-to-device copy on an H100 80GB HBM3, reads and writes counted


@dataclasses.dataclass(frozen=True)
class Case:
    B: int = 8
    T: int = 4096
    H: int = 32
    K: int = 64
    dtype: str = "bfloat16"
    log_w_dtype: str | None = None
    backward: bool = True
    packed: bool = False  # a reset every 256 tokens on average
    harsh: bool = False  # unbounded decays, as in RWKV6
    implementation: jaxlin.Implementation | None = None


CASES = {
    "train": Case(),
    "forward": Case(backward=False),
    "packed": Case(packed=True),
    "float32-decay": Case(log_w_dtype="float32"),
    "harsh": Case(harsh=True),
    "portable": Case(implementation="triton_portable"),
    "short": Case(B=4, T=512),
    "ragged": Case(B=6, T=3001, H=40),
    "long": Case(B=1, T=32768),
    "wide": Case(H=16, K=128),
    "float32": Case(dtype="float32"),
}


@dataclasses.dataclass(frozen=True)
class Inputs:
    arrays: dict[str, jax.Array]
    dout: jax.Array
    segment_ids: jax.Array | None


def make_inputs(case: Case) -> Inputs:
    return Inputs(*_draw(case))


@functools.partial(jax.jit, static_argnums=0)
def _draw(case: Case) -> tuple[dict[str, jax.Array], jax.Array, jax.Array | None]:
    *keys, resets_key = jax.random.split(jax.random.key(0), 8)
    r, k, v, z, kk, rate, dout = (jax.random.normal(key, (case.B, case.T, case.H, case.K)) for key in keys)
    kk /= jnp.linalg.norm(kk, axis=-1, keepdims=True)
    if case.harsh:
        log_w = -jnp.exp(z + jnp.linspace(-6, 1, case.K))
    else:
        log_w = -0.6065 * jax.nn.sigmoid(z + jnp.linspace(-7, 2, case.K))
    arrays = {"r": r, "k": k, "v": v, "a": -kk, "b": kk * jax.nn.sigmoid(rate)}
    arrays = {name: x.astype(case.dtype) for name, x in arrays.items()}
    arrays["log_w"] = log_w.astype(case.log_w_dtype or case.dtype)
    ids = jnp.cumsum(jax.random.bernoulli(resets_key, 1 / 256, (case.B, case.T)), -1) if case.packed else None
    return arrays, dout.astype(case.dtype), ids


def floor_milliseconds(case: Case, inputs: Inputs) -> float:
    """The time for each pass to move its inputs and outputs once."""
    arrays = sum(x.nbytes for x in inputs.arrays.values())
    moved = 3 * arrays + 2 * inputs.dout.nbytes if case.backward else arrays + inputs.dout.nbytes
    return moved / BYTES_A_SECOND * 1e3
