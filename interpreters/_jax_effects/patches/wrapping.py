"""How a function of another library is wrapped, whenever and however that library is imported."""

import functools
import importlib.abc
import importlib.util
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Function

#: Is called in place of a function, with the original as its first argument. None restores the original.
Wrapper = Function | None


class _Wrapped(functools.partial):
    """Unlike a closure, this adds no frame to the stack, which JAX records for each equation."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def wrap(target: Any, wrapper: Wrapper) -> None:
    """`target` is an (owner, attribute) pair, a function, or None for nothing."""
    if isinstance(target, tuple):
        _wrap_attribute(target[0], target[1], wrapper)
    elif target is not None:
        _wrap_in_place(target, wrapper)


def _wrap_attribute(owner: Any, name: Any, wrapper: Wrapper) -> None:
    """Replaces an attribute or a dict's entry. This reaches only callers that look it up there at each call."""
    current = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    new = original = getattr(current, "_without_effects", current)
    if wrapper is not None:
        new = functools.wraps(original)(_Wrapped(wrapper, original))
        vars(new).update(compat.cache_methods(original), _without_effects=original)
    (operator.setitem if isinstance(owner, dict) else setattr)(owner, name, new)


def _wrap_in_place(function: Function, wrapper: Wrapper) -> None:
    """Changes what the function object runs, which also reaches those who have imported it by name."""
    target = inspect.unwrap(function, stop=lambda link: link.__code__.co_filename == __file__)
    if target.__code__.co_filename != __file__:
        target.__wrapped__ = _copy(target)
    original = target.__wrapped__
    forward = _forward_generator if inspect.isgeneratorfunction(original) else _forward
    target.__kwdefaults__ = {"_replacement": original if wrapper is None else functools.partial(wrapper, original)}
    target.__code__, target.__defaults__ = forward.__code__, None


def _copy(function: Any) -> Function:
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


def _forward(*args: Any, _replacement: Function, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def _forward_generator(*args: Any, _replacement: Function, **kwargs: Any) -> Iterator[Any]:
    yield from _replacement(*args, **kwargs)


def when_imported(actions: Mapping[str, Callable[[Any], None]]) -> None:
    """Calls each action with its module: now if it has been imported, or else as soon as it is."""
    # Compared by module name, since importing this library a second time makes a second class.
    sys.meta_path[:] = [_AfterImport(actions), *(f for f in sys.meta_path if type(f).__module__ != __name__)]
    for name, action in actions.items():
        if sys.modules.get(name):
            action(sys.modules[name])


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, actions: Mapping[str, Callable[[Any], None]]) -> None:
        self.actions = dict(actions)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        action = self.actions.pop(fullname, None)  # so that the search below skips this finder
        if action is None:
            return None
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.actions[fullname] = action
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, action)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, action: Callable[[Any], None]) -> None:
        self.loader, self.action = loader, action

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.action(module)
