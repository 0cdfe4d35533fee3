"""What all blocks do alike: documents across calls, float16, strict promotion, and errors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from blocks import MODULES, C, H, block, by_path, every_block, noise, parameters
from harness import assert_close

import jaxlin
from jaxlin.layers import State, retnet

T = 6
x = noise(3, T, C)


@every_block
def test_a_state_carries_its_document_from_token_to_token(kind):
    """The rows have a border, a gap that holds another id, and nothing before their second document."""
    ids = np.array([[4, 4, 4, 5, 5, 0], [4, 4, 9, 9, 4, 4], [3, 3, 3, 0, 0, 2]], "int16")
    mask = np.array([[1] * 6, [1, 1, 0, 0, 1, 1], [0, 0, 0, 1, 1, 1]], bool)
    call = functools.partial(block, kind, parameters(kind), implementation="reference")

    def step(state, token):
        out, state = call(token[0][:, None], state, segment_ids=token[1][:, None], mask=token[2][:, None])
        return state, out[:, 0]

    @jax.jit
    def both(x):
        empty = call(x[:, :0], segment_ids=ids[:, :0])[1]
        state, out = jax.lax.scan(step, empty, (x.swapaxes(0, 1), ids.T, mask.T))
        return (out.swapaxes(0, 1), state), call(x, MODULES[kind].State(), segment_ids=ids, mask=mask)

    got, want = both(x)
    assert_close(by_path(got), by_path(want), "float32")
    assert isinstance(got[1], MODULES[kind].State)
    assert got[1].segment_id.tolist() == [0, 4, 2]
    assert kind != "retnet" or got[1].position.tolist() == [1, 4, 1]


def test_a_tuned_state_starts_the_document_that_it_names_and_calls_without_ids_keep_the_id():
    call = jax.jit(functools.partial(block, "rwkv6", parameters("rwkv6"), x[:, :1], implementation="reference"))
    tuned = State(recurrence=noise(H, C // H, C // H))
    got = call(tuned.with_segment_id(7), segment_ids=np.array([[7], [8], [7]]))[0]
    each = np.stack([tuned.recurrence, 0 * tuned.recurrence, tuned.recurrence])
    want, state = call(State(recurrence=each).with_segment_id(np.array([1, 2, 3])))
    assert_close({"out": got}, {"out": want}, "float32")
    assert state.segment_id.tolist() == [1, 2, 3]
    assert state.with_segment_id(None).segment_id is None


def overflowing(kind):
    """Parameters under which the recurrence's output and the hidden channels pass 65,504, and nothing else does."""
    p = dict(parameters(kind))
    for name in p:
        if re.search(r"(att.(receptance|key|value)|[qkv]_proj).weight", name):
            p[name] = 200 * p[name]
        elif re.search(r"ffn.(key|fc1|gate).weight", name):
            p[name] = 600 * p[name]
        elif re.search(r"ffn.(value|fc2).weight", name):
            p[name] = p[name] / 2**16
    if kind == "rwkv7":  # its bonus goes around the norm
        p["att.r_k"] = p["att.r_k"] / 2**14
    return p


@every_block
def test_float16_does_not_overflow_before_a_norm(kind):
    @functools.partial(jax.jit, static_argnums=0)
    def results(dtype, p):
        out, pull = jax.vjp(lambda p: block(kind, p, x.astype(dtype), implementation="reference")[0], p)
        return {"out": out} | pull(x.astype(dtype) / 64)[0]

    got, want = (results(dtype, overflowing(kind)) for dtype in ("float16", "float32"))
    assert got["out"].dtype == jnp.float16
    assert_close(got, want, "float16", **dict.fromkeys(parameters(kind), 3e-2))


@every_block
def test_float16_reaches_the_kernels_as_bfloat16_under_strict_promotion(kind, monkeypatch):
    name, seen = kind.replace("retnet", "retention"), set()

    def op(*arrays, **options):
        seen.update(y.dtype.name for y in arrays)
        return real(*arrays, **options)

    real = getattr(jaxlin, name)
    monkeypatch.setattr(jaxlin, name, op)
    call = functools.partial(block, kind, implementation="interpret")
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for dtype in ("float32", "bfloat16"):
            p = {name: y.astype(dtype) for name, y in parameters(kind).items()}
            assert jax.eval_shape(call, p, x.astype("float16"))[0].dtype == jnp.float16
    assert seen == {"bfloat16"}


@every_block
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resets": np.zeros(T)}, "resets must be bool"),
        ({"resets": np.zeros(2, bool)}, "resets must have shape [..., T] = (3, 6), got (2,)"),
        ({"segment_ids": np.zeros(T)}, "segment_ids must be of an integer dtype"),
        ({"segment_ids": np.zeros(T, int), "resets": np.zeros(T, bool)}, "expected at most one of resets and segment"),
        ({"implementation": "cuda"}, "implementation must be None or one of"),
        ({"time_axis_name": "time"}, "time_axis_name must be an axis of a shard_map"),
        ({"state": (None, None, None)}, "state must be a jaxlin.layers."),
    ],
)
def test_a_bad_option_names_the_block(kind, options, message):
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{kind} block: {message}")):
        block(kind, parameters(kind), x, **options)


@pytest.mark.parametrize(
    ("kind", "state", "message"),
    [
        ("rwkv7", State(recurrence=np.zeros((8, 8))), "state.recurrence must have shape [..., H, K, V] = (3, 2, 8, 8)"),
        ("rwkv7", State(ffn_token=np.zeros(C, int)), "state.ffn_token must be bfloat16, float16 or float32"),
        ("rwkv6", State(np.zeros((2, C))), "state.att_token must have shape [..., C] = (3, 16), got (2, 16)"),
        ("rwkv6", State().with_segment_id(np.zeros(3)), "state.segment_id must be of an integer dtype"),
        ("rwkv6", retnet.State(), "state must be a jaxlin.layers.parts.State, got jaxlin.layers.retnet.State"),
        ("retnet", retnet.State(np.zeros(2, "uint32")), "state.position must have shape [...] = (3,), got (2,)"),
        ("rwkv7", State(recurrence=np.zeros((H, 8, 8))), "expected a state with a segment_id beside segment_ids"),
        ("rwkv6", State(ffn_token=np.zeros(C)), "expected a state with a segment_id beside segment_ids"),
        ("retnet", retnet.State(3), "expected a state with a segment_id beside segment_ids"),
    ],
)
def test_a_bad_state_names_the_block_and_the_field(kind, state, message):
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{kind} block: {message}")):
        block(kind, parameters(kind), x, state, segment_ids=np.zeros(T, int))


def test_a_head_too_wide_for_the_kernels_names_the_block():
    p = jax.eval_shape(lambda: retnet.init(jax.random.key(0), 512))
    with pytest.raises(ValueError, match=r'^retnet block: implementation="interpret" needs K <= 256'):
        retnet.block(p, np.zeros((1, 512)), heads=1, implementation="interpret")


def test_integer_weights_are_refused():
    p = parameters("retnet") | {"ffn.fc1.weight": np.zeros((2 * C, C), "int8")}
    with pytest.raises(TypeError, match=re.escape("retnet block: ffn.fc1.weight must be floating, got int8")):
        block("retnet", p, x)
