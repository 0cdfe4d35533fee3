"""Blocks whose weights are sharded over an explicit mesh of 2 x 2 CPU devices."""

import contextlib
import functools
import re

import jax
import numpy as np
import pytest
from blocks import MODULES, C, H, block, by_path, noise, parameters
from harness import assert_close, only
from jax import P

B, T = 4, 17  # enough tokens for the fused formulas, and no other size here
PACKING = {"segment_ids": np.arange(B * T).reshape(B, T) // 7, "mask": noise(B, T) > -1}


def tensor_parallel(name, x, other=None):
    if x.ndim != 2 or not name.endswith("weight"):
        return P(other) if len(x) % 2 == 0 else P()
    return P(other, "model") if re.search("output|ffn.value|out_proj|fc2", name) else P("model", other)


WEIGHTS = {
    "replicated": lambda name, x: P(),
    "tensor": tensor_parallel,
    "both": functools.partial(tensor_parallel, other="data"),
    "first": lambda name, x: P(("data", "model")) if len(x) % 4 == 0 else P(),
    "largest": lambda name, x: P(*[None] * np.argmax(x.shape), "data"),
    "last": lambda name, x: P(*[None] * (x.ndim - 1), "model"),
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])


def put(x, spec):
    return jax.device_put(x, jax.NamedSharding(mesh(), spec))


def weights(kind, placement):
    return {name: put(x, WEIGHTS[placement](name, x)) for name, x in parameters(kind).items()}


def tuned(kind):
    return MODULES[kind].State(recurrence=noise(H, C // H, C // H * (1 + (kind == "retnet"))))


def differentiated(kind, implementation, mapped=False):
    """A function of (p, x, state, packing) that gives the gradients of the first three, the output and the state."""

    def loss(p, x, state, packing):
        def call(x, packing):
            first = state.with_segment_id(packing["segment_ids"][..., 0])
            return block(kind, p, x, first, **packing, implementation=implementation)

        out, final = (jax.vmap(call) if mapped else call)(x, packing)
        return (out**2).sum() + (final.recurrence**2).sum(), (out, final)

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))


@functools.cache
def unsharded(kind):
    return by_path(differentiated(kind, "reference")(parameters(kind), noise(B, T, C), tuned(kind), PACKING))


@pytest.mark.parametrize(
    ("kind", "implementation", "mapped"),
    only(
        [("rwkv7", "interpret", False), ("rwkv6", "reference", True), ("retnet", "reference", False)],
        lambda kind, *_: kind == "rwkv6",
    ),
)
def test_fsdp_with_tensor_parallelism_gives_the_same_results_and_moves_no_activation(kind, implementation, mapped):
    p, x = weights(kind, "both"), put(noise(B, T, C), P("data"))
    arguments = p, x, tuned(kind), put(PACKING, P("data"))
    compiled = differentiated(kind, implementation, mapped).lower(*arguments).compile()
    (dp, dx, _), (out, state) = got = compiled(*arguments)
    assert_close(by_path(got), unsharded(kind), "float32", **dict.fromkeys(by_path(got[:1]), 1e-4))
    for result, given in zip([out, dx, *map(dp.get, p)], [x, x, *p.values()], strict=True):
        assert result.sharding.is_equivalent_to(given.sharding, given.ndim)
    assert state.recurrence.addressable_shards[0].data.shape[:2] == (B // 2, H // 2)
    moved = re.findall(r"= (.+?) (?:all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text())
    assert moved  # the weights
    assert not [shapes for shapes in moved if re.search(rf"\b({T}|{B // 2 * T}|{B * T})\b", shapes)]


@pytest.mark.parametrize(
    ("kind", "placement", "tokens", "mapped", "set_mesh"),
    [
        ("rwkv7", "first", P("data"), True, True),
        ("rwkv6", "last", P("data", None, "model"), False, True),
        ("retnet", "first", P(("data", "model")), True, False),
        ("retnet", "replicated", P("data", None, "model"), False, False),
        ("retnet", "largest", P(), False, False),
        ("retnet", "tensor", P("data", "model"), True, True),
    ],
    ids=str,
)
def test_any_placement_gives_results_and_gradients_of_the_arguments_types(kind, placement, tokens, mapped, set_mesh):
    p, x = weights(kind, placement), put(noise(B, 2, C), tokens)
    packing = {name: put(y[:, :2], P(*tokens[:1])) for name, y in PACKING.items()}
    with jax.set_mesh(mesh()) if set_mesh else contextlib.nullcontext():
        (dp, dx, _), (out, _) = differentiated(kind, "xla" if kind == "rwkv7" else "reference", mapped).eval_shape(
            p, x, tuned(kind), packing
        )
    got, want = jax.tree.map(lambda y: jax.typeof(y).sharding.spec, ((dp, dx, out), (p, x, x)))
    assert got == want


def test_decoding_outside_jit_keeps_the_heads_split():
    kind = "retnet"
    p, x, ids = weights(kind, "tensor"), noise(B, T, C)[:1, :1], PACKING["segment_ids"][:1, :1]
    call = functools.partial(block, kind, p, segment_ids=ids, implementation="reference")
    out, state = call(x, tuned(kind).with_segment_id(0))
    assert PACKING["mask"][0, 0]
    assert_close({"out": out}, {"out": unsharded(kind)["[1][0]"][:1, :1]}, "float32")
    assert state.recurrence.sharding.spec == P(None, "model", None, None)
    later = jax.eval_shape(lambda state: jax.lax.scan(lambda s, _: call(x, s)[::-1], state, length=2)[0], state)
    assert later.recurrence.sharding.spec == state.recurrence.sharding.spec
