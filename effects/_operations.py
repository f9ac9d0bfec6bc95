"""Operations, and the handlers that replace them. A call runs its clause while tracing, so it needs no primitive."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from _jax_effects import compat
from _jax_effects.caching import operations_used
from _jax_effects.caching.clauses import Clauses, open_handlers
from _jax_effects.core import context, traces
from _jax_effects.core.blocks import Block
from _jax_effects.core.context import Context
from _jax_effects.core.errors import refusal

from ._first_use import check_jax

P = ParamSpec("P")
R = TypeVar("R")


class _Operation:
    """What is known about the function that `operation` gives."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = weakref.ref(function)
        self.has_been_handled = False


def _record_of(function: Any) -> _Operation | None:
    # `functools.wraps` copies the attribute to wrappers, and a bound method shows it too.
    record = getattr(function, "_operation", None)
    return record if isinstance(record, _Operation) and record.function() is function else None


def is_handled(function: Callable[..., Any]) -> bool:
    """Whether a call of this operation would run a clause."""
    operations_used.note(record := _record_of(function))
    return any(record in handler.replaces for handler in open_handlers())


def _run_clause(current: Context, depth: int, record: _Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the clause of the handler at `depth`, outside that handler and those inside it."""
    handler = current.items[depth]
    assert isinstance(handler, Clauses)
    handler.claim_key()
    inner = (item for item in current.items[depth:] if not item.replaces)
    outside = Context(current.path, (*current.items[:depth], *inner), current)
    return outside.run(handler.replaces[record], *args, **kwargs)


def operation(default: Callable[P, R]) -> Callable[P, R]:
    """Declares an effect of your own, whose behaviour `handle` can replace.

    Args:
        default: The behaviour when nothing handles it.

    Returns:
        The operation: a function that is called as `default` is. It may be a method.

    Raises:
        EffectError: If `default` is not callable.

    Example:
        >>> import effects as fx
        >>> training = fx.operation(lambda: False)
        >>> training(), fx.handle({training: lambda: True})(training)()
        (False, True)
    """
    if not callable(default):
        raise refusal(f"operation takes a function, its default behaviour. Got {type(default).__name__}.")
    name = getattr(default, "__name__", default)

    @functools.wraps(default, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        current = context.current()
        operations_used.note(record)
        if record.has_been_handled:
            for depth in reversed(range(len(current.items))):
                if record in current.items[depth].replaces:
                    return _run_clause(current, depth, record, args, kwargs)
            if any(map(compat.is_lowering_rule, traces.ancestors(compat.current_trace()))):
                raise refusal(
                    f"The operation '{name}' is called in the lowering rule of a primitive, which cannot know the "
                    "handlers around the primitive's call. Call it outside, and pass the result in."
                )
        return default(*args, **kwargs)

    record = vars(call)["_operation"] = _Operation(call)
    return call


def handle(clauses: Mapping[Any, Callable[..., Any]]) -> Block:
    """Replaces operations for the code inside. The innermost handler wins.

    Args:
        clauses: Maps each operation to the function that runs in its place. Besides your own, `get_state`, `set_state`,
            `add_state`, `max_state`, `min_state`, `param`, `next_key`, `log` and the layers are operations. A clause
            gets the caller's arguments and scope. It runs while JAX traces, and outside its own handler, so calling
            the operation again passes it outward.

    Returns:
        A context manager that is also a decorator.

    Raises:
        EffectError: If a key is no operation, or a clause is not callable.

    Example:
        >>> import effects as fx
        >>> doubled = fx.handle({fx.param: lambda *args: 2 * fx.param(*args)})
        >>> float(fx.with_state(doubled(lambda: fx.param("w", 0.0)))({"params/w": 3.0})[0])
        6.0
    """
    if not isinstance(clauses, Mapping):
        raise refusal(f"handle takes a mapping from operations to clauses. Got {type(clauses).__name__}.")
    by_record = {}
    for function, clause in clauses.items():
        record, name = _record_of(function), getattr(function, "__name__", function)
        if record is None:
            is_method = _record_of(getattr(function, "__func__", None))
            fix = f"Name it by its class: {function.__qualname__}." if is_method else "Decorate it with @fx.operation."
            raise refusal(f"handle has a clause for '{name}', which is no operation. {fix}")
        if not callable(clause):
            raise refusal(f"The clause for '{name}' must be a function, such as lambda: value. Got {clause!r}.")
        record.has_been_handled, by_record[record] = True, clause
    item = Clauses(by_record)

    def within(current: Context) -> Context:
        check_jax()
        return current.within(item)

    return Block(within)
