"""`vmap`, `checkpoint`, `scan`, `pmap`, `shard_map` and higher derivatives."""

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
    sample,
    summed_gradient,
)
from jax.sharding import PartitionSpec as P

import jaxlin

ARRAYS = sample(T=70, lead=(4,), H=2)
SHARED = ARRAYS | {"initial_state": ARRAYS["initial_state"][0]}  # one state for all rows, as in state tuning
SEEDS = cotangents(ARRAYS)
RESETS = np.random.default_rng(0).random((4, 70)) < 0.03
BY_TOKEN = [name for name in ARRAYS if name in SEQUENCES]
BY_ROW = dict.fromkeys(BY_TOKEN, 0) | {"initial_state": None}


@pytest.fixture
def op(implementation):
    return lambda arrays, resets: jaxlin.rwkv7(**arrays, resets=resets, implementation=implementation)


def assert_right(function, arrays=SHARED, resets=RESETS):
    got = jax.jit(lambda arrays: differentiate(lambda **x: function(x, resets), arrays, SEEDS))(arrays)
    assert_close(got, exact(arrays, resets=resets))


def test_grad_of_vmap_sums_a_shared_gradient(op):
    assert_right(jax.vmap(op, (BY_ROW, 0)))


def test_vmap_of_grad_gives_a_gradient_for_each_row(op):
    def row(arrays, resets, seeds):
        return differentiate(lambda **x: op(x, resets), arrays, seeds)

    got = jax.jit(jax.vmap(row, (BY_ROW, 0, 0)))(SHARED, RESETS, SEEDS)
    repeated = SHARED | {"initial_state": np.broadcast_to(SHARED["initial_state"], ARRAYS["initial_state"].shape)}
    assert_close(got, exact(repeated, resets=RESETS))


def test_nested_vmap_over_rows_and_heads_under_checkpoint(op):
    def one_head(arrays, resets):
        out, state = op({name: x[:, None] if name in SEQUENCES else x[None] for name, x in arrays.items()}, resets)
        return out[:, 0], state[0]

    heads = jax.vmap(jax.checkpoint(one_head), (dict.fromkeys(BY_TOKEN, 1) | {"initial_state": 0}, None), (1, 0))
    assert_right(jax.vmap(heads, (BY_ROW, 0)))


def test_vmap_over_cotangents_alone(op):
    def gradients(factor):
        return differentiate(lambda **x: op(x, RESETS), SHARED, tuple(factor * x for x in SEEDS))

    got, want = jax.jit(jax.vmap(gradients))(jnp.array([0.0, 1.0])), exact(SHARED, resets=RESETS)
    assert_close({name: x[1] for name, x in got.items()}, want)
    assert not got["dk"][0].any()


@pytest.mark.parametrize(
    "policy", [None, jax.checkpoint_policies.save_only_these_names("jaxlin")], ids=["all", "named"]
)
def test_scan_of_checkpointed_calls(op, policy):
    def halves(arrays, resets):
        def step(state, piece):
            return op(piece[0] | {"initial_state": state}, piece[1])[::-1]

        sequences = {name: arrays[name] for name in BY_TOKEN}
        pieces = jax.tree.map(lambda x: jnp.stack(jnp.split(x, 2, axis=1)), (sequences, resets))
        state, outs = jax.lax.scan(jax.checkpoint(step, policy=policy), arrays["initial_state"], pieces)
        return jnp.concatenate(outs, 1), state

    assert_right(halves, ARRAYS)


def test_scan_over_stacked_states(op):
    assert_right(lambda *operands: jax.lax.map(lambda row: op(*row), operands), ARRAYS)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_rows_and_heads(op, implementation, check_vma):
    devices = devices_for(implementation)
    shape = (2, 2) if len(devices) >= 4 else (1, 1)
    mesh = jax.make_mesh(shape, ("rows", "heads"), (jax.sharding.AxisType.Auto,) * 2, devices=devices)
    sequence = P("rows", None, "heads")
    specs = dict.fromkeys(BY_TOKEN, sequence) | {"initial_state": P("heads")}, P("rows")
    assert_right(
        jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=(sequence, P("rows", "heads")), check_vma=check_vma)
    )


def test_pmap(op, implementation):
    devices = devices_for(implementation)[:2]

    def shard(sequences, resets, seeds):
        got = differentiate(lambda **x: op(x, resets), SHARED | sequences, seeds)
        return got | {"dinitial_state": jax.lax.psum(got["dinitial_state"], "rows")}

    operands = {name: SHARED[name] for name in BY_TOKEN}, RESETS, SEEDS
    operands = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), operands)
    got = jax.device_get(jax.pmap(shard, "rows", devices=devices)(*operands))
    got = {name: x[0] if name == "dinitial_state" else np.concatenate(x) for name, x in got.items()}
    assert_close(got, exact(SHARED, resets=RESETS))


def test_grad_outside_jit(op):
    assert_close(differentiate(lambda **x: op(x, RESETS), SHARED, SEEDS), exact(SHARED, resets=RESETS))


def test_xla_has_forward_mode_and_second_derivatives():
    arrays = sample(T=6, K=4, V=3, lead=(), H=1, dtype="float32")

    def curvature(implementation):
        def loss(log_w):
            return jnp.sum(jaxlin.rwkv7(**arrays | {"log_w": log_w}, implementation=implementation)[0] ** 2)

        return {"hessian": jax.jit(jax.hessian(loss))(arrays["log_w"])}

    assert_close(*map(curvature, ("xla", "reference")), "float32")


@pytest.mark.parametrize(("name", "parameter"), [("rwkv6", "u"), ("retention", "log_gamma")])
@pytest.mark.parametrize("transform", ["vmap(grad)", "grad(vmap)", "pmap", "shard_map"])
def test_a_shared_parameter_gets_each_rows_gradient_once(implementation, name, parameter, transform):
    arrays = sample(name, T=20, K=16, V=16, lead=(4,), H=2, dtype="float32")
    want, seeds, shared = exact(arrays), cotangents(arrays), arrays.pop(parameter)

    def loss(shared, arrays, seeds):
        results = call(**arrays, **{parameter: shared}, implementation=implementation)
        return sum(jnp.vdot(x, seed, precision="highest") for x, seed in zip(results, seeds, strict=True))

    got = summed_gradient(transform, implementation, loss, shared, (arrays, seeds))
    assert_close({parameter: got}, {parameter: want[f"d{parameter}"]}, "float32", log_gamma=DLOG_GAMMA["float32"])
