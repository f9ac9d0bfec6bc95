"""Scopes, which prefix the names of slots and logs."""

from typing import Any

from _jax_effects.core import context
from _jax_effects.core.blocks import Block
from _jax_effects.core.context import Context
from _jax_effects.core.errors import refusal

PARAMS = "params/"
RNG = "rng"
#: Set by a scope whose name starts with "/". Its slots are shared by the `fx.vmap`s and `fx.scan`s around it.
ABSOLUTE_SCOPE = context.Flag("absolute scope")


class NameRoot(context.ContextItem):
    """The context item of a `with_state`. The names of its slots are relative to the scope that it was called in."""

    root: str


def check_name(name: Any, kind: str) -> str:
    if not isinstance(name, str) or not name.removeprefix("/"):
        raise refusal(f"The name of a {kind} must be a non-empty string. Got {name!r}.")
    return str.__str__(name)


def root_of(current: Context) -> str:
    return next((item.root for item in reversed(current.items) if isinstance(item, NameRoot)), "")


def scope(name: str) -> Block:
    """Prefixes the names of slots and logs with `name/`.

    Args:
        name: The prefix. One that starts with "/" replaces the enclosing scopes.

    Returns:
        A context manager that is also a decorator.

    Raises:
        EffectError: If `name` is empty or no string.

    Example:
        >>> import effects as fx
        >>> fx.with_state(fx.scope("encoder")(lambda: fx.get_state("n", init=0))).init(None).keys()
        dict_keys(['encoder/n'])
    """
    name = check_name(name, "scope")

    def derive(current: Context) -> Context:
        root = root_of(current)
        path = (root + name[1:] if name.startswith("/") else current.path + name) + "/"
        inner = Context(path, current.items + (ABSOLUTE_SCOPE,) * name.startswith("/"), current)
        # Under an absolute scope, or one called "params" or "rng", two names can mean one slot, although they mean two
        # in other scopes. So a trace made here cannot be shared.
        if name.startswith("/") or path.startswith((PARAMS, RNG + "/"), len(root)):
            inner.depend_on_scope_name()
        return inner

    return Block(derive)


def current_scope() -> str:
    """The prefix that the names of slots get here.

    Returns:
        The enclosing scopes joined by "/", or "" if there are none.

    Example:
        >>> import effects as fx
        >>> with fx.scope("encoder"), fx.scope("layer0"):
        ...     fx.current_scope()
        'encoder/layer0'
    """
    current = context.current()
    current.depend_on_scope_name()
    return current.path[len(root_of(current)) : -1]


def is_stream(slot: str) -> bool:
    """Whether random keys are drawn from this slot. Such slots are never scoped or stacked."""
    return slot == RNG or slot.startswith(RNG + "/")


def relative_to(scope_path: str, slot: str) -> str | None:
    """The name by which code in a scope knows `slot`, or None if the slot lies outside that scope."""
    if slot.startswith(PARAMS + scope_path):
        return PARAMS + slot[len(PARAMS + scope_path) :]
    return slot[len(scope_path) :] if slot.startswith(scope_path) else None
