"""One call of a function with custom rules. Whenever JAX runs them, they see that call's scope and handlers."""

import functools
from collections.abc import Sequence
from typing import Any

from _jax_effects import compat
from _jax_effects.caching import operations_used
from _jax_effects.caching.staleness import being_traced
from _jax_effects.compat import Function, Values
from _jax_effects.core import context, traces
from _jax_effects.core.guards import Guard, no_effects
from _jax_effects.core.requests import Request, current_handler

from .backward import Backward, ForwardReads
from .forward import AtCallSite, LateRule
from .limits import LimitedRule, RuleLimits


class CustomCall:
    """The context and static arguments of one call. The rules keep this, so it must not go on holding tracers."""

    def __init__(self, static_argnums: Sequence[int], args: Values) -> None:
        self.context = context.current()
        # The rules run in this scope whenever they run, so a jaxpr that holds them cannot serve another scope.
        self.context.depend_on_scope_name()
        operations_used.note_any()
        self.static_argnums = [index % len(args) for index in static_argnums]
        self.at_call: AtCallSite | None = None
        self.limits = list(dict.fromkeys(item for item in self.context.items if isinstance(item, RuleLimits)))

    def split(self, args: Values) -> tuple[list[Any], tuple[Any, ...]]:
        dynamic = tuple(arg for index, arg in enumerate(args) if index not in self.static_argnums)
        return [args[index] for index in self.static_argnums], dynamic

    def merge(self, static: Values, dynamic: Values) -> list[Any]:
        args = list(dynamic)
        for index, arg in sorted(zip(self.static_argnums, static, strict=True), key=lambda pair: pair[0]):
            args.insert(index, arg)
        return args

    def run(self, fun: Function, *args: Any) -> Any:
        """Runs the function or a forward rule, whenever JAX chooses to."""
        at_call, fun = self.at_call, fun if self.at_call else _traced_later(fun)
        if not self.context.handles_requests:
            return self.context.run(fun, *args)
        if at_call and at_call.trace is None and traces.current_level() is traces.level(at_call.call_site):
            return at_call.run(fun, *args)
        context.current().depend_on_scope_name()
        return self.context.run(LateRule().run, self._limited(fun, forward=True), *args)

    def for_later_rule(self) -> context.Context:
        """The call's context, except that late-bound items, such as `with_logs`, are those that are open now."""
        ambient = context.current()
        if ambient is self.context is context.ROOT:
            return ambient
        ambient.depend_on_scope_name()
        items = [item for item in self.context.items if not item.is_late_bound]
        items += [item for item in ambient.items if item.is_late_bound]
        restored = context.Context(self.context.path, tuple(items), self.context)
        restored.depend_on_scope_name()
        return restored

    def run_without_effects(self, where: str, rule: Function, *args: Any) -> Any:
        """For a rule that sees the call's scope and clauses, but no state or logs. `where` ends the error message."""
        return self.for_later_rule().run(no_effects(where).run, rule, *args)

    def run_backward(self, fun: Function, seen: ForwardReads, cotangents: Any, *args: Any) -> Any:
        restored, fun = self.for_later_rule(), _traced_later(fun)
        if not restored.handles_requests:
            return restored.run(fun, *args)
        backward = Backward(seen, cotangents)
        rule = functools.partial(backward.run, self._limited(fun, forward=False))
        for item in reversed(self.context.items):
            rule = item.around_backward(rule, backward.answers)
        return restored.run(rule, *args)

    def needed_by_backward(self) -> list[Request]:
        """What the context items want read now, unless the call is somewhere that a read could not get out of."""
        needed = [request for item in self.context.items for request in item.needed_by_backward()]
        return needed if needed and self.context.handles_requests and not self.limits and _can_read() else []

    def _limited(self, rule: Function, *, forward: bool) -> Function:
        for limits in self.limits:
            rule = functools.partial(LimitedRule(limits, forward=forward).run, rule)
        return rule


def _can_read() -> bool:
    """False in a rule, behind a guard, and in the body of an unusual construct, such as a Pallas kernel."""
    handler, trace = current_handler.value, compat.current_trace()
    while handler is not None and not isinstance(handler, LateRule | Backward | Guard):
        handler = handler.outer
    while trace is not None and not compat.may_be_cached_elsewhere(trace):
        trace = compat.parent(trace)
    return handler is None and trace is None


def _traced_later(rule: Function) -> Function:
    """Tells `staleness` that JAX keeps this rule's trace inside the jaxprs that call it, where it cannot be evicted."""
    is_staged = traces.is_staging()
    return functools.partial(being_traced.run, (*being_traced.value, None), rule) if is_staged else rule


def positional(custom: Any, args: Values, kwargs: dict[str, Any]) -> Values | None:
    """All arguments by position. None if they do not fit the function, which JAX then reports itself."""
    try:
        return compat.resolve_kwargs(custom.fun, args, kwargs)
    except TypeError:
        return None


def clone(custom: Any) -> Any:
    twin = object.__new__(type(custom))
    vars(twin).update(vars(custom))
    return twin


def like(fun: Function, replacement: Function) -> Function:
    """`replacement` under the name and signature of `fun`, which appear in jaxprs and in JAX's errors."""
    return traces.wraps(fun)(lambda *args: replacement(*args))
