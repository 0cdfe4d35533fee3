"""The blocks as Flax NNX modules. Each parameter is an attribute under its name, such as `block.att.key.weight`."""

import operator
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization, traverse_util
from jax.typing import ArrayLike, DTypeLike

from jaxlin import Implementation
from jaxlin.layers import parts, retnet, rwkv6, rwkv7
from jaxlin.layers.call import Options
from jaxlin.layers.parameters import cast


def _refused(method: str) -> Any:
    """That method of dict, for parameters that are not read-only."""

    def guarded(self: "_Parameters", *args: Any, **kwargs: Any) -> Any:
        if self.read_only:
            raise TypeError(
                "A Flax block's parameters are read-only: a change to them would not reach the block. Assign to the "
                "attribute, as in block.att.key.weight[...] = value, or change a copy, dict(block.parameters)."
            )
        return getattr(dict, method)(self, *args, **kwargs)

    return guarded


@jax.tree_util.register_pytree_with_keys_class
class _Parameters(dict[str, jax.Array]):
    """A dict that can refuse changes. Those that JAX makes from it, such as gradients, are writable."""

    read_only = False
    __delitem__, __ior__, update, setdefault, pop, popitem, clear = map(
        _refused, ("__delitem__", "__ior__", "update", "setdefault", "pop", "popitem", "clear")
    )

    def __setitem__(self, name: str, x: Any) -> None:
        # safetensors.flax swaps each array for its NumPy copy, which changes nothing.
        same = isinstance(x, np.ndarray) and self.read_only and np.array_equal(x, self.get(name, ()))
        (dict.__setitem__ if same else _refused("__setitem__"))(self, name, x)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies are plain dicts."""
        return dict, (dict(self),)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Iterable[jax.Array]) -> Self:
        return cls(zip(names, arrays, strict=True))


serialization.register_serialization_state(
    _Parameters,
    lambda p: serialization.to_state_dict(dict(p)),
    lambda p, stored: _Parameters(serialization.from_state_dict(dict(p), stored)),
)


def _nested(name: str, tree: dict[str, Any] | jax.Array) -> Any:
    if isinstance(tree, dict):
        return nnx.Dict({each: _nested(each, x) for each, x in tree.items()})
    return nnx.LoRAParam(tree) if name.startswith("lora_") else nnx.Param(tree)


class NamedParameters(nnx.Module):
    """A module that holds a dict of parameters as nested attributes."""

    def _set(self, parameters: parts.Parameters) -> None:
        self.names = tuple(sorted(parameters))
        for name, tree in traverse_util.unflatten_dict(parameters, ".").items():
            setattr(self, name, _nested(name, tree))

    @property
    def parameters(self) -> parts.Parameters:
        """The arrays by their dotted names, as the pure functions take them. Read-only."""
        parameters = _Parameters({name: operator.attrgetter(name)(self)[...] for name in self.names})
        parameters.read_only = True
        return parameters


class _Block(NamedParameters):
    _functions: ClassVar[ModuleType]

    def _hold(self, parameters: parts.Parameters, dtype: DTypeLike | None, param_dtype: DTypeLike) -> None:
        self.dtype = dtype
        self._set(cast(self._functions.NAME, "param_dtype", parameters, param_dtype))


class _RWKVBlock(_Block):
    def __init__(
        self,
        width: int,
        layer: int,
        layers: int,
        *,
        head_size: int = 64,
        hidden: int | None = None,
        ranks: Mapping[str, int] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        """One of `layers` blocks. It computes in `dtype`, or else in its input's."""
        self._hold(
            self._functions.init(rngs.params(), width, layer, layers, head_size, hidden=hidden, ranks=ranks),
            dtype,
            param_dtype,
        )

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Mapping[str, Any],
        layer: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """The block under `blocks.{layer}.` in an official checkpoint."""
        block = nnx.eval_shape(lambda: cls(2, 1, 2, head_size=2, rngs=nnx.Rngs(0)))
        block._hold(cls._functions.load(checkpoint, layer), dtype, param_dtype)
        return block


class RWKV7Block(_RWKVBlock):
    """RWKV7's time mix and channel mix, on x [..., T, width]. The call's options are `rwkv7.block`'s.

    >>> x, v_first, state = RWKV7Block(width=64, layer=0, layers=2, rngs=nnx.Rngs(0))(jnp.ones((2, 3, 64)))
    """

    _functions: ClassVar[ModuleType] = rwkv7

    def __call__(
        self,
        x: jax.Array,
        v_first: jax.Array | None = None,
        state: parts.State | None = None,
        *,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, jax.Array, parts.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return rwkv7.block(self.parameters, jnp.asarray(x, self.dtype), v_first, state, **options)


class RWKV6Block(_RWKVBlock):
    """RWKV6's time mix and channel mix, on x [..., T, width]. The call's options are `rwkv6.block`'s.

    >>> x, state = RWKV6Block(width=64, layer=0, layers=2, rngs=nnx.Rngs(0))(jnp.ones((2, 3, 64)))
    """

    _functions: ClassVar[ModuleType] = rwkv6

    def __call__(
        self,
        x: jax.Array,
        state: parts.State | None = None,
        *,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, parts.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return rwkv6.block(self.parameters, jnp.asarray(x, self.dtype), state, **options)


class RetNetBlock(_Block):
    """Multi-scale retention and a gated feed-forward network. The call's options are `retnet.block`'s.

    >>> x, state = RetNetBlock(width=16, heads=2, rngs=nnx.Rngs(0))(jnp.ones((3, 16)))
    """

    _functions: ClassVar[ModuleType] = retnet

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        value_width: int | None = None,
        hidden: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads = heads
        self._hold(retnet.init(rngs.params(), width, value_width, hidden), dtype, param_dtype)

    def __call__(
        self,
        x: jax.Array,
        state: retnet.State | None = None,
        *,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, retnet.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return retnet.block(self.parameters, jnp.asarray(x, self.dtype), state, heads=self.heads, **options)
