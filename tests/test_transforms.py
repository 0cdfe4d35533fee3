"""`vmap`, `checkpoint`, `scan`, `pmap`, `shard_map` and higher derivatives."""

import re

import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    DLOG_GAMMA,
    SEQUENCES,
    assert_close,
    call,
    cotangents,
    devices_for,
    differentiate,
    exact,
    sized,
    summed_gradient,
)
from jax.sharding import PartitionSpec as P

import jaxlin

pytestmark = pytest.mark.any_op
T = sized(12, 70)
RESETS = np.random.default_rng(0).random((4, T)) < 2 / T


@pytest.fixture
def arrays(sample):
    """One initial state for all rows, as in state tuning. So only the sequences have rows."""
    arrays = sample(T=T, lead=(4,), H=2)
    return arrays | {"initial_state": arrays["initial_state"][0]}


@pytest.fixture
def op(implementation):
    return lambda arrays, resets: call(**arrays, resets=resets, implementation=implementation)


def by_kind(arrays, sequence, other):
    return {name: sequence if name in SEQUENCES else other for name in arrays}


def sequences(arrays):
    return {name: x for name, x in arrays.items() if name in SEQUENCES}


def with_a_state_for_each_row(arrays):
    return arrays | {"initial_state": np.stack([n * arrays["initial_state"] for n in range(1, 5)])}


def assert_right(function, arrays):
    got = jax.jit(lambda x, seeds: differentiate(lambda **y: function(y, RESETS), x, seeds))(arrays, cotangents(arrays))
    assert_close(got, exact(arrays, resets=RESETS))


@pytest.mark.on_kernels
def test_grad_of_vmap_sums_a_shared_gradient(op, arrays):
    assert_right(jax.vmap(op, (by_kind(arrays, 0, None), 0)), arrays)


@pytest.mark.on_kernels
def test_vmap_of_grad_gives_a_gradient_for_each_row(op, arrays):
    def row(arrays, resets, seeds):
        return differentiate(lambda **x: op(x, resets), arrays, seeds)

    seeds = cotangents(arrays)
    got = jax.device_get(jax.jit(jax.vmap(row, (by_kind(arrays, 0, None), 0, 0)))(arrays, RESETS, seeds))
    for n in range(4):
        alone = arrays | {name: x[n] for name, x in sequences(arrays).items()}
        assert_close(
            {name: x[n] for name, x in got.items()}, exact(alone, (seeds[0][n], seeds[1][n]), resets=RESETS[n])
        )


@pytest.mark.on_kernels
def test_nested_vmap_over_rows_and_heads_under_checkpoint(op, arrays):
    def one_head(arrays, resets):
        out, state = op({name: x[:, None] if name in SEQUENCES else x[None] for name, x in arrays.items()}, resets)
        return out[:, 0], state[0]

    heads = jax.vmap(jax.checkpoint(one_head), (by_kind(arrays, 1, 0), None), (1, 0))
    assert_right(jax.vmap(heads, (by_kind(arrays, 0, None), 0)), arrays)


@pytest.mark.on_kernels
def test_vmap_over_cotangents_alone(op, arrays):
    def gradients(factor):
        return differentiate(
            lambda **x: op(x, RESETS), arrays, tuple(factor.astype(x.dtype) * x for x in cotangents(arrays))
        )

    got, want = jax.jit(jax.vmap(gradients))(jnp.array([0.0, 1.0])), exact(arrays, resets=RESETS)
    assert_close({name: x[1] for name, x in got.items()}, want)
    assert not got["dk"][0].any()


@pytest.mark.parametrize(
    "policy", [None, jax.checkpoint_policies.save_only_these_names("jaxlin")], ids=["all", "named"]
)
def test_scan_of_checkpointed_calls(op, arrays, policy):
    def halves(arrays, resets):
        def step(state, piece):
            return op(arrays | piece[0] | {"initial_state": state}, piece[1])[::-1]

        pieces = jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, axis=1)), (sequences(arrays), resets))
        state, outs = jax.lax.scan(jax.checkpoint(step, policy=policy), arrays["initial_state"], pieces)
        return jnp.concatenate(outs, 1), state

    assert_right(halves, with_a_state_for_each_row(arrays))


@pytest.mark.on_kernels
def test_scan_over_stacked_states(op, arrays):
    def rows(arrays, resets):
        stacked = sequences(arrays) | {"initial_state": arrays["initial_state"]}
        return jax.lax.map(lambda row: op(arrays | row[0], row[1]), (stacked, resets))

    assert_right(rows, with_a_state_for_each_row(arrays))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_rows_and_heads(op, arrays, implementation, check_vma):
    devices = devices_for(implementation)
    shape = (2, 2) if len(devices) >= 4 else (1, 1)
    mesh = jax.make_mesh(shape, ("rows", "heads"), (jax.sharding.AxisType.Auto,) * 2, devices=devices)
    sequence = P("rows", None, "heads")
    specs, results = (by_kind(arrays, sequence, P("heads")), P("rows")), (sequence, P("rows", "heads"))
    assert_right(jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=results, check_vma=check_vma), arrays)


@pytest.mark.on_kernels
def test_pmap(op, arrays, implementation):
    devices = devices_for(implementation)[:2]

    def shard(own, resets, seeds):
        return differentiate(lambda **x: op(x, resets), arrays | own, seeds)

    operands = sequences(arrays), RESETS, cotangents(arrays)
    operands = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), operands)
    got = jax.device_get(jax.pmap(shard, devices=devices)(*operands))
    shared = {f"d{name}" for name in arrays if name not in SEQUENCES}
    got = {name: np.float32(x).sum(0) if name in shared else np.concatenate(x) for name, x in got.items()}
    assert_close(got, exact(arrays, resets=RESETS))


@pytest.mark.on_kernels
def test_grad_outside_jit(op, arrays):
    assert_close(differentiate(lambda **x: op(x, RESETS), arrays, cotangents(arrays)), exact(arrays, resets=RESETS))


def test_xla_has_forward_mode_and_second_derivatives(sample):
    arrays = sample(T=6, K=4, V=3, lead=(), H=1, dtype="float32")
    decay = "log_w" if "log_w" in arrays else "log_gamma"

    def curvature(implementation):
        def loss(log_w):
            return jnp.sum(call(**arrays | {decay: log_w}, implementation=implementation)[0] ** 2)

        return {"hessian": jax.jit(jax.hessian(loss))(arrays[decay])}

    assert_close(*map(curvature, ("xla", "reference")), "float32")


@pytest.mark.parametrize(("name", "parameter"), [("rwkv6", "u"), ("retention", "log_gamma")])
@pytest.mark.parametrize("transform", ["vmap(grad)", "grad(vmap)", "pmap", "shard_map"])
def test_a_shared_parameter_gets_each_rows_gradient_once(implementation, name, parameter, transform):
    arrays = harness.sample(name, T=20, K=16, V=16, lead=(4,), H=2, dtype="float32")
    want, seeds, shared = exact(arrays), cotangents(arrays), arrays.pop(parameter)

    def loss(shared, arrays, seeds):
        results = call(**arrays, **{parameter: shared}, implementation=implementation)
        return sum(jnp.vdot(x, seed, precision="highest") for x, seed in zip(results, seeds, strict=True))

    got = summed_gradient(transform, implementation, loss, shared, (arrays, seeds))
    assert_close({parameter: got}, {parameter: want[f"d{parameter}"]}, "float32", log_gamma=DLOG_GAMMA["float32"])


def tiny(op, implementation, dtype="float32", **options):
    """An op, as a function of the one array [T, 1, 16] that stands for all of its sequences."""
    if op == "token_shift_mix":
        return lambda x: jaxlin.token_shift_mix(x[:, 0], x[0], implementation=implementation)[0][0][:, None]
    arrays = harness.sample(op, 1, 16, 16, dtype, (), 1)
    return lambda x: call(**arrays | dict.fromkeys(sequences(arrays), x), implementation=implementation, **options)[0]


OPS = [*harness.ARGUMENTS, "token_shift_mix"]


@pytest.mark.parametrize("op", OPS)
def test_vmap_over_no_rows(kernels, op):
    x = np.zeros((0, 9, 1, 16), "float32")
    out, pull = jax.vjp(jax.vmap(tiny(op, kernels)), x)
    assert out.shape == pull(out)[0].shape == jax.vmap(tiny(op, kernels))(x).shape == x.shape


@pytest.mark.parametrize("derivative", ["grad(grad)", "hessian", "jvp", "jacfwd"])
@pytest.mark.parametrize(("op", "dtype"), [("token_shift_mix", "float32"), ("rwkv6", "float16")])
def test_other_derivatives_of_the_kernels_point_to_xla(kernels, op, dtype, derivative):
    def loss(x):
        return (tiny(op, kernels, dtype, scale=0.5)(x) ** 2).sum()

    function = {
        "grad(grad)": jax.grad(lambda x: jax.grad(loss)(x).sum()),
        "hessian": jax.hessian(loss),
        "jvp": lambda x: jax.jvp(loss, (x,), (x,)),
        "jacfwd": jax.jacfwd(loss),
    }[derivative]
    with pytest.raises(TypeError, match=r'only first derivatives in reverse mode .* Use implementation="xla"'):
        function(np.zeros((2, 1, 16), dtype))


@pytest.mark.parametrize("op", OPS)
def test_a_policy_saves_the_xla_forms_results(op):
    def cost(policy):
        layer = jax.checkpoint(lambda x: (tiny(op, "xla")(x) ** 2).sum(), policy=policy)
        pull = jax.eval_shape(lambda x: jax.vjp(layer, x)[1], x)
        backward = jax.make_jaxpr(lambda pull: pull(1.0))(pull)
        return [y.shape for y in jax.tree.leaves(pull)], len(
            re.findall(r"length=3\n[^\]]*reverse=False", str(backward))
        )

    x = np.zeros((192, 1, 16), "float32")  # three chunks
    with jax.default_device("cpu"):
        (kept, scans), (named, rescans) = map(cost, (None, jax.checkpoint_policies.save_only_these_names("jaxlin")))
    assert sum(shape[:1] == (192,) for shape in named) == sum(shape[:1] == (192,) for shape in kept) + 1
    assert (scans, rescans) == (op != "token_shift_mix", 0)
