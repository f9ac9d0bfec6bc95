"""Effects that users define. A call runs its clause while tracing, so operations need no primitives."""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from _jax_effects import compat
from _jax_effects.core import context, traces
from _jax_effects.core.blocks import Block
from _jax_effects.core.context import Context
from _jax_effects.core.errors import check_options, refusal

P = ParamSpec("P")
R = TypeVar("R")


def _allows_weak_references(target: object) -> bool:
    return bool(type(target).__weakrefoffset__)


class _Identity:
    """Compares by identity in JAX's cache keys, which would otherwise keep a clause and its closure alive."""

    def __init__(self, target: Any) -> None:
        self.id = id(target)
        self.target = weakref.ref(target) if _allows_weak_references(target) else lambda: target

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Identity) and self.target() is other.target() is not None)


class _Clauses(context.ContextItem):
    """The context item of one `handle`."""

    replaces_calls = True

    def __init__(self, clauses: dict["Operation[..., Any]", Callable[..., Any]]) -> None:
        self.clauses = clauses
        self.identities = frozenset((_Identity(op), _Identity(clause)) for op, clause in clauses.items())

    def cache_key(self, path: str) -> Hashable:
        return self.identities

    def lives_with(self) -> Sequence[Any]:
        return [clause for clause in self.clauses.values() if _allows_weak_references(clause)]


class Operation(Generic[P, R]):
    """A function whose behaviour `handle` can replace."""

    def __init__(self, default: Callable[P, R]) -> None:
        functools.update_wrapper(self, default, updated=())
        self._default, self._has_been_handled = default, False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        current = context.current()
        for depth in reversed(range(len(current.items))):
            item = current.items[depth]
            if isinstance(item, _Clauses) and self in item.clauses:
                inner = (item for item in current.items[depth:] if not isinstance(item, _Clauses))
                outside = Context(current.path, (*current.items[:depth], *inner), current)
                return outside.run(item.clauses[self], *args, **kwargs)
        if self._has_been_handled and any(map(compat.is_lowering_rule, traces.ancestors(compat.current_trace()))):
            raise refusal(
                f"{self} is called in the lowering rule of a primitive, which cannot know the handlers around the "
                "primitive's call. Call it outside, and pass the result in."
            )
        return self._default(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<operation '{getattr(self, '__name__', self._default)}'>"


def operation(default: Callable[P, R]) -> Operation[P, R]:
    """Declares an effect of your own, whose behaviour `handle` can replace.

    Args:
        default: The behaviour when nothing handles it.

    Returns:
        The operation, which is called as `default` is.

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
    return Operation(default)


def handle(clauses: Mapping[Any, Callable[..., Any]]) -> Block:
    """Replaces operations for the code inside. The innermost handler wins.

    Args:
        clauses: Maps each operation to the function that runs in its place. A clause runs while JAX traces, and outside
            its own handler, so calling the operation again passes it outward.

    Returns:
        A context manager that is also a decorator.

    Raises:
        EffectError: If a key is no operation, or a clause is not callable.

    Example:
        >>> import effects as fx
        >>> temperature = fx.operation(lambda: 1.0)
        >>> with fx.handle({temperature: lambda: 2 * temperature()}):
        ...     temperature()
        2.0
    """
    if not isinstance(clauses, Mapping):
        raise refusal(f"handle takes a mapping from operations to clauses. Got {type(clauses).__name__}.")
    for op, clause in clauses.items():
        name = getattr(op, "__name__", op)
        if not isinstance(op, Operation):
            raise refusal(f"handle has a clause for '{name}', which is no operation. Decorate it with @fx.operation.")
        if not callable(clause):
            raise refusal(f"The clause for '{name}' must be a function, such as lambda: value. Got {clause!r}.")
        op._has_been_handled = True
    check_options("'handle'")
    item = _Clauses(dict(clauses))
    return Block(lambda current: current.within(item))
