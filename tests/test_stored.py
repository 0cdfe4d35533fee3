"""Blocks and states that release 0.1.0 stored still open, and go on as they did. See stored/write.py."""

import pickle
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx, serialization
from harness import assert_close, assert_identical

from jaxlin.layers import equinox, flax


@pytest.mark.parametrize("name", ["RWKV7Block", "RWKV6Block", "RetNetBlock"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
def test_format_1(name, tmp_path):
    import orbax.checkpoint as ocp  # which warns as it is imported
    from stored.write import SIZES

    with zipfile.ZipFile(Path(__file__).parent / "stored/format1.zip") as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / name
    block, state = pickle.loads((folder / "both.pickle").read_bytes())
    with np.load(folder / "call.npz") as call, np.load(folder / "state.npz") as leaves:
        x, want, leaves = call["x"], call["out"], list(leaves.values())

    # Each reader gets a template from today's code.
    def blank(tree):
        return jax.tree.map(lambda y: np.zeros(y.shape, y.dtype), tree)

    fresh = blank(eqx.filter_eval_shape(getattr(equinox, name), **SIZES[name], key=jax.random.key(0)))
    in_flax = nnx.eval_shape(lambda: getattr(flax, name)(**SIZES[name], rngs=nnx.Rngs(0)))
    run = jax.jit(lambda block, state: block(x, state=state, implementation="reference"))
    with jax.default_matmul_precision("highest"):
        out, *_, final = run(block, state)
    assert_close({"out": out}, {"out": want}, "float32")
    like = blank(final)

    assert_identical(jax.tree.unflatten(jax.tree.structure(like), leaves), state)
    assert_identical(eqx.tree_deserialise_leaves(folder / "both.eqx", (fresh, like)), (block, state))
    with ocp.StandardCheckpointer() as checkpointer:
        assert_identical(checkpointer.restore(folder / "state.orbax", like), state)
    template = nnx.to_pure_dict(nnx.state(in_flax)), like
    parameters, read = serialization.from_bytes(template, (folder / "both.msgpack").read_bytes())
    nnx.update(in_flax, parameters)
    assert_identical((dict(in_flax.parameters), read), (block.parameters, state))

    # A state that has an id keeps it.
    state, like = state.with_segment_id(np.array([7, 8])), like.with_segment_id(np.zeros(2, int))
    assert_identical(pickle.loads(pickle.dumps(state)), state)
    assert_identical(serialization.from_bytes(like, serialization.to_bytes(state)), state)
