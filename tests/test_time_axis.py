"""Context parallelism: `time_axis_name` inside `shard_map` and `pmap`."""

import functools
import re
from pathlib import Path

import harness
import jax
import numpy as np
import pytest
import test_token_shift_mix as token_shift
from harness import SEQUENCES, assert_close, call, cotangents, differentiate, exact, with_nan
from jax.sharding import PartitionSpec as P

import jaxlin

pytestmark = pytest.mark.usefixtures("short_chunks")
on_the_cpu = pytest.mark.parametrize("implementation", ["xla", "interpret"], indirect=True)
SHARDING_PAGE = Path(__file__).parent.parent / "docs/sharding.md"
PLACES = np.arange(120)
# A document over all devices, with two of eight wholly masked. Then documents that start at a device's first token,
# after its masked first token, and never: the id comes back after a gap that hides another.
MASK = np.stack([(PLACES < 30) | (PLACES >= 60), (PLACES % 15 != 0) | (PLACES == 30), (PLACES < 58) | (PLACES > 61)])
IDS = np.stack([0 * PLACES, PLACES // 30 - 1, (PLACES >= 58) & (PLACES <= 61)]).astype("int8")
DOCUMENTS = {"segment_ids": IDS, "initial_segment_id": np.array([0, -1, 5])}


def split(function, devices, arrays, **options):
    """`function(**arrays)`, with the time axis of each array that has one split over CPU devices."""
    mesh = jax.make_mesh((devices,), ("time",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    timed = (*SEQUENCES, "x", "delta", "resets", "segment_ids", "mask")
    specs = {name: P(None, "time") if name in timed else P() for name in arrays}
    out = P(None, None, "time") if "x" in arrays else P(None, "time")

    def local(arrays):
        return function(**arrays, time_axis_name="time")

    return jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=(out, P()), **options)(arrays)


def assert_right(implementation, devices, arrays, packing, **options):
    def whole(**x):
        return split(functools.partial(call, implementation=implementation), devices, x | packing, **options)

    got = jax.jit(functools.partial(differentiate, whole))(arrays, cotangents(arrays))
    assert_close(got, exact(arrays, **packing), arrays["v"].dtype.name)


def small(sample, **changes):
    sizes = {"T": 120, "K": 16, "V": 8, "H": 1, "lead": (3,), "dtype": "float32", "log_w": -0.02, "log_gamma": -0.02}
    return sample(**sizes | changes)


@pytest.mark.parametrize(
    ("implementation", "devices"), [("reference", 2), ("xla", 5), ("interpret", 3)], indirect=["implementation"]
)
def test_gradients_flow_through_both_states(sample, implementation, devices):
    assert_right(implementation, devices, small(sample, lead=(1,), H=2), {})


@on_the_cpu
@pytest.mark.on_kernels
def test_an_axis_of_one_device(implementation):
    assert_right(implementation, 1, small(functools.partial(harness.sample, "retention")), DOCUMENTS)


@on_the_cpu
@pytest.mark.any_op
def test_documents_cross_devices(sample, implementation):
    assert_right(implementation, 8, with_nan(small(sample), MASK), DOCUMENTS | {"mask": MASK})


@on_the_cpu
@pytest.mark.any_op
@pytest.mark.on_kernels
def test_resets_with_no_initial_state_and_no_type_checks(sample, implementation):
    arrays = small(sample, dtype="bfloat16")
    del arrays["initial_state"]
    assert_right(implementation, 4, arrays, {"resets": PLACES == [[30], [59], [0]]}, check_vma=False)


@pytest.mark.parametrize("op", harness.ARGUMENTS)
@pytest.mark.exhaustive
def test_each_device_cuts_its_tokens_into_stretches(op):
    arrays = harness.sample(op, 1600, 16, 16, "float32", (1,), 1, log_w=-0.001, log_gamma=-0.001, a=0.01)
    assert_right("interpret", 2, arrays, {})


@on_the_cpu
@pytest.mark.parametrize("op", [*harness.ARGUMENTS, "token_shift_mix"])
@pytest.mark.any_op
def test_the_manuals_gradients_under_pmap_count_the_final_state_once(op, implementation):
    def loss(arrays):
        return sum((x**2).sum() for x in function("reference", **arrays))

    def function(implementation, **arguments):
        if op == "token_shift_mix":
            return token_shift.stacked(implementation, **arguments)
        return call(**arguments, implementation=implementation)

    manual = {"jax": jax, "jnp": jax.numpy}
    exec(re.search(r"def gradients_under_pmap.*?\n\n\n", SHARDING_PAGE.read_text(), re.DOTALL)[0], manual)
    shift = op == "token_shift_mix"
    arrays = (
        token_shift.sample(8, 8, 2, "float32")[0]
        if shift
        else small(functools.partial(harness.sample, op), T=8, lead=(1,))
    )
    own = {name: np.stack(np.split(x, 4, 1)) for name, x in arrays.items() if name in (*SEQUENCES, "x")}
    shared = {name: x for name, x in arrays.items() if name not in own}
    local = functools.partial(manual["gradients_under_pmap"], functools.partial(function, implementation), shared)
    dshared, down = jax.device_get(jax.pmap(local, "x", devices=jax.devices("cpu")[:4])(own))
    got = {name: x[2] for name, x in dshared.items()} | {name: np.concatenate(x, 1) for name, x in down.items()}
    assert_close(got, jax.jit(jax.grad(loss))(arrays), "float32")


@on_the_cpu
@pytest.mark.parametrize("packed", [False, True])
def test_the_token_shift_takes_its_first_token_from_earlier_devices(implementation, packed):
    arrays, seeds = token_shift.sample(120, 8, 2, "float32")
    resets = np.zeros_like(MASK)
    resets[1, [30, 61, 91]] = True

    def whole(**x):
        return split(functools.partial(token_shift.stacked, implementation), 8, x)

    def by_ids(resets, mask, **x):
        return whole(**x, segment_ids=IDS, initial_segment_id=IDS[:, 0], mask=mask)

    token_shift.check(by_ids if packed else whole, arrays, seeds, **{"resets": resets, "mask": MASK} if packed else {})


@on_the_cpu
def test_traffic_is_states_alone_and_grows_with_the_log_of_the_devices(sample, implementation):
    def sent(devices, T):
        def loss(arrays):
            return split(functools.partial(call, implementation=implementation), devices, arrays)[0].sum()

        arrays = small(sample, T=T, lead=(1,), H=2)
        text = jax.jit(jax.value_and_grad(loss)).lower(arrays).as_text()
        assert "all_gather" not in text
        moved = re.findall(r"collective_permute.*-> tensor<([\dx]+)xf32>", text)
        return sum(np.prod([int(n) for n in shape.split("x")]) for shape in moved)

    N, M = 2 * 16 * 8, 2 * 16 * (16 if "a" in sample(T=0) else 1)
    assert sent(2, 32) == sent(2, 3200) == 2 * N
    assert sent(8, 3200) == 2 * (4 * N + 2 * M)


def test_an_unknown_axis_name():
    arrays = harness.sample(T=8)
    with pytest.raises(ValueError, match=r"^rwkv7: time_axis_name must be .* there is none around this call, got 't'"):
        jaxlin.rwkv7(**arrays, time_axis_name="t")
    with pytest.raises(ValueError, match=r"^token_shift_mix: time_axis_name must be .* one of \('time',\), got 't'"):
        split(
            lambda x, time_axis_name: jaxlin.token_shift_mix(x, x[0], time_axis_name="t"),
            2,
            {"x": arrays["v"][:, :, 0]},
        )
