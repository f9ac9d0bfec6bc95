"""The table of one `with_state` call's slots."""

import bisect
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from _jax_effects.core import context
from _jax_effects.core.context import token_of
from _jax_effects.core.errors import EffectError, refusal
from effects._names.nearest import nearest_names
from effects._names.patterns import Pattern, matches
from effects._names.scopes import PARAMS, NameRoot, is_stream, relative_to
from effects._values.value_types import SlotType, not_arrays

from .read_copies import ReadCopies
from .state_types import StateTypes, types_of


class Options(NamedTuple):
    """The keyword arguments of `with_state`."""

    only: Pattern | None = None
    axis_names: tuple[Hashable, ...] | None = None


class SlotTable(NameRoot):
    """The context item of one `with_state` call: its slots' names and types, not their values."""

    def __init__(self, types: StateTypes, options: Options) -> None:
        current = context.current()
        self.types, self.names, self.token, self.others = types
        self.root, (self.only, self.axis_names) = current.path, options
        #: The mesh axes along which each shard has its own copy of the state.
        self.independent = frozenset(jax.sharding.get_abstract_mesh().manual_axes).difference(self.axis_names or ())
        self.owner = (sum(isinstance(item, SlotTable) for item in current.items), self.token)
        self.copies = ReadCopies()

    @classmethod
    def of(cls, state: Mapping[str, Any], options: Options) -> "SlotTable":
        return cls(types_of(state), options)

    def owns(self, slot: str) -> bool:
        return self.only is None or matches(self.only, slot)

    def cache_key(self, path: str) -> Hashable:
        if self.only is None:
            return self.key_of_visible_slots(path)
        return self.token, self.root, self.independent, self.only, path

    def key_of_visible_slots(self, path: str) -> Hashable:
        """Has only the slots under `path`, by their relative names, so that scopes that are alike share traces."""
        scope = path[len(self.root) :]
        if not scope:
            return self.token, self.root, self.independent
        if scope not in self.token.parts:
            visible = [name for prefix in (scope, PARAMS + scope) for name in self._starting_with(prefix)]
            self.token.parts[scope] = token_of(tuple((relative_to(scope, name), self.types[name]) for name in visible))
        return self.token, self.root, self.independent, self.token.parts[scope]

    def _starting_with(self, prefix: str) -> list[str]:
        after = prefix[:-1] + chr(ord(prefix[-1]) + 1)
        return self.names[bisect.bisect_left(self.names, prefix) : bisect.bisect_left(self.names, after)]

    def type_of(self, slot: str) -> SlotType:
        found = self.types.get(slot)
        if found is None:
            raise not_arrays(self.others[slot], f"'{slot}'") if slot in self.others else self.missing(slot)
        return found

    def missing(self, slot: str) -> EffectError:
        (nearest,) = nearest_names([slot], self.types)
        hint = f"The nearest name is '{nearest}'." if nearest else "The state is empty."
        if is_stream(slot):
            hint = "Random keys are drawn from it: add it as jax.random.key(seed)."
        return refusal(f"The state has no slot '{slot}'. {hint} Calling a function creates no slots; its .init does.")
