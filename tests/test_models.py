"""Whole models: logits, states, the loss, and what tuning adds."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from blocks import by_path, noise
from flax import nnx
from harness import assert_close, assert_identical
from jax.flatten_util import ravel_pytree
from tiny import EXACT, TOKENS, VOCABULARY, both

from jaxlin import layers, models
from jaxlin.layers import retnet
from jaxlin.models import architecture, cross_entropy, equinox, flax

TARGETS = np.where(np.arange(7) == 4, -100, np.roll(TOKENS, -1, -1))
exhaustive = pytest.mark.exhaustive
rwkv7_first = pytest.mark.parametrize("kind", ["rwkv7", pytest.param("rwkv6", marks=exhaustive)])


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def assert_same(got, want):
    got, want = by_path(got), by_path(want)
    assert got.keys() == want.keys()
    assert_close(got, want, "float32", **dict.fromkeys(want, 1e-4))


@functools.cache
def expected(kind):
    """The loss and its gradients, from all logits at once."""
    loss = jax.value_and_grad(lambda p: tiny.cross_entropy(tiny.by_blocks(kind, p, TOKENS), TARGETS))
    return jax.jit(loss)(tiny.parameters(kind))


@both
def test_logits_are_the_blocks_and_calls_chain(kind):
    p, t = tiny.parameters(kind), np.arange(7)
    want = jax.jit(functools.partial(tiny.by_blocks, kind))(p, TOKENS)
    state = models.initial_state(p, TOKENS, implementation="reference")

    def step(state, mask):
        logits, state = models.apply(p, jnp.where(mask, TOKENS, -1), state, mask=mask, **EXACT)
        return state, jnp.where(mask[None, :, None], logits, 0)

    state, halves = jax.lax.scan(step, state, np.stack([t < 3, t >= 3, t < 0]))
    assert_same([halves.sum(0), state.hidden @ p["head.weight"].T], [want, want[:, -1]])


@rwkv7_first
@pytest.mark.parametrize("options", [pytest.param({}, marks=exhaustive), {"scan_layers": True, "remat": True}], ids=str)
def test_the_loss_in_pieces_and_its_gradients(kind, options, monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_IN_A_PIECE", 2 * 3 * VOCABULARY)  # three pieces, the last one short
    step = jax.jit(jax.value_and_grad(functools.partial(models.loss, **EXACT, **options)))
    assert_same(step(tiny.parameters(kind), TOKENS, TARGETS), expected(kind))


def test_the_loss_holds_one_piece_of_logits_and_frozen_weights_get_no_gradient():
    p = jax.eval_shape(lambda: models.init(jax.random.key(0), "rwkv7", vocabulary=2**16, width=64, layers=1))
    pairs = jax.eval_shape(lambda p: models.lora(jax.random.key(0), p, 4), p)
    tokens = jax.ShapeDtypeStruct((4, 4096), jnp.int32)
    step = jax.jit(jax.grad(lambda pairs, p, x: models.loss(p | pairs, x, x, implementation="reference")))
    products = [line for line in step.lower(pairs, p, tokens).as_text().splitlines() if "dot_general" in line]
    results = {line.rpartition("tensor<")[2].rpartition("x")[0] for line in products}
    assert "4x1024x65536" in results
    assert not results & {"4x4096x65536", "65536x64", "64x65536", "256x64", "64x256"}


@rwkv7_first
def test_packed_documents_start_from_the_tuned_states_with_lora(kind):
    p, extra, borders = tiny.parameters(kind), tiny.tuning(kind), np.array([0, 3, 6])
    apart, targets = TOKENS[:, :6].reshape(4, 3), TARGETS[:, :6].reshape(4, 3)

    def separately(extra):
        merged = {name: x for name, x in models.merge(p | extra).items() if "time_state" not in name}
        states = [layers.State(recurrence=extra[f"blocks.{n}.att.time_state"].mT) for n in range(tiny.LAYERS)]
        return tiny.cross_entropy(tiny.by_blocks(kind, merged, apart, states), targets)

    def packed(extra):
        return models.loss(p | extra, TOKENS, TARGETS, cu_seqlens=borders, scan_layers=True, **EXACT)

    got, want = (jax.jit(jax.value_and_grad(loss))(extra) for loss in (packed, separately))
    assert all(np.any(x) for x in want[1].values())
    assert_same(got, want)


@exhaustive
@both
def test_scanned_layers_carry_their_states_and_ids(kind):
    p, ids = tiny.parameters(kind), np.array([0, 0, 1, 1, 1, 2, 2])
    apply = functools.partial(models.apply, p, **EXACT)
    _, state = apply(TOKENS[:, :3], segment_ids=ids[:3], scan_layers=True)
    logits, state = apply(TOKENS[:, 3:], state, segment_ids=ids[3:], scan_layers=True)
    want, final = apply(TOKENS, segment_ids=ids)
    assert_same([logits, state], [want[:, 3:], final])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@rwkv7_first
@pytest.mark.parametrize("scan_layers", [False, True])
@exhaustive
def test_fsdp_with_tensor_parallelism(kind, scan_layers, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    models.save(tiny.parameters(kind), tmp_path / "model.safetensors")
    p = models.load(tmp_path, sharding=models.sharded(mesh, fsdp="data", tensor="model"))
    tokens, targets = jax.device_put((TOKENS, TARGETS), jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(functools.partial(models.loss, scan_layers=scan_layers, **EXACT)))
        value, gradients = step(p, tokens, targets)
    assert p["blocks.1.ffn.value.weight"].sharding.spec == jax.P("data", "model")
    assert all(x.sharding.is_equivalent_to(p[name].sharding, x.ndim) for name, x in gradients.items())
    assert_same((value, gradients), expected(kind))


@exhaustive
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("scan_layers", [False, True])
def test_the_loss_over_split_time(scan_layers):
    by_time, padded = jax.P(None, "t"), [np.pad(x, ((0, 0), (0, 1)), constant_values=-1) for x in (TOKENS, TARGETS)]

    @jax.shard_map(
        mesh=jax.make_mesh((2,), ("t",), (jax.sharding.AxisType.Auto,)),
        in_specs=(jax.P(), by_time, by_time),
        out_specs=jax.P(),
    )
    def loss(p, tokens, targets):
        return models.loss(p, tokens, targets, mask=tokens >= 0, time_axis_name="t", scan_layers=scan_layers, **EXACT)

    assert_same(jax.jit(jax.value_and_grad(loss))(tiny.parameters(), *padded), expected("rwkv7"))


@exhaustive
@pytest.mark.parametrize(("dtype", "options"), [("bfloat16", {"scan_layers": True, "remat": True}), ("float16", {})])
@both
def test_the_kernels_in_16_bits(kernels, kind, dtype, options):
    loss = functools.partial(models.loss, dtype=dtype, implementation=kernels, **options)
    tokens, targets = np.tile(TOKENS, 3), np.pad(TARGETS, ((0, 0), (0, 14)), constant_values=-1)  # so that norms fuse
    (value, gradients), want = jax.jit(jax.value_and_grad(loss))(tiny.parameters(kind), tokens, targets), expected(kind)
    np.testing.assert_allclose(value, want[0], rtol=0.02)
    assert_close({"all": ravel_pytree(gradients)[0]}, {"all": ravel_pytree(want[1])[0]}, all=0.2)


@both
def test_a_block_is_its_time_mix_then_its_channel_mix(kind):
    module, p, x = architecture.KINDS[kind], architecture.block(tiny.parameters(kind), 0), noise(2, 1, tiny.C)
    state = jax.tree.map(lambda y: noise(*y.shape), layers.State.zeros(2, width=tiny.C, head_size=8))
    own = {name: y for name, y in p.items() if name.startswith(("ln2", "ffn"))}

    @jax.jit
    def halves():
        y, *_, first = module.time_mix({name: p[name] for name in p.keys() - own}, x, state=state)
        y, second = module.channel_mix(own, y, state)
        return y, first._replace(ffn_token=second.ffn_token)

    y, *_, final = jax.jit(module.block)(p, x, state=state)
    assert_same(halves(), (y, final))


def test_retnets_zero_state_is_what_it_returns():
    p = jax.eval_shape(lambda: retnet.init(jax.random.key(0), 16))
    _, want = jax.eval_shape(functools.partial(retnet.block, heads=2), p, np.zeros((3, 1, 16), "float32"))
    got = retnet.State.zeros(3, width=16, heads=2)
    assert [(x.shape, x.dtype, bool(x.any())) for x in got] == [(x.shape, x.dtype, False) for x in want]


@both
def test_adamw_decays_only_the_large_matrices_and_doubles_the_decays_rate(kind):
    p, optimiser = tiny.parameters(kind), models.adamw(0.01, weight_decay=0.5)
    with jax.numpy_dtype_promotion("standard"):
        updates, _ = jax.jit(lambda p: optimiser.update(jax.tree.map(jnp.ones_like, p), optimiser.init(p), p))(p)
    large = "emb", "head", "receptance", "key", "value", "gate", "output"
    for name, x in p.items():
        decayed, doubled = name.split(".")[-2] in large, name.split(".")[-1] in ("w0", "time_decay")
        np.testing.assert_allclose(updates[name], -0.01 * (1 + doubled + 0.5 * decayed * x), atol=1e-6, err_msg=name)


def test_the_modules_call_the_functions():
    p = jax.tree.map(jnp.asarray, tiny.parameters() | tiny.tuning())
    want = {"logits": models.apply(p, TOKENS[:, :1], **EXACT)[0]}
    for module in flax, equinox:
        model = module.Model(p, dtype=np.float32)
        assert_identical({"logits": model(TOKENS[:, :1], implementation="reference")[0]}, want)
        assert jax.eval_shape(lambda model: model.loss(TOKENS, TARGETS, implementation="reference"), model).shape == ()
    model = flax.Model(p)
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == sum("lora" in name for name in p)
    for tree in nnx.state(model), eqx.filter(equinox.Model(p), eqx.is_array):
        assert sorted(jax.tree.leaves(models.groups(tree))) == sorted(models.groups(p).values())
    assert nnx.Optimizer(model, models.adamw(optax.constant_schedule(1e-3)), wrt=nnx.Param).step[...] == 0


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"head.weight": None}, {}, "lacks head.weight"),
        ({"blocks.1.att.time_state": noise(1, 8, 8)}, {}, r"blocks.1.att.time_state must have shape \[H, N, N\]"),
        ({"blocks.2.att.time_state": noise(2, 8, 8)}, {}, "lacks blocks.2"),
        ({"blocks.0.ffn.key.lora_a": noise(2, 16)}, {}, "lacks blocks.0.ffn.key.lora_b"),
        ({"emb.weight": np.zeros((24, 16), "int8")}, {}, "emb.weight must be floating"),
        ({"blocks.0.att.time_state": noise(2, 8, 8)}, {"segment_ids": TOKENS}, "Mark them with cu_seqlens"),
        ({"blocks.0.att.a1": noise(16, 9), "blocks.0.att.a2": noise(9, 16)}, {"scan_layers": True}, "att.a1 differs"),
        ({}, {"tokens": TOKENS + 20}, "tokens must be from 0 to 23"),
        ({}, {"tokens": np.float32(TOKENS)}, "tokens must be of an integer dtype"),
        ({}, {"targets": TARGETS + 20}, "targets must be from 0 to 23"),
        ({}, {"targets": TARGETS[:, 1:]}, "targets must have the shape of tokens"),
        ({}, {"state": layers.State()}, "state must be a models.State of 2 blocks"),
        ({}, {"masks": True}, r"got \['masks'\]"),
        ({}, {"dtype": "int8"}, "dtype must be bfloat16"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(change, arguments, message):
    p = {name: x for name, x in (tiny.parameters() | change).items() if x is not None}
    with pytest.raises((TypeError, ValueError), match=f"models.loss: .*{message}"):
        models.loss(p, **{"tokens": TOKENS, "targets": TARGETS} | EXACT | arguments)


def test_traced_ids_outside_the_vocabulary_give_nan_and_no_targets_give_zero():
    loss, one = jax.jit(functools.partial(models.loss, tiny.parameters(), **EXACT)), np.ones((1, 1), "int32")
    got = [loss(token * one, target * one) for token, target in ((24, 1), (-1, 1), (1, 24), (1, -1))]
    np.testing.assert_array_equal(got, [np.nan, np.nan, np.nan, 0])
