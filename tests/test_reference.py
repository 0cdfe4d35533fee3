"""The scans that judge every other implementation, against the definition written out in NumPy."""

import jax
import numpy as np
import pytest
from harness import cotangents, error, exact, run


def by_definition(k, v, initial_state, scale=None, resets=None, segment_ids=None, mask=None, **x):
    out, state = np.zeros(v.shape), np.array(initial_state)
    for row, head in np.ndindex(state.shape[:2]):
        S, document = state[row, head], x.get("initial_segment_id")
        for t in range(k.shape[1]) if mask is None else np.flatnonzero(mask[row]):
            if resets is not None and resets[row, t]:
                S = 0 * S
            if segment_ids is not None and segment_ids[row, t] != document:
                S, document = 0 * S, segment_ids[row, t]
            at = row, t, head
            written = np.outer(k[at], v[at])
            if "a" in x:
                S = np.diag(np.exp(x["log_w"][at])) @ S + np.outer(x["b"][at], x["a"][at] @ S) + written
                out[at] = (scale or 1) * x["r"][at] @ S
            elif "u" in x:
                out[at] = (scale or 1) * x["r"][at] @ (S + np.diag(x["u"][head]) @ written)
                S = np.diag(np.exp(x["log_w"][at])) @ S + written
            else:
                S = np.exp(x["log_gamma"][head]) * S + written
                out[at] = (scale or k.shape[-1] ** -0.5) * x["q"][at] @ S
        state[row, head] = S
    return out, state


RNG = np.random.default_rng(0)
RESETS, MASK, IDS = RNG.random((4, 20)) < 0.2, RNG.random((4, 20)) < 0.6, RNG.integers(-1, 1, (4, 20))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.3},
        {"resets": RESETS},
        {"mask": MASK},
        {"segment_ids": IDS, "initial_segment_id": 0},
        {"resets": RESETS, "mask": MASK},
        {"segment_ids": IDS, "initial_segment_id": 0, "mask": MASK},
    ],
    ids="+".join,
)
def test_values_and_gradients_follow_the_definition(sample, options):
    arrays = sample(T=20, K=5, V=7, dtype="float64", lead=(4,))
    arrays = {name: x.astype("float64") for name, x in arrays.items()}
    with jax.enable_x64():
        got = run("reference", arrays, **options)
    errors = {name: error(x, got[name]) for name, x in exact(arrays, **options).items()}
    assert errors == pytest.approx(dict.fromkeys(got, 0), abs=1e-12)
    out, state = by_definition(**arrays, **options)
    np.testing.assert_allclose(got["out"], out, atol=1e-12)
    np.testing.assert_allclose(got["state"], state, atol=1e-12)

    def loss(name, step):
        results = by_definition(**arrays | {name: arrays[name] + step}, **options)
        return sum(np.vdot(x, seed) for x, seed in zip(results, cotangents(arrays), strict=True))

    for name, x in arrays.items():
        step = 1e-6 * np.random.default_rng(2).normal(size=x.shape)
        assert np.vdot(got[f"d{name}"], step) == pytest.approx((loss(name, step) - loss(name, -step)) / 2, rel=1e-5)
