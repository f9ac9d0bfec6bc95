"""The context: all that traced Python can see besides its arguments, such as the scope, slot types and clauses.

JAX reuses a function's trace when the arguments have the same types. So the context has to be part of JAX's cache keys,
or a trace made under one handler would be reused under another. The key leaves out the name of the scope, so that one
trace of a jitted block can serve all the layers of a network.

A context holds no tracers, so a custom rule may keep one and run under it later.
"""

import dataclasses
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from _jax_effects import compat

from . import traces
from .errors import EffectError, refusal

T = TypeVar("T")

_jax_cache_key: Any = jax.make_user_context(None)


class ContextItem:
    """One thing that an enclosing call makes visible, such as the slots of a `with_state`."""

    #: The `Address.owner` of the requests that it handles, if any.
    owner: Hashable = None
    #: Whether a backward rule uses the item that is open when the rule runs, as for logs, rather than the one that was
    #: open at its forward call, as for state.
    is_late_bound = False
    #: The operations that it replaces, each with its clause. No equation shows that one has run.
    replaces: Mapping[Hashable, Callable[..., Any]] = types.MappingProxyType({})

    def cache_key(self, path: str) -> Hashable:
        """All that code in the scope `path` can learn from this item. Code under equal keys shares its traces."""
        return self

    def lives_with(self) -> Sequence[Any]:
        """Objects that this item's key refers to. When one is freed, the traces made under the key are dropped."""
        return ()

    def needed_by_backward(self) -> Sequence[Any]:
        """The reads that a `custom_vjp` function has to make under this item, in case its backward rule needs them."""
        return ()

    def around_backward(self, rule: Callable[..., T], answers: Mapping[Any, Any]) -> Callable[..., T]:
        """Wraps a backward rule whose forward pass ran under this item, and got `answers` to its reads."""
        return rule

    def see_trace(self, jaxpr: compat.Jaxpr) -> None:
        """Is given each jaxpr that is traced under this item but not run, as by `eval_shape` or `make_jaxpr`."""


@dataclasses.dataclass(frozen=True)
class Flag(ContextItem):
    """An item that only says where the code is running."""

    name: Hashable

    def is_set(self) -> bool:
        return self in items()


class Token:
    """Stands for a large value in a cache key, and is quick to hash. Equal values have the same token."""

    def __init__(self) -> None:
        #: For a context's token: whether a trace made under it depends on the name of the scope.
        self.depends_on_name = False
        #: Tokens of parts of the value, which live as long as this one.
        self.parts: dict[Hashable, Token] = {}


_tokens: weakref.WeakValueDictionary[Hashable, Token] = weakref.WeakValueDictionary()
_tokens_lock = threading.RLock()


def token_of(value: Hashable) -> Token:
    with _tokens_lock:
        return _tokens.get(value) or _tokens.setdefault(value, Token())


class Context:
    """A scope path such as `"a/b/"`, and one item for each enclosing call that matters, outermost first."""

    __slots__ = ("depth", "held", "items", "level", "parent", "path", "token")

    def __init__(self, path: str, items: tuple[ContextItem, ...], parent: "Context | None") -> None:
        self.path, self.items, self.parent = path, items, parent
        #: The enclosing `with` blocks that a generator or coroutine has entered.
        self.held: tuple[OpenBlock, ...] = parent.held if parent else ()
        # Depth is in the cache key. Marking a trace as dependent on the scope's name affects only scopes entered later,
        # so a scope must never share the key of an ancestor that is still open.
        self.depth = 0 if parent is None else parent.depth + (path != parent.path)
        self.level = weakref.ref(traces.current_level() or compat.eval_trace)
        self.token = token_of((self.depth, *(item.cache_key(path) for item in items)))
        if self.token.depends_on_name:
            self.depend_on_scope_name()

    @property
    def handles_requests(self) -> bool:
        return any(item.owner for item in self.items)

    def within(self, *items: ContextItem) -> "Context":
        return Context(self.path, self.items + items, self)

    def depend_on_scope_name(self) -> None:
        """Records that a trace depends on the scope's name, so that other scopes stop reusing it."""
        context = self
        while context is not None:
            context.token.depends_on_name = True
            context = context.parent

    def key(self) -> Hashable:
        """What JAX adds to its cache keys under this context. It is None for the root, so plain JAX is not affected."""
        if not (self.path or self.held):
            return self.token if self.items else None
        # The thread is in a shared key for the same reason: another thread may mark it while this scope is open.
        return self.token, self.path if self.token.depends_on_name else threading.get_ident(), bool(self.held)

    def path_at_start_of(self, trace: compat.Trace) -> str:
        """The scope in which `trace` began to stage its function."""
        context = self
        while context.parent is not None and context.level() is trace:
            context = context.parent
        return context.path

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `fun` under this context."""
        previous = local.context, _jax_cache_key.value
        # Unlike a `finally`, this also holds if a KeyboardInterrupt lands while the context is being restored.
        try:
            _become(self, self.key())
            result = fun(*args, **kwargs)
            if local.context is not self:
                _check_none_left_open(previous[0])
            _become(*previous)
            return result
        except BaseException:
            _become(*previous)
            raise


class _NoContext(Context):
    """The context of a function that is traced once for all contexts: see caching/sharing.py."""

    def key(self) -> Hashable:
        return "context-free"


ROOT = Context("", (), None)
NO_CONTEXT = _NoContext("", (), None)


class _Local(threading.local):
    context: Context = ROOT


local = _Local()


class NeedsContext(Exception):
    """A `jax.numpy` function called back into code with effects, so its trace cannot be shared between contexts."""


def current() -> Context:
    if local.context is NO_CONTEXT:
        raise NeedsContext
    for block in local.context.held:
        if block.is_abandoned and local.context is block.inside:
            block.is_abandoned = False
            _become(*block.outside)
            return current()
        if block.is_suspended():
            raise block.refusal("would also apply to this code")
    return local.context


def items() -> tuple[ContextItem, ...]:
    """The current context's items, for a patch. Unlike `current`, this never raises."""
    return local.context.items


def _become(context: Context, key: Hashable) -> None:
    _jax_cache_key(key).__enter__()
    local.context = context


def _check_none_left_open(outside: Context) -> None:
    for block in local.context.held:
        if block.is_suspended() and block not in outside.held:
            raise block.refusal("would end together with the call or block around it")


class OpenBlock:
    """One entry into a `with` block that changes the context.

    The context belongs to a thread, and nothing tells us when a generator or coroutine is suspended. So if one holds
    the block, each use of the context checks that it is running.
    """

    def __init__(self, inside: Context, holder: types.FrameType | None) -> None:
        self.inside, self.outside = inside, (local.context, _jax_cache_key.value)
        self.holder, self.thread = holder, threading.get_ident()
        #: Whether it has ended at a time when its context could not be removed, as the garbage collector may do.
        self.is_abandoned = False
        if holder:
            inside.held += (self,)
        _become(inside, inside.key())

    def is_suspended(self) -> bool:
        return self.holder is not None and self.holder.f_back is None

    def close(self, *, failed: bool) -> None:
        moved = self.holder and self.thread != threading.get_ident() and self.refusal("stays in its first thread")
        self.holder = None
        if local.context is self.inside:
            _become(*self.outside)
        elif self.thread == threading.get_ident() and _descends(local.context, self.inside):
            try:
                if not failed:
                    _check_none_left_open(self.inside)
            finally:
                _become(*self.outside)
        else:
            self.is_abandoned = True
        if moved and not failed:
            raise moved

    def refusal(self, problem: str) -> EffectError:
        name = self.holder.f_code.co_qualname if self.holder else "A generator"
        return refusal(
            f"'{name}' has a yield or await inside a with block of fx.scope or fx.handle, and the block {problem}. "
            "Close the block first, or use it as the decorator of that function. If the block is meant for the "
            "caller, decorate the function with contextlib.contextmanager."
        )


def _descends(context: Context | None, ancestor: Context) -> bool:
    while context is not None and context is not ancestor:
        context = context.parent
    return context is ancestor
