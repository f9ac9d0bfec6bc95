"""What traced Python can see (the scope, slot types, clauses), and how that enters JAX's cache keys.

A context holds no tracers, so a custom rule may keep one and run under it later.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from . import compat, traces

T = TypeVar("T")

cache_key: Any = jax.make_user_context(None)


class Layer:
    """One thing that an enclosing call makes visible, such as the slots of a `with_state`."""

    #: The `Address.owner` of the requests that it handles, if any.
    owner: Hashable = None
    #: Whether it serves the backward rules that run under it, wherever their forward call was made.
    serves_later_rules = False

    def view(self, path: str) -> Hashable:
        """All that code in the scope `path` can learn from this layer. Equal views share traces."""
        raise NotImplementedError

    def keepers(self) -> Sequence[Any]:
        """Objects without any of which this layer's view can never come up again."""
        return ()

    def notice(self, jaxpr: compat.Jaxpr) -> None:
        """Sees each jaxpr that `jit`, `eval_shape` or `make_jaxpr` traces under this layer."""


class _View:
    """Stands for all contexts that look the same from inside, whatever their scopes are called."""

    __slots__ = ("__weakref__", "pinned")

    def __init__(self) -> None:
        self.pinned = False


_views: weakref.WeakValueDictionary[Hashable, _View] = weakref.WeakValueDictionary()
_views_lock = threading.RLock()


class Context:
    """A scope path such as `"a/b/"`, and the enclosing layers, outermost first."""

    __slots__ = ("depth", "layers", "level", "parent", "path", "view")

    def __init__(self, path: str, layers: tuple[Layer, ...], parent: "Context | None") -> None:
        self.path, self.layers, self.parent = path, layers, parent
        # The depth keeps a scope from sharing traces with its own ancestors, which a pin cannot reach.
        self.depth = 0 if parent is None else parent.depth + (path != parent.path)
        self.level = weakref.ref(traces.level(compat.current_trace()) or compat.eval_trace)
        looks = (self.depth, *(layer.view(path) for layer in layers))
        with _views_lock:
            self.view = _views.setdefault(looks, _View())
        if self.view.pinned:
            self.pin()

    @property
    def handles_requests(self) -> bool:
        return any(layer.owner for layer in self.layers)

    def within(self, *layers: Layer) -> "Context":
        return Context(self.path, self.layers + layers, self)

    def pin(self) -> None:
        """Records that a trace depends on the scope's name, so that other scopes stop reusing it."""
        context = self
        while context is not None:
            context.view.pinned = True
            context = context.parent

    def key(self) -> Hashable:
        if not self.path:
            return self.view if self.layers else None
        # A pin takes effect at the next scope entry, so a shared key must not be live in two threads.
        return self.view, self.path if self.view.pinned else threading.get_ident()

    def path_at_start_of(self, trace: compat.Trace) -> str:
        """The scope in which `trace` began to stage its function."""
        context = self
        while context.parent is not None and context.level() is trace:
            context = context.parent
        return context.path

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return run_under(self, self.key(), fun, *args, **kwargs)


ROOT = Context("", (), None)


class _Local(threading.local):
    context: Context | None = ROOT  # None while JAX's own array functions are traced


local = _Local()


class NeedsContext(Exception):
    """One of JAX's array functions called back into code with effects, so its trace cannot be shared."""


def current() -> Context:
    if local.context is None:
        raise NeedsContext
    return local.context


def layers() -> tuple[Layer, ...]:
    """The current layers, for a hook. Unlike `current`, this does not make an array function need the context."""
    return (local.context or ROOT).layers


def _become(context: Context | None, key: Hashable) -> None:
    cache_key(key).__enter__()
    local.context = context


def run_under(context: Context | None, key: Hashable, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    previous = local.context, cache_key.value
    # Unlike a `finally`, this also holds if a KeyboardInterrupt lands while the context is being restored.
    try:
        _become(context, key)
        result = fun(*args, **kwargs)
        _become(*previous)
        return result
    except BaseException:
        _become(*previous)
        raise


class Block:
    """A reusable context manager and decorator that runs code in a context derived from the current one."""

    def __init__(self, derive: Callable[[Context], Context]) -> None:
        self._derive = derive
        self._left: dict[int, list[tuple[Context, Hashable]]] = {}

    def __enter__(self) -> None:
        context = self._derive(current())
        self._left.setdefault(threading.get_ident(), []).append((current(), cache_key.value))
        _become(context, context.key())

    def __exit__(self, *error: object) -> None:
        _become(*self._left[threading.get_ident()].pop())

    def __call__(self, fun: Callable[..., T]) -> Callable[..., T]:
        @traces.wraps(fun)
        def inside(*args: Any, **kwargs: Any) -> T:
            return self._derive(current()).run(fun, *args, **kwargs)

        return inside
