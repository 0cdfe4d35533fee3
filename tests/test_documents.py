"""Documents that go on, or end, between two calls: `initial_segment_id`."""

import functools

import harness
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxlin
from jaxlin.ops.positions import last_segment_id, positions

# The state's document: goes on; ends at the cut; goes on behind masked tokens; ends behind them; waits.
IDS = np.array([[7, 7, 8, 8], [8, 8, 8, 7], [1, 2, 7, 3], [7, 7, 7, 9], [1, 2, 3, 4]], "int8")
MASK = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
COUNTS, TOTALS, LAST = (
    [[3, 4, 1, 2], [1, 2, 3, 1], [0, 0, 3, 0], [0, 0, 0, 1], [0] * 4],
    [2, 1, 3, 1, 2],
    [8, 7, 7, 9, 7],
)
OPS = [*harness.ARGUMENTS, "positions"]


def count(op, x, before, implementation="xla", **options):
    """On ones x [..., T, 1], each op counts a document's tokens, of which the state has seen `before` [...]."""
    if op == "positions":
        return positions(op, x, before, **options)
    y, options = x[..., None], options | {"implementation": implementation}
    own = {"rwkv7": {"log_w": 0 * y, "a": 0 * y, "b": y}, "rwkv6": {"log_w": 0 * y, "u": np.ones((1, 1))}}
    own = own.get(op, {"log_gamma": np.zeros(1)})
    out, state = getattr(jaxlin, op)(y, y, y, **own, initial_state=before[..., None, None, None], **options)
    return out[..., 0, 0], state[..., 0, 0, 0]


def spread(how, function):
    """`function(x, state, **options)` on the rows above, each from a state of 2 in document 7."""

    def local(x, ids, mask, state, first, **options):
        options |= {"segment_ids": ids, "mask": mask}
        return *function(x, state, initial_segment_id=first, **options), last_segment_id("op", x, first, **options)

    timed, rows = (np.ones((5, 4, 1), "float32"), IDS, MASK), (np.full(5, 2, "float32"), np.full(5, 7))
    kind = jax.sharding.AxisType.Explicit if how.startswith("explicit") else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((5 if how == "explicit rows" else 4,), ("x",), (kind,), devices=jax.devices("cpu"))
    if how == "vmap":
        local = jax.vmap(local)
    elif how == "shard_map":
        specs = {"in_specs": (P(None, "x"),) * 3 + (P(), P()), "out_specs": (P(None, "x"), P(), P())}
        local = jax.shard_map(functools.partial(local, time_axis_name="x"), mesh=mesh, **specs)
    else:
        timed = jax.device_put(timed, jax.NamedSharding(mesh, P("x") if how == "explicit rows" else P(None, "x")))
    return jax.device_get(jax.jit(local)(*timed, *rows))


@pytest.mark.parametrize("how", ["vmap", "shard_map", "explicit rows", "explicit time"])
@pytest.mark.parametrize("op", OPS)
def test_the_first_unmasked_token_is_compared_with_the_states_id(op, how):
    counts, totals, last = spread(how, functools.partial(count, op))
    assert (np.where(MASK, counts, 0).tolist(), totals.tolist(), last.tolist()) == (COUNTS, TOTALS, LAST)


@pytest.mark.parametrize("how", ["vmap", "shard_map", "explicit time"])
def test_the_token_shift_drops_another_documents_token(how):
    def previous(x, state, **options):
        (y,), last = jaxlin.token_shift_mix(x, np.ones((1, 1)), initial_state=state[..., None], **options, **xla)
        return y[..., 0], last[..., 0]

    xla = {"implementation": "xla"}
    out, last, _ = spread(how, previous)
    assert out.tolist() == [[2, 1, 0, 1], [0, 1, 1, 0], [0, 0, 2, 0], [0] * 4, [0] * 4]
    assert last.tolist() == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("op", harness.ARGUMENTS)
def test_decoding_equals_one_call(op, implementation):
    x, state, document, counts = np.ones((5, 1, 1), "float32"), np.full(5, 2, "float32"), np.full(5, 7), []
    for t in range(4):
        options = {"segment_ids": IDS[:, t, None], "mask": MASK[:, t, None]}
        out, state = count(op, x, state, implementation, initial_segment_id=document, **options)
        document = last_segment_id(op, x, document, **options)
        counts.append(out)
    assert (np.hstack(counts).tolist(), state.tolist(), document.tolist()) == (COUNTS, TOTALS, LAST)


def test_the_last_id_without_tokens_or_ids():
    x = np.ones((5, 4, 1))
    assert last_segment_id("op", x[:, :0], 7, segment_ids=IDS[:, :0]).tolist() == [7] * 5
    assert last_segment_id("op", x, None, segment_ids=IDS, mask=MASK).tolist() == [*LAST[:4], 0]
    assert last_segment_id("op", x, 300, segment_ids=IDS, mask=MASK).tolist() == [*LAST[:4], 300]
    assert (last_segment_id("op", x, 7), last_segment_id("op", x, None)) == (7, None)
    with pytest.raises(TypeError, match="the dtype of the state's id, int32, got uint32"):
        last_segment_id("op", x, np.int32(-1), segment_ids=np.uint32(IDS))


@pytest.mark.parametrize(
    ("first", "given"),
    [
        (np.int8(44), 300),
        (np.int8(-1), np.uint8(255)),
        (np.uint32(2**32 - 1), -1),
        (np.uint32(2**32 - 1), 2**32 - 1),
        (np.int32(-1), np.uint32(2**32 - 1)),
        (np.uint64(5), np.int8(5)),
    ],
)
def test_ids_of_two_dtypes_compare_by_value(first, given):
    counts, _ = positions("op", np.ones((1, 1)), 2, segment_ids=first[None], initial_segment_id=given)
    assert counts.tolist() == [3 if int(first) == int(given) else 1]


@pytest.mark.parametrize("op", [*OPS, "token_shift_mix"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": IDS}, "expected initial_segment_id beside segment_ids and initial_state, got None. Pass"),
        ({"initial_segment_id": 7}, "expected segment_ids beside initial_segment_id"),
        ({"segment_ids": IDS, "initial_segment_id": IDS[:, :1]}, r"initial_segment_id must have shape .* got \(5, 1\)"),
        ({"segment_ids": np.arange(4) << 32, "initial_segment_id": 0}, "segment_ids must fit int32, got 12884901888"),
        ({"segment_ids": IDS, "initial_segment_id": -(2**32)}, "initial_segment_id must fit int32, got -4294967296"),
        ({"segment_ids": IDS, "initial_segment_id": np.uint64(2**32)}, "initial_segment_id must fit uint32"),
    ],
)
def test_ids_that_would_be_misread_are_refused(op, options, message):
    x = np.ones((5, 4, 1), "float32")
    with pytest.raises(ValueError, match=f"^{op}: {message}"):
        if op == "token_shift_mix":
            jaxlin.token_shift_mix(x, x[0], initial_state=x[:, 0], **options)
        else:
            count(op, x, x[:, 0, 0], **options)
