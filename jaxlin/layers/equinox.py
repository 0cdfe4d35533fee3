"""The blocks as Equinox modules. Each holds a dict of parameters, such as `block.parameters["att.key.weight"]`.

A block takes one sequence [T, C], to be batched with `jax.vmap`, or any leading axes. It has no use for a `key`.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlin import Implementation
from jaxlin.layers import parts, retnet, rwkv6, rwkv7
from jaxlin.layers.call import Options
from jaxlin.layers.parameters import cast


class _RWKVBlock(eqx.Module):
    parameters: parts.Parameters
    _functions: ClassVar[ModuleType]

    def __init__(
        self,
        width: int,
        layer: int,
        layers: int,
        *,
        head_size: int = 64,
        hidden: int | None = None,
        ranks: Mapping[str, int] | None = None,
        dtype: DTypeLike = jnp.float32,
        key: jax.Array,
    ) -> None:
        """One of `layers` blocks, with parameters in `dtype`. It computes in its input's."""
        fresh = self._functions.init(key, width, layer, layers, head_size, hidden=hidden, ranks=ranks)
        self.parameters = cast(self._functions.NAME, "dtype", fresh, dtype)

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], layer: int, *, dtype: DTypeLike = jnp.float32) -> Self:
        """The block under `blocks.{layer}.` in an official checkpoint."""
        block = eqx.filter_eval_shape(cls, 2, 1, 2, head_size=2, key=jax.random.key(0))
        loaded = cast(cls._functions.NAME, "dtype", cls._functions.load(checkpoint, layer), dtype)
        return eqx.tree_at(lambda block: block.parameters, block, loaded)


class RWKV7Block(_RWKVBlock):
    """RWKV7's time mix and channel mix, on x [..., T, width]. The call's options are `rwkv7.block`'s.

    >>> x, v_first, state = RWKV7Block(width=64, layer=0, layers=2, key=jax.random.key(0))(jnp.ones((2, 3, 64)))
    """

    _functions: ClassVar[ModuleType] = rwkv7

    def __call__(
        self,
        x: jax.Array,
        v_first: jax.Array | None = None,
        state: parts.State | None = None,
        *,
        key: jax.Array | None = None,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, jax.Array, parts.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return rwkv7.block(self.parameters, x, v_first, state, **options)


class RWKV6Block(_RWKVBlock):
    """RWKV6's time mix and channel mix, on x [..., T, width]. The call's options are `rwkv6.block`'s.

    >>> x, state = RWKV6Block(width=64, layer=0, layers=2, key=jax.random.key(0))(jnp.ones((2, 3, 64)))
    """

    _functions: ClassVar[ModuleType] = rwkv6

    def __call__(
        self,
        x: jax.Array,
        state: parts.State | None = None,
        *,
        key: jax.Array | None = None,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, parts.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return rwkv6.block(self.parameters, x, state, **options)


class RetNetBlock(eqx.Module):
    """Multi-scale retention and a gated feed-forward network. The call's options are `retnet.block`'s.

    >>> x, state = RetNetBlock(width=16, heads=2, key=jax.random.key(0))(jnp.ones((3, 16)))
    """

    parameters: parts.Parameters
    heads: int = eqx.field(static=True)

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        value_width: int | None = None,
        hidden: int | None = None,
        dtype: DTypeLike = jnp.float32,
        key: jax.Array,
    ) -> None:
        self.parameters = cast(retnet.NAME, "dtype", retnet.init(key, width, value_width, hidden), dtype)
        self.heads = heads

    def __call__(
        self,
        x: jax.Array,
        state: retnet.State | None = None,
        *,
        key: jax.Array | None = None,
        resets: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        time_axis_name: str | None = None,
        implementation: Implementation | None = None,
    ) -> tuple[jax.Array, retnet.State]:
        options = Options(resets, segment_ids, cu_seqlens, mask, time_axis_name, implementation)._asdict()
        return retnet.block(self.parameters, x, state, heads=self.heads, **options)
