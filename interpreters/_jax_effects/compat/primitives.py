"""Defining primitives, and telling JAX's own from other libraries'."""

import functools
from typing import Any

from jax._src import (
    core,
    effects,
)
from jax._src.interpreters import ad, batching, mlir

from .aliases import Function

Primitive: Any = core.Primitive

batching_rules: Any = batching.fancy_primitive_batchers


class _Unhandled(effects.Effect):
    """The JAX effect of every staged request. It keeps JAX from dropping the equation, and marks the bodies that have
    one.
    """

    def __repr__(self) -> str:
        return "UnhandledEffect"


EFFECT = _Unhandled()
for _allowed in (
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
    effects.lowerable_effects,
):
    _allowed.add_type(_Unhandled)

register_lowering: Function = mlir.register_lowering
register_linear: Function = ad.deflinear2


@functools.cache
def is_foreign(primitive: Any) -> bool:
    """Whether a primitive is defined outside JAX, so that its rules may run any Python."""
    impl = getattr(primitive.impl, "func", primitive.impl)
    is_own = (getattr(impl, "__module__", None) or "").startswith(("jax.", "jaxlib", "_jax_effects."))
    return not is_own or primitive.name == "call_hi_primitive"


def has_host_callbacks(lowering: Any) -> bool:
    """Whether the part of the program that has been lowered so far calls back into Python."""
    return bool(lowering.module_context.host_callbacks)
