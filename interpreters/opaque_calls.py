"""Python that JAX keeps and runs later, outside the program's order: callbacks and the rules of `hijax` primitives.

It sees the scope and the clauses of the call that made it. State, keys and logs are out of its reach.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from . import compat, context, requests
from .custom_call import CustomCall
from .guards import NoEffects

Function = Callable[..., Any]


def _is_jaxs_own(fun: Any) -> bool:
    return (getattr(getattr(fun, "func", fun), "__module__", None) or "").startswith("jax.")


class _Callback:
    """Equal for equal callbacks and contexts, so that calling one again outside `jit` compiles nothing."""

    def __init__(self, fun: Function) -> None:
        self.fun, self.context = fun, context.current()
        self.context.pin()
        self.key = fun, self.context.path, self.context.view
        functools.update_wrapper(self, fun, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return requests.with_handler(None, self.context.run, self.fun, *args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and self.key == other.key


def callback(original: Function) -> Function:
    """For `pure_callback`, `io_callback` and `debug.callback`."""

    def call(callback: Any = None, *args: Any, **kwargs: Any) -> Any:
        if context.local.context is not context.ROOT and callable(callback) and not _is_jaxs_own(callback):
            callback = _Callback(callback)
        return original(callback, *args, **kwargs)

    return call


def call_hijax(original: Function) -> Function:
    def __call__(primitive: Any, /, *args: Any) -> Any:
        if _is_jaxs_own(type(primitive)):
            return original(primitive, *args)
        call, twin = CustomCall((), args), copy.copy(primitive)
        reason = f"a rule of the hijax primitive {type(primitive).__name__}. Pass values in and out as usual."

        def run(rule: Function, *args: Any) -> Any:
            return call.for_later_rule().run(NoEffects(reason).run, rule, *args)

        for name in (name for name in compat.HIJAX_RULES if hasattr(type(primitive), name)):
            vars(twin)[name] = functools.partial(run, getattr(type(primitive), name), twin)
        return original(twin, *args)

    return __call__
