"""The end of a throw's way: the context item and the handlers of one `catch`."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import numpy as np

from _jax_effects.compat import Values
from _jax_effects.core import context
from _jax_effects.core.requests import Handler, Request, perform

from .throws import IsRunning, Throw


class Catch(context.ContextItem):
    """The context item of one call of a `catch`."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = frozenset(names)
        self.owner = Catch, sum(isinstance(item, Catch) for item in context.items())
        self.manual_axes = frozenset(jax.sharding.get_abstract_mesh().manual_axes)

    def cache_key(self, path: str) -> Hashable:
        return self.owner, self.names, self.manual_axes


class Catcher(Handler):
    """Gives the throws that reach it to `on_throw`. No lane is masked at this level."""

    def __init__(self, item: Catch, on_throw: Callable[[Throw, Values], Any] | None = None) -> None:
        self.item, self.on_throw = item, on_throw

    def answer(self, request: Request, args: Values) -> Values:
        if not self.handles(request):
            return perform(request, *args)
        if isinstance(request, IsRunning):
            return [np.True_]
        assert isinstance(request, Throw)
        return self.on_throw(request, args) if self.on_throw else request.unanswered()

    def handles(self, request: Request) -> bool:
        return request.address.owner == self.item.owner and request.address.name in self.item.names
