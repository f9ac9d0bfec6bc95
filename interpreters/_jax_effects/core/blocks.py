"""`Block`: a change of the context as a `with` statement or a decorator, also in generators and coroutines."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, ParamSpec, TypeVar, cast

from _jax_effects.compat import Function

from . import context, traces
from .context import Context, OpenBlock

P = ParamSpec("P")
R = TypeVar("R")

_CAN_SUSPEND = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
#: These run a generator up to its `yield` in order to keep its blocks open for their own caller.
_LEND_BLOCKS = ("contextlib", "_pytest.fixtures")


class Block:
    """A reusable context manager and decorator that runs code in a context derived from the current one."""

    def __init__(self, derive: Callable[[Context], Context]) -> None:
        self._derive = derive
        self._open: list[OpenBlock] = []

    def __enter__(self) -> None:
        self._open.append(OpenBlock(self._derive(context.current()), _holder(sys._getframe(1))))

    def __exit__(self, error_type: object, *_: object) -> None:
        block, *others = self._open
        if others:  # other threads or generators may be inside this same object
            holder, thread = _holder(sys._getframe(1)), threading.get_ident()
            block = max(self._open[::-1], key=lambda block: (block.holder is holder, block.thread == thread))
        self._open.remove(block)
        block.close(failed=error_type is not None)

    def __call__(self, fun: Callable[P, R]) -> Callable[P, R]:
        def inside(*args: Any, **kwargs: Any) -> Any:
            return self._derive(context.current()).run(fun, *args, **kwargs)

        code = getattr(fun.func if isinstance(fun, functools.partial) else fun, "__code__", None)
        can_suspend = isinstance(code, types.CodeType) and code.co_flags & _CAN_SUSPEND
        return traces.wraps(fun)(self._around_each_resumption(fun) if can_suspend else inside)

    def _around_each_resumption(self, fun: Function) -> Function:
        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from cast(Any, _drive(self._run, fun(*args, **kwargs))))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _drive(self._run, fun(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            source: Any = fun(*args, **kwargs)
            resumption = source.asend(None)
            while True:
                try:
                    item = await _drive(self._run, resumption)
                except StopAsyncIteration:
                    return
                try:
                    resumption = source.asend((yield item))
                except BaseException as error:
                    resumption = source.athrow(error)

        if inspect.isgeneratorfunction(fun):
            return generator
        return coroutine if inspect.iscoroutinefunction(fun) else async_generator

    def _run(self, fun: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        return self._derive(context.current()).run(fun, *args, **kwargs)


@types.coroutine
def _drive(run: Function, source: Any) -> Any:
    """`yield from source`, where each stretch between two suspensions is called through `run`."""
    resume, value = source.send, None
    while True:
        try:
            item = run(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = source.send, (yield item)
        except BaseException as error:
            resume, value = source.throw, error


def _holder(frame: Any) -> types.FrameType | None:
    """The generator or coroutine whose `with` statement this is, if it is in one."""
    while frame.f_back is not None and _acts_for_its_caller(frame):
        frame = frame.f_back
    return frame if frame.f_code.co_flags & _CAN_SUSPEND else None


def _acts_for_its_caller(frame: Any) -> bool:
    driver = frame.f_back if frame.f_code.co_flags & _CAN_SUSPEND else frame
    is_protocol = frame.f_code.co_name in ("__enter__", "__exit__", "__aenter__", "__aexit__")
    return is_protocol or driver.f_globals.get("__name__") in _LEND_BLOCKS
