"""Resets, segment ids and masks."""

import itertools

import harness
import numpy as np
import pytest
from harness import (
    HEADS,
    TOKENS,
    assert_close,
    assert_identical,
    call,
    check,
    cotangents,
    exact,
    per_token,
    run,
    tokens,
    with_nan,
)

STARTS = [0, 5, 16, 17, 64, TOKENS - 1]
RESETS = np.stack([np.isin(np.arange(TOKENS), STARTS), np.arange(TOKENS) == TOKENS - 30])
HARSH = -np.exp(np.random.default_rng(3).normal(size=(2, TOKENS, HEADS, 64)) - 1)

# Only RWKV7 has a form for each kind of decay.
decays = pytest.mark.parametrize(
    "arguments", [{"op": op} for op in harness.ARGUMENTS] + [{"log_w": HARSH}], ids=[*harness.ARGUMENTS, "rwkv7_harsh"]
)


@decays
@pytest.mark.parametrize(
    ("dtype", "log_w_dtype"), [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float32")]
)
@pytest.mark.pairs
def test_random_resets_and_masks(implementation, arguments, dtype, log_w_dtype):
    rng = np.random.default_rng(7)
    mask = rng.random((2, TOKENS)) < 0.8
    arrays = with_nan(harness.sample(dtype=dtype, log_w_dtype=log_w_dtype, **arguments), mask)
    got = check(implementation, arrays, resets=rng.random((2, TOKENS)) < [[0.1], [0.01]], mask=mask)
    assert not any(x[~mask].any() for x in per_token(got).values())


@decays
@pytest.mark.any_op
def test_packed_documents_equal_separate_runs(implementation, arguments):
    arrays = harness.sample(**arguments)
    got = check(implementation, arrays, resets=RESETS)
    for start, stop in itertools.pairwise([*STARTS, TOKENS]):
        moved = tokens(arrays, np.roll(np.arange(TOKENS), -start)) | {"initial_state": 0 * arrays["initial_state"]}
        alone = exact(moved, mask=np.arange(TOKENS) < stop - start)
        assert_close({"out": got["out"][0, start:stop]}, {"out": alone["out"][0, : stop - start]})
    assert_close({"state": got["state"][0]}, {"state": alone["state"][0]})


@decays
@pytest.mark.on_kernels
def test_no_gradient_leaves_its_document(implementation, arguments):
    arrays, inside = harness.sample(**arguments), np.isin(np.arange(TOKENS), range(17, 64))
    dout, dstate = cotangents(arrays)
    got = check(implementation, arrays, (dout * inside[:, None, None], 0 * dstate), resets=RESETS)
    assert not any(x[0, ~inside].any() for name, x in per_token(got).items() if name != "out")
    assert not got["dinitial_state"][0].any()


@pytest.mark.parametrize("op", ["rwkv7", "rwkv6"])
def test_values_so_wide_that_the_keys_are_decayed_ahead(kernels, op):
    mask = np.arange(TOKENS) % 9 > 0
    check(kernels, with_nan(harness.sample(op, K=70, V=130, lead=(), H=1), mask), resets=RESETS[1], mask=mask)


@pytest.mark.any_op
@pytest.mark.on_kernels
def test_a_reset_at_every_token(sample, implementation):
    check(implementation, sample(), resets=np.ones((2, TOKENS), bool))


@pytest.mark.any_op
def test_a_first_reset_discards_even_a_nan_state(sample, implementation):
    check(implementation, sample(initial_state=np.nan), resets=np.broadcast_to(RESETS[0], (2, TOKENS)))


@pytest.mark.any_op
def test_segment_ids_reset_where_they_change(sample, implementation):
    arrays, resets = sample(), RESETS & (np.arange(TOKENS) > 0)
    ids = 7 - np.cumsum(resets, -1) % 2
    by_ids = run(implementation, arrays, segment_ids=ids, initial_segment_id=7)
    assert_identical(by_ids, run(implementation, arrays, resets=resets))


def test_masked_tokens_are_as_if_deleted_with_their_ids(sample, implementation):
    arrays, kept = sample(T=24), ~np.isin(np.arange(24), range(8, 16))
    mask = np.stack([kept, np.zeros(24, bool)])
    dout, dstate = cotangents(arrays)
    seeds = np.where(mask[..., None, None], dout, np.full_like(dout, np.nan)), dstate
    got = run(
        implementation, with_nan(arrays, mask), seeds, mask=mask, segment_ids=np.int8(~kept), initial_segment_id=0
    )
    want = exact(tokens(arrays, kept), (dout[:, kept], dstate))
    assert_close(
        {name: x[0, kept] for name, x in per_token(got).items()}, {n: x[0] for n, x in per_token(want).items()}
    )
    assert_close(*({name: x[name][0] for name in ("state", "dinitial_state")} for x in (got, want)))
    assert_identical((got["state"][1], got["dinitial_state"][1]), (arrays["initial_state"][1], dstate[1]))
    assert not any(x[~mask].any() for x in per_token(got).values())


@pytest.mark.any_op
def test_a_masked_nan_stays_out_of_the_gradient_of_scale(sample):
    mask = np.arange(TOKENS) % 3 > 0
    check("xla", with_nan(sample(dtype="float32"), mask) | {"scale": np.float32(2)}, mask=mask)


def test_zero_decay_is_not_a_reset_in_rwkv7(implementation):
    arrays = harness.sample(log_w=np.where(RESETS[..., None, None], -np.inf, -0.1))
    decayed = check(implementation, arrays)["out"][0, 5]
    reset = call(**arrays, resets=RESETS, implementation="reference")[0][0, 5]
    assert np.linalg.norm(np.float32(decayed - reset)) > 0.01 * np.linalg.norm(np.float32(reset))
