"""Finds the slots that a function touches, with a trace that JAX then reuses for a call that passes just those."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax

from .handler import StateHandler
from .slots import Options, SlotTable

#: The number of bytes above which it is worth some work to avoid copying an array.
LARGE = 1 << 20


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Touched:
    """The names of the slots that a trace has only read, and of those that it has written."""

    read: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()

    def __or__(self, other: "Touched") -> "Touched":
        written = self.written | other.written
        return Touched((self.read | other.read) - written, written)


class Replan(Exception):
    """A call touches other slots than its plan passes, so it has to be made again with another."""


def jit_named_like(f: Any, fun: Any, options: Mapping[str, Any]) -> Any:
    fun.__name__ = fun.__qualname__ = getattr(f, "__name__", "step")
    return jax.jit(fun, **options)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoSlots:
    """The entries of a state that are not made of arrays. A trace only needs them to explain a refusal."""

    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = dataclasses.field(default=(), compare=False)


def traced_on_all_slots(f: Callable[..., Any], options: Options, jit_options: Mapping[str, Any]) -> Callable[..., Any]:
    """A jitted `(slots, no_slots, *args, **kwargs) -> (out, changes, touched)`, to be called inside another `jit`.

    A slot that is not passed to that `jit` can be given as zeros. They are never computed: if `f` touches them, the
    outer trace is abandoned.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:  # no named parameter, which a keyword of `f` could clash with
        state = args[0] | dict(zip(args[1].names, args[1].values, strict=True))
        handler = StateHandler(SlotTable.of(state, options), state)
        out = handler.call(f, *args[2:], **kwargs)
        return out, handler.changes(), Touched(frozenset(handler.read - handler.changed), frozenset(handler.changed))

    return jit_named_like(f, traced, {name: jit_options[name] for name in ("static_argnums", "static_argnames")})


def replacing(old: Any, new: Any) -> Any:
    """`new`, seeming to use `old`. JAX would not donate an array that is overwritten without being read."""
    return jax.lax.select(True, new, old) if old.nbytes > LARGE else new


def getter(keys: list[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """Picks values from a dict with no Python work for each."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda values: tuple([values[key] for key in keys])
