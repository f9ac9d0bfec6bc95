"""`shared=`: the axes along which lanes count as one, for an effect that each lane otherwise has for itself."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Self

from _jax_effects import compat

from .errors import refusal
from .lanes import Lanes

#: The axes whose lanes count as one: True for all.
Shared = bool | frozenset[Hashable]


def as_shared(shared: Any) -> Shared:
    if shared is True:
        return True
    try:
        return frozenset(shared if isinstance(shared, tuple) else () if shared is False else [shared])
    except TypeError:
        raise refusal(f"shared= takes True, an axis name or a tuple of names. Got {shared!r}.") from None


class SharedAlong:
    """Mixed into a request that has a field `shared`."""

    shared: Shared

    def must_be_common(self, axis: Hashable) -> bool:
        return self.shared is True or (isinstance(self.shared, frozenset) and axis in self.shared)

    def beyond(self, lanes: Lanes) -> Self:
        """The request as it goes on outside `lanes`. Their name is dropped, since an outer axis may reuse it."""
        request: Any = self
        return (
            self if isinstance(self.shared, bool) else dataclasses.replace(request, shared=self.shared - {lanes.name})
        )

    def check_axes_exist(self) -> None:
        """For the handler. Any name that is left has to be that of an axis outside it."""
        for name in () if isinstance(self.shared, bool) else self.shared:
            if not compat.axis_is_bound(name):
                raise refusal(f"shared= for {self} names the axis {name!r}, but no vmap or shard_map has that axis.")
