"""x"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import (
    ad_checkpoint,
    core,
    effects,
)
from jax._src.interpreters import ad, batching, mlir
from jax._src.lax.control_flow import conditionals

from .aliases import Eqn, Jaxpr
from .jaxprs import JAXPR_TYPES, without_constants

Primitive: Any = core.Primitive

batching_rules: Any = batching.fancy_primitive_batchers


class _Unhandled(effects.Effect):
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

register_lowering: Callable[..., Any] = mlir.register_lowering
register_linear: Callable[..., Any] = ad.deflinear2


def scan_operand_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def switch(index: Any, branches: Sequence[Callable[..., Any]], params: dict[str, Any]) -> Any:
    """`lax.switch` on an index that is in range, keeping the platforms of `lax.platform_dependent`."""
    return conditionals._switch_internal(index, branches, (), branches_platforms=params.get("branches_platforms"))


def bind_checkpoint(jaxpr: Jaxpr, args: Sequence[Any], params: dict[str, Any]) -> Any:
    prevent_cse = params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(jaxpr.consts) + prevent_cse + (True,) * (len(args) - len(prevent_cse))
    body = without_constants(jaxpr).jaxpr
    return ad_checkpoint.remat_p.bind(*jaxpr.consts, *args, **{**params, "jaxpr": body, "prevent_cse": prevent_cse})


def is_recomputation(params: dict[str, Any]) -> bool:
    """Whether these are the parameters of the copy of a `checkpoint` that the backward pass runs."""
    return params.get("differentiated") is True


def is_collective(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("psum", "psum_invariant", "pmax", "pmin") or "axis_name" in eqn.params


@functools.cache
def is_foreign(primitive: Any) -> bool:
    """Whether a primitive is defined outside JAX, so that its rules may run any Python."""
    impl = getattr(primitive.impl, "func", primitive.impl)
    is_own = (getattr(impl, "__module__", None) or "").startswith(("jax.", "jaxlib", "_jax_effects."))
    return not is_own or primitive.name == "call_hi_primitive"


def declared_effects(params: dict[str, Any]) -> Any:
    """The effects of a `hijax` primitive, which keeps its bodies in a Python object."""
    return getattr(params.get("_prim"), "effects", ())


def has_host_callbacks(lowering: Any) -> bool:
    """Whether the part of the program that has been lowered so far calls back into Python."""
    return bool(lowering.module_context.host_callbacks)


def bodies_in(params: dict[str, Any]) -> list[Jaxpr]:
    found = []
    for value in params.values():
        if isinstance(value, JAXPR_TYPES):
            found.append(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], JAXPR_TYPES):
            bodies = [body for body in value if body is not None]
            found += bodies if all(isinstance(body, JAXPR_TYPES) for body in bodies) else []
    return found
