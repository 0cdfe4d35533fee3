"""The kernels have first derivatives in reverse mode. For any other, these raise an error that gives the way out."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "jaxlin: the kernels have only first derivatives in reverse mode (grad, vjp), got forward mode or a higher "
        'derivative. Use implementation="xla".'
    )


def underived(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same pass of the kernels. Only a higher derivative would differentiate it."""
    guarded = jax.custom_jvp(function)
    guarded.defjvp(_refuse)
    return guarded


def reverse_only[T](tree: T) -> T:
    """The same operands of a `custom_vjp`. Their tangents can be transposed, and not computed."""
    return jax.tree.map(_operand_p.bind, tree)


# Both are the identity. A `custom_jvp` would not do for the first, since `vmap` maps its rule before anyone uses it.
_operand_p, _tangent_p = Primitive("jaxlin_operand"), Primitive("jaxlin_tangent")

_operand_p.def_abstract_eval(lambda x: x)
_operand_p.def_impl(lambda x: x)
mlir.register_lowering(_operand_p, lambda _, x: [x])
batching.defvectorized(_operand_p)
ad.primitive_jvps[_operand_p] = lambda primals, tangents: (primals[0], _tangent_p.bind(*tangents))

_tangent_p.def_abstract_eval(lambda x: x)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
batching.primitive_batchers[_tangent_p] = _refuse
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
