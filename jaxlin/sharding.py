"""Types under `shard_map` and `pmap`."""

import jax


def vary_like[T](tree: T, like: object) -> T:
    """Mark every array in `tree` as varying over each mesh axis that some array in `like` varies over.

    Scan carries and custom derivatives need matching types. Transposed, this sums the gradient of a shared input.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(like)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(sorted(axes - _varying(x), key=str)), to="varying"), tree)


def _varying(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
