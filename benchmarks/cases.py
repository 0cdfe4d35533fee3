"""The named shapes, and the inputs that every library gets."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxlin

# A device-to-device copy, reads and writes counted. Any other device is given the H100's.
BYTES_A_SECOND = {"NVIDIA H100 80GB HBM3": 3.0e12, "NVIDIA H200": 4.3e12}
MIXES = 6


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    B: int = 8
    T: int = 4096
    H: int = 32
    K: int = 64  # the token shift has H * K channels
    V: int | None = None  # K by default
    dtype: str = "bfloat16"
    log_w_dtype: str | None = None
    backward: bool = True
    decode: bool = False  # one call for each token, on a donated state; several inside `scan`
    packed: bool = False  # a reset every 256 tokens on average
    documents: int = 0  # so many a row, by cu_seqlens, at random borders. With `states`, each has its own
    masked: bool = False  # up to the last half of each row is padding
    states: bool = False  # an initial state, and a gradient through both states
    vmap: bool = False  # the rows are mapped over
    harsh: bool = False  # RWKV6's unbounded decays in RWKV7
    repeated: bool = False  # RWKV7 on one token with 5% noise, k along a, and -a.b = 1.9: every chunk is careful
    learned: bool = False  # retention with a gradient for log_gamma
    delta: bool = False  # the token shift with `delta` given
    implementation: jaxlin.Implementation | None = None

    def __str__(self) -> str:
        """The sizes, and what else is not the default."""
        others = (field for field in dataclasses.fields(self)[5:] if getattr(self, field.name) != field.default)
        words = [{True: f.name, False: "forward"}.get(x, str(x)) for f in others for x in [getattr(self, f.name)]]
        return " ".join([f"{self.B}x{self.T}x{self.H}x{self.K}", *words])


_COMMON: dict[str, dict[str, Any]] = {
    "train": {},
    "forward": {"backward": False},
    "packed": {"packed": True},
    "documents": {"documents": 16, "states": True},
    "short": {"B": 4, "T": 512},
    "ragged": {"B": 6, "T": 3001, "H": 40},
    "long": {"B": 1, "T": 32768},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
}
_RECURRENT: dict[str, dict[str, Any]] = {
    "ten-long": {"B": 1, "T": 327680},
    "decode": {"B": 512, "T": 1, "decode": True, "backward": False},
    "xla": {"implementation": "xla"},
    "scan": {"implementation": "reference"},
    "small-xla": {"B": 2, "T": 1024, "implementation": "xla"},
    "small-scan": {"B": 2, "T": 1024, "implementation": "reference"},
    "decode-scan": {"B": 1, "T": 1000, "decode": True, "backward": False},
}
_RWKV: dict[str, dict[str, Any]] = {
    **_RECURRENT,
    "narrow": {"H": 64, "K": 32},
    "uneven": {"B": 9},
    "float32-decay": {"log_w_dtype": "float32"},
    "portable": {"implementation": "triton_portable"},
}
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "rwkv7": _RWKV | {"harsh": {"harsh": True}, "repeated": {"repeated": True}, "wide": {"H": 16, "K": 128}},
    "rwkv6": _RWKV | {"wide": {"B": 16, "H": 4, "K": 128}},
    "retention": {
        **_RECURRENT,
        "learned": {"learned": True},
        "wide": {"H": 16, "K": 128},
        "retnet": {"H": 8, "K": 256, "V": 512},
        **{f"T={T}": {"B": 32768 // T, "T": T} for T in (128, 1024)},
    },
    "token_shift_mix": {"delta": {"delta": True}},
}
CASES = {op: {name: Case(op, **fields) for name, fields in (_COMMON | own).items()} for op, own in _OWN.items()}


class Inputs(NamedTuple):
    arrays: dict[str, jax.Array]
    cotangents: tuple[Any, ...]  # of the op's first result, or of both
    packing: dict[str, jax.Array]
    state: jax.Array | None  # to decode from


@functools.partial(jax.jit, static_argnums=0)
def make_inputs(case: Case) -> Inputs:
    keys = iter(jax.random.split(jax.random.key(0), 20))
    B, T, H, K, V = case.B, case.T, case.H, case.K, case.V or case.K

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape).astype(case.dtype)

    packing = {}
    if case.packed:
        packing["segment_ids"] = jnp.cumsum(jax.random.bernoulli(next(keys), 1 / 256, (B, T)), -1)
    if case.documents:
        borders = jnp.sort(jax.random.randint(next(keys), (B, case.documents + 1), 0, T), -1)
        packing["cu_seqlens"] = borders.at[:, 0].set(0).at[:, -1].set(T)
    if case.masked:
        packing["mask"] = jnp.arange(T) <= jax.random.randint(next(keys), (B, 1), T // 2, T)

    def inputs(arrays: dict[str, jax.Array], dout: Any, *state_shape: int) -> Inputs:
        state = normal(B, *[case.documents] * bool(case.documents), *state_shape).astype("float32")
        if case.states:
            return Inputs(arrays | {"initial_state": state}, (dout, state), packing, None)
        return Inputs(arrays, (dout,), packing, state if case.decode else None)

    if case.op == "token_shift_mix":
        arrays = {name: normal(B, T, H * K) for name in ("x", "delta")[: 1 + case.delta]}
        return inputs(arrays | {"mix": normal(MIXES, H * K)}, tuple(normal(B, T, H * K) for _ in range(MIXES)), H * K)

    arrays = {"q" if case.op == "retention" else "r": normal(B, T, H, K), "k": normal(B, T, H, K)}
    arrays["v"], (z, kk, rate) = normal(B, T, H, V), jax.random.normal(next(keys), (3, B, T, H, K))
    if case.op == "rwkv6" or case.harsh:
        log_w = -jnp.exp(z + jnp.linspace(-6, 1, K))
    else:
        log_w = -0.6065 * jax.nn.sigmoid(z + jnp.linspace(-7, 2, K))
    if case.op != "retention":
        arrays["log_w"] = log_w.astype(case.log_w_dtype or case.dtype)
    if case.op == "rwkv7":
        rate = jax.nn.sigmoid(rate)
        if case.repeated:
            arrays |= {name: arrays[name][:, :1] + 0.05 * arrays[name] for name in "rkv"}
            arrays["log_w"] = jnp.where(log_w[:1, :1] < -0.75, arrays["log_w"], -0.001)
            kk, rate = arrays["k"].astype("float32"), jnp.float32(1.9)
        kk /= jnp.linalg.norm(kk, axis=-1, keepdims=True)
        arrays |= {"a": -kk.astype(case.dtype), "b": (kk * rate).astype(case.dtype)}
    if case.op == "rwkv6":
        arrays["u"] = normal(H, K)
    if case.learned:
        arrays["log_gamma"] = jnp.asarray(jaxlin.retnet_log_gamma(H))
    return inputs(arrays, normal(B, T, H, V), H, K, V)


def floor_milliseconds(case: Case, inputs: Inputs) -> float:
    """The time for each pass to move its inputs and outputs once."""
    arrays, out = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(each)) for each in inputs[:2])
    states = 0 if inputs.state is None else 8 * case.T * inputs.state.size
    rate = BYTES_A_SECOND.get(jax.devices()[0].device_kind, 3.0e12)
    return (3 * arrays + 2 * out if case.backward else arrays + out + states) / rate * 1e3
