"""Store tiny blocks and their states as users do, with what the blocks go on to compute.

format1.zip is from release 0.1.0, and is never written again: `PYTHONPATH=<release> python write.py format1`.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

from jaxlin.layers import equinox, flax

SIZES = {
    "RWKV7Block": {"width": 4, "layer": 0, "layers": 2, "head_size": 2},
    "RWKV6Block": {"width": 4, "layer": 0, "layers": 2, "head_size": 2},
    "RetNetBlock": {"width": 4, "heads": 2},
}


def write(folder, name):
    rng = np.random.default_rng(0)

    def draw(x):
        return np.float32(rng.integers(-4, 5, x.shape) / 8)

    block = jax.tree.map(draw, getattr(equinox, name)(**SIZES[name], key=jax.random.key(0)))
    in_flax = getattr(flax, name)(**SIZES[name], rngs=nnx.Rngs(0))
    for path, parameter in nnx.to_flat_state(nnx.state(in_flax)):
        parameter[...] = block.parameters[".".join(path)]
    x = np.float32(rng.normal(size=(2, 2, 4)))
    state = jax.device_get(block(x, segment_ids=np.array([6, 7]))[-1])

    folder.mkdir()
    np.savez(folder / "call.npz", x=x, out=block(x, state=state)[0])
    np.savez(folder / "state.npz", *jax.tree.leaves(state))
    (folder / "both.pickle").write_bytes(pickle.dumps((block, state)))
    eqx.tree_serialise_leaves(folder / "both.eqx", (block, state))
    (folder / "both.msgpack").write_bytes(serialization.to_bytes((nnx.to_pure_dict(nnx.state(in_flax)), state)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state.orbax", state)
    (folder / "state.orbax/commit_success.txt").write_text("")  # it names the temporary folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name in SIZES:
            write(Path(root) / name, name)
        shutil.make_archive(sys.argv[1], "zip", root)
