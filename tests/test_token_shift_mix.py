"""The token shift, against its definition in `jax.numpy` on each row's unmasked tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_identical, differentiate, summed_gradient

import jaxlin
from jaxlin.kernels import token_shift

RNG = np.random.default_rng(0)
RESETS = np.stack([np.isin(np.arange(150), [0, 5, 16, 17, 64, 149]), RNG.random(150) < 0.1, RNG.random(150) < 0.1])
# Scattered gaps; one gap longer than a chunk, and another at the end; nothing left.
MASK = np.stack([RNG.random(150) < 0.7, np.isin(np.arange(150), [3, 4, 140]), np.zeros(150, bool)])


def sample(T=150, C=100, M=5, dtype="bfloat16", delta=False):
    rng = np.random.default_rng(1)
    arrays = {name: rng.normal(size=(3, T, C)).astype(dtype) for name in ["x", "delta"][: 1 + delta]}
    arrays |= {"mix": rng.random((M, C)).astype(dtype), "initial_state": np.float32(rng.normal(size=(3, C)))}
    return arrays, (rng.normal(size=(M, 3, T, C)).astype(dtype), np.float32(rng.normal(size=(3, C))))


def stacked(implementation, **arguments):
    mixed, last = jaxlin.token_shift_mix(**arguments, implementation=implementation)
    assert isinstance(mixed, tuple)
    return jnp.stack(mixed), last


def by_definition(x, mix, initial_state, delta=None, resets=None, mask=None):
    x, mix, delta = jax.tree.map(lambda y: y.astype(initial_state.dtype), (x, mix, delta))
    mixed, last = jnp.zeros((len(mix), *x.shape), x.dtype), []
    for row in range(len(x)):
        kept = np.arange(x.shape[1]) if mask is None else np.flatnonzero(mask[row])
        tokens = jnp.concatenate([initial_state[row, None], x[row, kept]])
        previous = tokens[:-1] if resets is None else jnp.where(resets[row, kept, None], 0, tokens[:-1])
        change = previous - tokens[1:] if delta is None else delta[row, kept]
        mixed = mixed.at[:, row, kept].set(tokens[None, 1:] + change[None] * mix[:, None])
        last.append(tokens[-1])
    return mixed, jnp.stack(last)


def check(function, arrays, seeds, **options):
    step = jax.jit(differentiate, static_argnums=0)
    got = step(functools.partial(function, **options), arrays, seeds)
    with jax.enable_x64():
        want = jax.device_get(
            step(functools.partial(by_definition, **options), jax.tree.map(np.float64, arrays), seeds)
        )
    assert_close(got, want, arrays["x"].dtype.name)
    assert (got["out"].dtype, got["state"].dtype) == (arrays["x"].dtype, np.float32)
    assert all(got[f"d{name}"].dtype == x.dtype for name, x in arrays.items())
    return jax.device_get(got)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(
    ("T", "C", "M", "dtype"),
    [(0, 8, 2, "float32"), (1, 768, 6, "bfloat16"), (65, 100, 1, "float16"), (9, 1100, 5, "float32")],
)
def test_sizes_and_dtypes(implementation, T, C, M, dtype, delta):
    check(functools.partial(stacked, implementation), *sample(T, C, M, dtype, delta))


@pytest.mark.parametrize("delta", [False, True])
def test_resets_and_masked_nans(implementation, delta):
    arrays, seeds = sample(M=2, dtype="float32", delta=delta)
    for x in arrays["x"], arrays.get("delta", arrays["x"]), *seeds[0]:
        x[~MASK] = np.nan
    got = check(functools.partial(stacked, implementation), arrays, seeds, resets=RESETS, mask=MASK)
    assert not got["out"][:, ~MASK].any()
    assert not got["dx"][~MASK].any()


def test_gaps_longer_than_one_search(monkeypatch, kernels):
    """The interpreter gets a shorter search in the place of more tokens."""
    T = 1100 if kernels != "interpret" else 140
    if kernels == "interpret":
        monkeypatch.setattr(token_shift, "SEARCH", type(token_shift.SEARCH)(16))
    mask = np.stack([np.isin(np.arange(T), kept) for kept in ([2, T - 10], [63, 64, T - 1], [T - 50])])
    check(functools.partial(stacked, kernels), *sample(T, 4, 1, "float32"), mask=mask)


def test_segment_ids_reset_where_they_change(implementation):
    arrays, resets = sample(20, M=1)[0], RESETS[:, :20] & (np.arange(20) > 0)
    by_ids = stacked(implementation, **arrays, segment_ids=np.cumsum(resets, -1), initial_segment_id=0)
    assert_identical(by_ids, stacked(implementation, **arrays, resets=resets))


def test_a_first_call_of_one_token_then_more(implementation):
    def chained(x, mix, initial_state):
        first, state = stacked(implementation, x=x[:, :1], mix=mix, initial_state=initial_state)
        rest, state = stacked(implementation, x=x[:, 1:], mix=mix, initial_state=state)
        return jnp.concatenate([first, rest], -2), state

    check(chained, *sample(T=10))


def test_no_state_in_or_out_and_an_unused_mix(implementation):
    (arrays, (seed, _)), name = sample(T=10, M=3), "initial_state"

    def without_state(function):
        return lambda **x: (function(x=x["x"], mix=x["mix"])[0][0], x[name])

    got = without_state(functools.partial(jaxlin.token_shift_mix, implementation=implementation))
    want = without_state(functools.partial(by_definition, initial_state=0 * arrays[name]))
    assert_close(*(jax.jit(differentiate, static_argnums=0)(f, arrays, (seed[0], None)) for f in (got, want)))


@pytest.mark.gpu
@pytest.mark.parametrize("delta", [False, True])
def test_offsets_past_32_bits_and_more_programs_than_a_grid_axis_holds(delta):
    """The last of 17 rows of 32768 x 4096 equals that row alone, bit for bit, every time."""

    @functools.partial(jax.jit, static_argnums=0)
    def last_row(rows, x, mix):
        x = jnp.where((jnp.arange(rows) == rows - 1)[:, None, None], jnp.tile(x, (1, 512, 1)), 0)
        arrays = {"x": x, "mix": mix} | ({"delta": x} if delta else {})
        got = differentiate(functools.partial(stacked, "triton"), arrays, (x[None], None))
        return {name: y[0, -1, -99:] if name == "out" else y[-1, -99:] for name, y in got.items() if name != "dmix"}

    arrays = sample(64, 4096, 1)[0]
    for _ in range(10):
        assert_identical(*(last_row(rows, arrays["x"][0], arrays["mix"]) for rows in (17, 1)))


@pytest.mark.parametrize("transform", ["vmap(grad)", "grad(vmap)", "pmap", "shard_map"])
def test_mix_gets_each_rows_gradient_once(implementation, transform):
    (x, mix, _), (seed, _) = (each.values() if isinstance(each, dict) else each for each in sample(5, 8, 2, "float32"))
    x, seed = x[:2], seed[:, :2].swapaxes(0, 1)

    def loss(mix, x, seed):
        return jnp.sum(jnp.moveaxis(stacked(implementation, x=x, mix=mix)[0], 0, -3) * seed)

    want = np.einsum("btc,bmtc->mc", -np.diff(x, axis=1, prepend=0), seed)
    assert_close({"dmix": summed_gradient(transform, implementation, loss, mix, (x, seed))}, {"dmix": want}, "float32")


def test_a_mask_under_vmap_over_an_explicit_mesh_axis():
    x, mask = np.float32([[[1], [2], [3]], [[4], [5], [6]]]), np.array([[True, False, True], [False, True, True]])
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")), jax.P("rows"))

    def previous(x, mask):
        return jaxlin.token_shift_mix(x, np.ones((1, 1), "float32"), mask=mask, implementation="xla")[0][0]

    got = jax.jit(jax.vmap(previous))(*jax.device_put((x, mask), rows))
    assert np.array(got)[..., 0].tolist() == [[0, 0, 1], [0, 0, 5]]
