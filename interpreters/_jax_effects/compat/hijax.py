"""`hijax` primitives, which all bind as one primitive with a Python object for its parameter.

With `jax_remat3`, `jax_custom_vjp3` or `jax_custom_jvp3` on, JAX's own constructs are such objects. This file presents
them as the primitives that they replace, so that one rule serves both.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import (
    config,
    core,
    hijax,
    stages,
)

from .aliases import Function, Jaxpr, Params
from .patch_points import CALL_HIJAX

_OBJECT = "_prim"
#: The methods through which JAX runs a `hijax` primitive.
HIJAX_RULES = (
    *("expand", "staging", "batch", "batch_dim_rule", "dce", "remat"),
    *("jvp", "lin", "linearized", "transpose", "vjp_fwd", "vjp_bwd", "vjp_bwd_retval", "vjp_bwd_retval_logs"),
)
#: Before 0.12, the options give a custom function another class, whose calls the library does not see.
SEES_CUSTOM_CALLS = "__new__" not in vars(jax.custom_vjp)
_CUSTOM = {"CustomJVPTraced": "custom_jvp_call", "CustomVJPTraced": "custom_vjp_call"}
_UNSEEN = {
    "CustomJVPTraced": "custom_jvp with jax_custom_jvp3 before JAX 0.12",
    "CustomVJPTraced": "custom_vjp with jax_custom_vjp3 before JAX 0.12",
}
_NAMES = {"RematTraced": "remat2", "Scan3": "scan with jax_scan3", **(_CUSTOM if SEES_CUSTOM_CALLS else _UNSEEN)}
#: The parameters of a custom function's object that are derivative rules.
_DERIVATIVE_RULES = ("jvp_rule", "fwd", "bwd", "bwd_accums")


def is_hijax(params: Params) -> bool:
    """False for the linearized form of one, which has further parameters."""
    return _OBJECT in params and len(params) == 1


def construct_name(primitive: Any, params: Params) -> str:
    """The name of a primitive. One of `hijax` has that of the primitive that it replaces, or else of its class."""
    return hijax_name(params[_OBJECT]) if is_hijax(params) else primitive.name


def hijax_name(hi_primitive: Any) -> str:
    name = type(hi_primitive).__name__
    return _NAMES.get(name, name) if type(hi_primitive).__module__.startswith("jax.") else name


def own_params(params: Params) -> Params:
    """For a `hijax` primitive, the parameters of its object, with a jaxpr for each traced function."""
    if not is_hijax(params):
        return params
    items = params[_OBJECT].params.items()
    return {name: value.jaxpr if isinstance(value, stages.Traced) else value for name, value in items}


def declared_effects(params: Params) -> Any:
    return params[_OBJECT].effects if is_hijax(params) else ()


def has_unseen_rules(hi_primitive: Any) -> bool:
    """Whether it runs a user's Python that no other hook has wrapped."""
    return not type(hi_primitive).__module__.startswith("jax.") or hijax_name(hi_primitive) in _UNSEEN.values()


def is_hijax_custom_function(params: Params) -> bool:
    return is_hijax(params) and hijax_name(params[_OBJECT]) in _CUSTOM.values()


def is_hijax_checkpoint(params: Params) -> bool:
    return is_hijax(params) and hijax_name(params[_OBJECT]) == "remat2"


def always_stages(custom: Any, args: Sequence[Any]) -> bool:
    """Whether a call of a custom function traces it first, as `jit` does, whatever the transformations around it."""
    if not SEES_CUSTOM_CALLS:
        return False
    if isinstance(custom, jax.custom_jvp):
        return vars(config)["custom_jvp3"].value
    is_eager = core.trace_state_clean() and not any(isinstance(arg, core.Tracer) for arg in args)
    return (config.custom_vjp3.value or custom.generic_batching) and not is_eager


def around_hijax_rules(params: Params, around: Callable[[Function], Function]) -> Params:
    twin = copy.copy(params[_OBJECT])
    rules = {name: rule for name in _DERIVATIVE_RULES if (rule := twin.params.get(name))}
    rules = {name: functools.wraps(rule)(around(rule)) for name, rule in rules.items()}
    vars(twin).update(rules, params=twin.params | rules)
    return {_OBJECT: twin}


def bind_hijax_like(params: Params, args: Sequence[Any], **changes: Jaxpr) -> Any:
    """Binds an object of the same class, whose constructor takes its parameters, with some of those changed."""
    changed = type(params[_OBJECT])(**params[_OBJECT].params | changes)
    return hijax.call_hi_primitive_p.bind(*args, **{_OBJECT: changed})


def hijax_identity(aval: Any, backward: Function) -> Function:
    """A primitive such as a user would define, for the self-check."""

    class Identity(CALL_HIJAX[0]):
        in_avals, out_aval, params = (aval,), aval, {}

        def expand(self, x: Any) -> Any:
            return x

        def vjp_fwd(self, _: Any, x: Any) -> Any:
            return x, None

        def vjp_bwd_retval(self, _: Any, cotangent: Any) -> Any:
            return (backward(cotangent),)

    return Identity()
