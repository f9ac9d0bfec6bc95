"""Python that JAX keeps and runs later, outside the program's order: callbacks and the rules of users' primitives.

State, keys and logs are out of its reach. Callbacks and `hijax` rules see the scope and the clauses of their call.
"""

import copy
import functools
from typing import Any

from _jax_effects import compat
from _jax_effects.caching import operations_used
from _jax_effects.compat import Function
from _jax_effects.core import context
from _jax_effects.core.guards import no_effects
from _jax_effects.core.requests import RECOMPUTING, current_handler

from .custom.call import CustomCall


def _is_jaxs_own(fun: Any) -> bool:
    return (getattr(getattr(fun, "func", fun), "__module__", None) or "").startswith("jax.")


class _Callback:
    """Equal for equal callbacks and contexts, so that calling one again outside `jit` compiles nothing."""

    def __init__(self, fun: Function) -> None:
        self.fun, self.context = fun, context.current()
        self.context.depend_on_scope_name()
        self.key = fun, self.context.path, self.context.token
        functools.update_wrapper(self, fun, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return current_handler.run(None, self.context.run, self.fun, *args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and self.key == other.key


def _in_this_context(fun: Any) -> Any:
    if not callable(fun) or _is_jaxs_own(fun):
        return fun
    operations_used.note_any()
    return fun if context.local.context is context.ROOT else _Callback(fun)


def callback(original: Function, /, callback: Any = None, *args: Any, **kwargs: Any) -> Any:
    """For `pure_callback`, `io_callback` and `debug.callback`."""
    return original(_in_this_context(callback), *args, **kwargs)


def linear_call(original: Function, /, fun: Function, fun_transpose: Function, *args: Any, **kwargs: Any) -> Any:
    return original(fun, _in_this_context(fun_transpose), *args, **kwargs)


def call_custom_partitioning(original: Function, custom: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The function for one shard is traced while XLA compiles."""
    operations_used.note_any()
    if context.local.context is context.ROOT or custom.partition is None:
        return original(custom, *args, **kwargs)
    twin, wrap = copy.copy(custom), _in_this_context(_in_this_context)

    def partition(*args: Any) -> Any:
        mesh, per_shard, *shardings = custom.partition(*args)
        return mesh, wrap(per_shard), *shardings

    twin.partition = partition
    return original(twin, *args, **kwargs)


def call_hijax(original: Function, primitive: Any, /, *args: Any) -> Any:
    if not compat.has_unseen_rules(primitive):
        return original(primitive, *args)
    call, twin = CustomCall((), args), copy.copy(primitive)
    reason = f"a rule of the hijax primitive '{compat.hijax_name(primitive)}'. Pass values in and out as usual."
    for name in (name for name in compat.HIJAX_RULES if hasattr(type(primitive), name)):
        vars(twin)[name] = functools.partial(call.run_without_effects, reason, getattr(type(primitive), name), twin)
    return original(twin, *args)


def transpose_rule(original: Function, /, primitive: Any) -> Function:
    """Another library's transpose rule may evaluate a jaxpr of the forward pass again, as Lineax's does."""
    rule = original(primitive)
    if current_handler.value is None or not compat.is_foreign(primitive):
        return rule
    guard = no_effects(f"the transpose rule of '{primitive.name}'. Pass values in and out as usual.")
    return functools.partial(context.current().within(RECOMPUTING).run, guard.run, rule)
