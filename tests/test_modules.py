"""The Flax and Equinox modules hold parameters for the pure functions."""

import functools
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax
from flax import nnx, serialization
from harness import assert_close, assert_identical, only
from test_layers import KEY, C, checkpoint, inputs

from jaxlin.layers import equinox, flax, retnet, rwkv6, rwkv7

pytestmark = pytest.mark.usefixtures("short_chunks")


@pytest.mark.parametrize(
    ("name", "module"),
    only([("RWKV7Block", rwkv7), ("RWKV6Block", rwkv6), ("RetNetBlock", retnet)], lambda _, x: x is not rwkv6),
)
def test_both_modules_run_the_pure_block(name, module):
    if module is retnet:
        in_flax, function = flax.RetNetBlock(C, 2, rngs=nnx.Rngs(0)), functools.partial(retnet.block, heads=2)
        p = dict(in_flax.parameters)
        in_equinox = eqx.tree_at(lambda block: block.parameters, equinox.RetNetBlock(C, 2, key=KEY), p)
    else:
        in_flax, in_equinox = (getattr(each, name).from_checkpoint(checkpoint(module), 0) for each in (flax, equinox))
        p, function = module.load(checkpoint(module), 0), module.block
    assert_identical((dict(in_flax.parameters), in_equinox.parameters), (p, p))

    def twice(block):
        state = block(inputs(4), resets=np.arange(4) == 2)[-1]
        return block(inputs(4), state=state)[0]

    got = jax.jit(lambda *blocks: [twice(block) for block in blocks])(in_flax, in_equinox)
    want = jax.jit(lambda p: twice(functools.partial(function, p)))(p)
    assert_close(dict(enumerate(got)), {0: want, 1: want}, "float32")


def test_flax_parameters_have_the_official_paths_and_dtypes_are_flaxs():
    block = nnx.eval_shape(lambda: flax.RWKV7Block(C, 0, 2, dtype="bfloat16", param_dtype="float16", rngs=nnx.Rngs(0)))
    leaves = {".".join(path): x.dtype for path, x in nnx.to_flat_state(nnx.state(block, nnx.Param))}
    assert leaves == dict.fromkeys(rwkv7.layout(0), jnp.float16)
    assert block.att.key.weight.shape == (C, C)
    assert jax.eval_shape(lambda block: block(inputs())[0], block).dtype == jnp.bfloat16


def test_equinox_blocks_are_stored_and_read_back(tmp_path):
    block = equinox.RWKV7Block.from_checkpoint(checkpoint(rwkv7), 1, dtype=jnp.bfloat16)
    eqx.tree_serialise_leaves(tmp_path / "block.eqx", block)
    like = eqx.filter_eval_shape(equinox.RWKV7Block, C, 1, 2, head_size=32, dtype=jnp.bfloat16, key=KEY)
    assert_identical(eqx.tree_deserialise_leaves(tmp_path / "block.eqx", like), block)


def test_the_pure_blocks_import_no_framework():
    script = "import sys; from jaxlin.layers import retnet, rwkv6, rwkv7; print({'flax', 'equinox'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_a_flax_blocks_parameters_refuse_changes_and_otherwise_serve_as_a_dict(tmp_path):
    block, name = flax.RetNetBlock(4, 1, rngs=nnx.Rngs(0)), "ffn.fc1.weight"
    p, zeros = block.parameters, np.zeros((8, 4), "float32")
    for method, arguments in {"__setitem__": (name, zeros), "update": ({name: zeros},), "pop": (name,)}.items():
        with pytest.raises(TypeError, match=r"read-only.*dict\(block.parameters\)"):
            getattr(p, method)(*arguments)

    gradients = jax.jit(jax.grad(lambda p: p[name].sum()))(p)
    gradients[name] = zeros
    assert_identical(jax.tree.map(np.subtract, p, gradients), p)
    assert_identical(serialization.from_bytes(p, serialization.to_bytes(p)), p)
    assert_identical(pickle.loads(pickle.dumps(p)), dict(p))
    safetensors.flax.save_file(block.parameters, tmp_path / "block")
    assert_identical(safetensors.flax.load_file(tmp_path / "block"), dict(p))
    block.ffn.fc1.weight[...] = zeros
    assert not block.parameters[name].any()


@pytest.mark.parametrize(("library", "argument"), [(flax, "param_dtype"), (equinox, "dtype")])
def test_from_checkpoint_names_the_block_and_the_argument(library, argument):
    with pytest.raises(TypeError, match=r"^rwkv6 block: checkpoint must be a mapping of names to arrays, got str"):
        library.RWKV6Block.from_checkpoint("model.pth", 0)
    with pytest.raises(TypeError, match=f"^rwkv6 block: {argument} must be a floating dtype, got int8"):
        library.RWKV6Block.from_checkpoint(checkpoint(rwkv6), 0, **{argument: "int8"})
