"""The table of slots while `.init` traces."""

import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Jaxpr, Trace
from _jax_effects.core import context, traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.discharge.hoisting import hoist
from effects._names.patterns import Pattern, matches
from effects._names.scopes import PARAMS, relative_to
from effects._values.value_types import SlotType

from .saved import Saved
from .slots import Options, SlotTable
from .state_types import StateTypes


class GrowingSlotTable(SlotTable):
    """The slots that `.init` has found so far. It starts with those saved, or `foreseen` by an earlier trace."""

    def __init__(self, options: Options, key_type: Aval, saved: Saved, foreseen: Mapping[str, SlotType]) -> None:
        super().__init__(StateTypes({**saved.types, **foreseen}, [], context.Token(), saved.values), options)
        self.key_type, self.mesh = key_type, jax.sharding.get_abstract_mesh()
        self.saved, self.foreseen = saved, foreseen
        #: The slots that have an `init`.
        self.declared: set[str] = set()
        #: The slots that have only been given weakly typed values, which a loop may yet promote.
        self.weak: set[str] = set()
        #: For a slot without an `init`: the kinds of request that have changed it, in order.
        self.changed_by: dict[str, list[type]] = {}
        #: For each pattern that has been matched, and its scope: how many slots there were the first time.
        self.searches: dict[tuple[Pattern, str], int] = {}
        self._used_scopes = {""}
        #: For each trace, the slots that have an `init` in it.
        self._declared_in: weakref.WeakKeyDictionary[Trace, set[str]] = weakref.WeakKeyDictionary()

    def cache_key(self, path: str) -> Hashable:
        """Scopes that have no slots yet share their traces, whose declarations are then made again for each."""
        is_empty = path[len(self.root) :] not in self._used_scopes and not (self.saved.values or self.foreseen)
        return self.token, None if is_empty and self.only is None else path

    def set_type(self, name: str, kind: SlotType) -> None:
        self.types[name], parts = kind, name.removeprefix(PARAMS).split("/")
        self._used_scopes.update(itertools.accumulate(f"{part}/" for part in parts[:-1]))

    def note_declared(self, name: str) -> None:
        self._declared_in.setdefault(traces.current_level(), set()).add(name)

    def type_of(self, slot: str) -> SlotType:
        if slot not in self._declared_in.get(traces.current_level(), ()):
            context.current().depend_on_scope_name()  # in another scope, it may have another type or none
        return super().type_of(slot)

    def lives_with(self) -> Sequence[Any]:
        return [self]

    def missing(self, slot: str) -> EffectError:
        self.saved.without_init.append(slot)
        return refusal(f"'{slot}' is read before anything has given it a value, so .init cannot make it. Pass init=.")

    def see_trace(self, jaxpr: Jaxpr) -> None:
        # No construct is bound after `eval_shape` or `make_jaxpr`, so nothing else would hoist these declarations.
        if compat.EFFECT in jaxpr.effects and not compat.is_inside_bind():
            hoist(jaxpr, [None] * len(jaxpr.in_avals), strict=False)

    def note_search(self, pattern: Pattern, root: str) -> None:
        self.searches.setdefault((pattern, root[len(self.root) :]), len(self.types))

    def missed_by_patterns(self) -> dict[str, Any]:
        """The slots that a pattern would have matched, had they been found sooner."""
        slots = list(self.types.items())
        return {
            name: kind
            for (pattern, scope), count in self.searches.items()
            for name, kind in slots[count:]
            if (seen_as := relative_to(scope, name)) and matches(pattern, seen_as)
        }


def is_inside_init() -> bool:
    return any(isinstance(item, GrowingSlotTable) for item in context.current().items)
