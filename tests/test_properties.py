"""What must hold for any input, on seeded draws: a few on the CPU, and over a thousand on a GPU."""

import functools
import random
from typing import NamedTuple

import harness
import hypothesis
import jax
import numpy as np
import pytest
import test_token_shift_mix as shift
from harness import assert_close, assert_identical, check, run, tokens, with_nan
from hypothesis import strategies as st

DTYPES = ["bfloat16", "bfloat16", "float16", "float32"]
BORDER = 64  # of a chunk, in every implementation


class Shape(NamedTuple):
    """What decides the compiled program. Several contents share one, since compiling takes far longer than running."""

    op: str
    T: int
    H: int
    K: int
    V: int
    dtype: str
    log_w_dtype: str
    cut: int


class Contents(NamedTuple):
    seed: int
    decay: str
    resets: float  # the chance at each token
    gaps: float
    repeats: tuple | None  # for RWKV7: -a.b, the noise on the tokens that repeat, and their period


def draw_shape(seed, shortest, longest):
    """Not by Hypothesis, which would start each test from the same simplest one."""
    rng = random.Random(seed)
    step = rng.choice([8, 8, 8, 8, 1])  # the Hopper kernels take multiples of 8
    K, V = (rng.choice([64, 128, 32, *[step * rng.randint(8 // step, 144 // step)] * 3]) for _ in "KV")
    T = rng.randint(
        *rng.choice([(shortest, min(100, longest)), (shortest, longest), (max(shortest, longest * 2 // 3), longest)])
    )
    op, dtype = ["rwkv7", *harness.ARGUMENTS][seed % (1 + len(harness.ARGUMENTS))], rng.choice(DTYPES)
    cut = rng.randint(BORDER if T > BORDER else 1, T - 1)
    return Shape(op, T, rng.randint(2, 3), K, V, dtype, rng.choice([dtype, "float32"]), cut)


DECAYS = {
    "trained": lambda z, trained: trained,
    "none": lambda z, trained: 0 * z,
    "slow": lambda z, trained: -1e-3 * np.exp(z),
    "near the harsh limit": lambda z, trained: -0.7 - 0.02 * z,
    "unbounded": lambda z, trained: -np.exp(2 * z - 2),
    "spikes": lambda z, trained: np.where(z > 3.5, -200, trained),
    "some zero": lambda z, trained: np.where(z > 3, -np.inf, trained),
}
CHANCES = st.sampled_from([0, 0.005, 0.05, 0.4])
RATES = st.sampled_from([1.9, 0.95, 1.5, 1.99, 0.3, 0.03, 2]) | st.floats(0, 2)
REPEATS = st.tuples(RATES, st.sampled_from([0.05, 0.3, 1, 0]), st.sampled_from([1, 1, 2, 5])) | st.none()
CONTENTS = st.builds(Contents, st.integers(0, 2**32 - 1), st.sampled_from(list(DECAYS)), CHANCES, CHANCES, REPEATS)


# An implementation, a shape, and how many contents it gets. With under 20 tokens, one sum that cancels can be most of a
# gradient, and no relative error holds in 16 bits.
RUNS = [
    ("xla", draw_shape(103, BORDER + 1, 200), 3),
    ("interpret", draw_shape(104, BORDER + 1, 70)._replace(H=1, K=24, V=16), 2),
    *(pytest.param("triton", draw_shape(seed, 20, 1200), 16, marks=pytest.mark.gpu) for seed in range(56)),
    *(pytest.param("triton_portable", draw_shape(seed, 20, 1200), 16, marks=pytest.mark.gpu) for seed in range(56, 68)),
]


def drawing(seed, count, *strategies):
    settings = hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # shrinking would compile each shape on its way
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(seed)(settings(hypothesis.given(*strategies)(test)))()


def packing(rng, contents, shape):
    return {"resets": rng.random(shape) < contents.resets, "mask": rng.random(shape) >= contents.gaps}


def arguments(shape, contents):
    rng = np.random.default_rng([contents.seed, shape.T])
    sample = functools.partial(harness.sample, shape.op, shape.T, shape.K, shape.V, seed=contents.seed, H=shape.H)
    name = "log_gamma" if shape.op == "retention" else "log_w"
    trained = sample("float32")[name]
    decay = DECAYS[contents.decay](rng.normal(size=trained.shape), trained)
    given, options = (
        {"dtype": shape.dtype, "log_w_dtype": shape.log_w_dtype, name: decay},
        packing(rng, contents, (2, shape.T)),
    )
    if shape.op != "rwkv7" or shape.dtype == "float32" or contents.repeats is None:
        return sample(**given), options, {}
    rate, noise, period = contents.repeats
    # Past 1 + w, a repeated key makes the state grow without bound.
    rate = np.minimum(rate, 1 + np.exp(decay.min(-1, keepdims=True)))
    arrays = harness.repeated(rate, noise, shape.T, shape.K, shape.V, (2,), shape.H, period, contents.seed, **given)
    return arrays, options, harness.nudge_limits(arrays, **options)


def equals_the_scan(implementation, shape, arrays, options, limits):
    check(implementation, with_nan(arrays, options["mask"]), tolerances=limits, **options)


def split_equals_whole(implementation, shape, arrays, options, limits):
    state, outs = arrays["initial_state"], []
    for part in slice(shape.cut), slice(shape.cut, None):
        own = tokens(arrays, part) | {name: x[:, part] for name, x in options.items()}
        out, state = forward(implementation, own | {"initial_state": state})
        outs.append(out)
    whole = run(implementation, arrays, **options)
    assert_close(whole, {"out": np.concatenate(outs, 1), "state": state}, shape.dtype, **limits)


def packed_equals_separate(implementation, shape, arrays, options, limits):
    """The longest document of the first row, moved to the front of a call that has no packing."""
    documents = np.cumsum(options["resets"][0] & options["mask"][0])
    kept = np.flatnonzero(options["mask"][0])
    if len(kept):
        longest = np.bincount(documents[kept]).argmax()
        places = kept[documents[kept] == longest]
        alone = tokens(arrays, np.resize(places, shape.T)) | {"initial_state": arrays["initial_state"] * (longest == 0)}
        got, want = run(implementation, arrays, **options)["out"][0, places], forward(implementation, alone)[0]
        assert_close({"out": got}, {"out": want[0, : len(places)]}, shape.dtype, **limits)


def later_tokens_change_nothing(implementation, shape, arrays, options, limits):
    """Not one bit, unless a later decay or key changes the form of the chunk that holds the cut."""
    order = np.r_[: shape.cut, shape.T - 1 : shape.cut - 1 : -1]
    changed = tokens(arrays, order) | {name: x[:, order] for name, x in options.items()}
    changed["v"][:, shape.cut :] *= -3
    got, want = (forward(implementation, x)[0][:, : shape.cut] for x in (changed, arrays | options))
    assert_close({"out": got}, {"out": want}, shape.dtype, **limits)
    if shape.T > BORDER:
        earlier = shape.cut // BORDER * BORDER
        assert earlier > 0
        assert_identical(got[:, :earlier], want[:, :earlier])
    changed = tokens(changed, order) | options | {"v": changed["v"]}
    assert_identical(forward(implementation, changed)[0][:, : shape.cut], want)


@functools.partial(jax.jit, static_argnums=0)
def _forward(implementation, arguments):
    return harness.call(**arguments, implementation=implementation)


def forward(implementation, arguments):
    return jax.device_get(_forward(implementation, arguments))


@pytest.mark.parametrize(("implementation", "shape", "count"), RUNS, ids=lambda x: "-".join(map(str, np.ravel(x))))
def test_the_recurrences(implementation, shape, count):
    @drawing(shape.T, count, CONTENTS)
    def _(contents):
        drawn = arguments(shape, contents)
        for holds in equals_the_scan, split_equals_whole, packed_equals_separate, later_tokens_change_nothing:
            holds(implementation, shape, *drawn)


def test_the_token_shift(kernels):
    sizes = st.tuples(
        st.integers(1, 140),
        st.integers(8, harness.sized(40, 600)),
        st.integers(1, harness.sized(2, 6)),
        st.sampled_from(DTYPES),
        st.booleans(),
    )

    @drawing(0, 3 if kernels == "interpret" else 12, sizes, CONTENTS)
    def _(sizes, contents):
        options = packing(np.random.default_rng(contents.seed), contents, (3, sizes[0]))
        shift.check(functools.partial(shift.stacked, kernels), *shift.sample(*sizes), **options)
