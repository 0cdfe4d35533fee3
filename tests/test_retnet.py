"""The RetNet block."""

import functools
import math

import jax
import numpy as np
import pytest
from harness import assert_close

from jaxlin.layers import retnet

pytestmark = pytest.mark.usefixtures("short_chunks")
C, H, T = 32, 2, 24
x = np.float32(np.random.default_rng(0).normal(size=(2, T, C)))


@functools.cache
def parameters():
    fresh = jax.jit(retnet.init, static_argnums=(1, 2, 3))(jax.random.key(0), C, 48, 40)
    return {name: np.asarray(y) * np.linspace(0.5, 1.5, y.shape[-1], dtype="float32") for name, y in fresh.items()}


@functools.partial(jax.jit, static_argnames="time_axis_name")
def block(x, state=None, **options):
    with jax.default_matmul_precision("highest"):
        return retnet.block(parameters(), x, state, heads=H, **options)


@pytest.fixture(autouse=True)
def made_outside_jit():
    parameters()


def test_it_equals_the_papers_parallel_form():
    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    p, t = {name.split(".")[-2]: np.float64(y).T for name, y in parameters().items()}, np.arange(T)
    y = norm(x[0]) * p["retention_layer_norm"]
    q, k, v, g = ((y @ p[f"{name}_proj"]).reshape(T, H, -1) for name in "qkvg")
    turn = np.exp(1j * t[:, None, None] / 1e4 ** np.linspace(0, 1, C // H // 2))
    scores = np.einsum("ihk,jhk->hij", q.view(complex) * turn, (k.view(complex) * turn).conj()).real
    decay = np.tril(np.array([1 - 2**-5, 1 - 2**-6])[:, None, None] ** (t[:, None] - t))
    out = np.einsum("hij,jhv->ihv", scores * decay / np.sqrt(decay.sum(-1, keepdims=True) * C / H), v)
    middle = x[0] + (norm(out) * g / (1 + np.exp(-g))).reshape(T, -1) @ p["out_proj"]
    y = norm(middle) * p["final_layer_norm"]
    hidden = y @ p["fc1"] * (1 + np.vectorize(math.erf)(y @ p["fc1"] / 2**0.5)) / 2
    want = middle + (hidden * (y @ p["gate"])) @ p["fc2"]
    assert_close({"change": block(x)[0][0] - x[0]}, {"change": want - x[0]}, "float32")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_equals_torchscales_layer():
    """Optional: `uv run --with torchscale pytest tests/test_retnet.py`."""
    torch, official = pytest.importorskip("torch"), pytest.importorskip("torchscale.architecture.retnet")
    sizes = {"embed_dim": C, "value_embed_dim": 48, "ffn_embed_dim": 40, "retention_heads": H}
    config = pytest.importorskip("torchscale.architecture.config").RetNetConfig(
        **{f"decoder_{name}": size for name, size in sizes.items()}
    )
    layer = official.DecoderLayer(config, 0)
    for name, fresh in retnet.init(jax.random.key(0), C, 48, 40).items():
        assert fresh.max() == pytest.approx(layer.state_dict()[name].max().item(), rel=0.02)
    layer.load_state_dict({name: torch.tensor(y) for name, y in parameters().items()})
    want = layer(torch.tensor(x), retention_rel_pos=official.RetNetRelPos(config)(T))[0].detach().numpy()
    assert_close({"change": block(x)[0] - x}, {"change": want - x}, "float32")


def test_documents_gaps_and_carried_states_equal_plain_calls():
    t = np.arange(T)
    mask, holes = (t < 4) | (t >= 12), np.where((t >= 4)[:, None] & (t < 12)[:, None], np.nan, x)
    first, state = block(x[:, :8])
    step, state = block(x[:, 8:9], state)
    packed, last = block(holes, mask=mask, segment_ids=t // 16)
    got = {"carried": np.hstack([first, step]), "gap": packed[:, mask][:, :8], "second": packed[:, 16:]}
    want = {"carried": block(x)[0][:, :9], "gap": block(x[:, mask][:, :8])[0], "second": block(x[:, 16:])[0]}
    assert_close(got, want, "float32")
    assert (state.position.tolist(), last.position.tolist()) == ([9, 9], [8, 8])


def test_far_positions_turn_as_exactly_as_near_ones():
    near, far = (block(x, retnet.State(np.uint32(position)))[0] - x for position in (10**4, 4 * 10**9))
    assert_close({"change": far}, {"change": near}, "float32")


@pytest.mark.parametrize("explicit", [False, True])
def test_time_splits_over_devices(explicit):
    t, devices = np.arange(T), jax.devices("cpu")[:4]
    mesh, by_time = jax.make_mesh((4,), ("time",), devices=devices), jax.P(None, "time")
    packing = {"mask": np.stack([t % 5 > 0, t // 6 != 1]), "segment_ids": np.stack([t // 14, 0 * t])}

    def call(x, packing, name=None):
        return block(x, retnet.State(np.uint32(3)).with_segment_id(0), time_axis_name=name, **packing)

    manual = functools.partial(call, name="time")
    split = call if explicit else jax.shard_map(manual, mesh=mesh, in_specs=by_time, out_specs=(by_time, jax.P()))
    with jax.default_device(devices[0]):
        got, want = jax.jit(split)(*jax.device_put((x, packing), jax.NamedSharding(mesh, by_time))), call(x, packing)
    assert_close(*(dict(enumerate(jax.tree.leaves(each))) for each in (got, want)), "float32")


def test_heads_must_divide_the_widths():
    with pytest.raises(ValueError, match="heads must divide half the width, 16, and the value width, 48, got 3"):
        retnet.block(parameters(), x, heads=3)
