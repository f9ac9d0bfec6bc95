"""Primitives that return their operand. They carry a check to a later stage, and cost nothing at run time."""

from collections.abc import Callable
from typing import Any

from _jax_effects import compat


def _no_check(*_: Any, **__: Any) -> None:
    pass


def marker(name: str, *, on_vmap: Callable[..., None] = _no_check, on_lowering: Callable[..., None] = _no_check) -> Any:
    """An identity primitive. The checks get the `vmap`'s axis name or the lowering context, and its parameters."""
    primitive = compat.Primitive(name)

    def batch(axis_data: Any, values: Any, dims: Any, **params: Any) -> Any:
        on_vmap(axis_data.name, **params)
        return primitive.bind(*values, **params), dims[0]

    def lower(lowering: Any, value: Any, **params: Any) -> list[Any]:
        on_lowering(lowering, **params)
        return [value]

    primitive.def_impl(lambda value, **_: value)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    compat.register_linear(primitive, lambda cotangent, *_, **__: [cotangent])
    compat.register_lowering(primitive, lower, cacheable=False)
    compat.batching_rules[primitive] = batch
    return primitive
