"""Merging requests along axes that have no trace of their own for `perform` to pass: those known only by name."""

import functools
from collections.abc import Hashable, Sequence

from _jax_effects.compat import Function, Values

from .lanes import Lanes
from .requests import Handler, Request, merge_lanes, perform


class MergeLanes(Handler):
    """Makes one request for all the lanes of an axis."""

    def __init__(self, lanes: Lanes, owner: Hashable) -> None:
        self.lanes, self.owner = lanes, owner

    def answer(self, request: Request, args: Values) -> Values:
        return merge_lanes(request, self.lanes, args) if self.handles(request) else perform(request, *args)

    def handles(self, request: Request) -> bool:
        return self.owner is None or request.address.owner == self.owner


def merging_lanes(axes: Sequence[Lanes], fun: Function, owner: Hashable = None) -> Function:
    """`fun` with its requests (to `owner`, if given) merged along `axes`, the outermost first."""
    for lanes in reversed(axes):
        fun = functools.partial(MergeLanes(lanes, owner).run, fun)
    return fun
