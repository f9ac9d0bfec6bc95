"""The saved slots that `init_from` starts with, and how they fail to fit the function."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from _jax_effects.core.errors import EffectError, refusal
from effects._names.nearest import nearest_names
from effects._names.patterns import Pattern, matches
from effects._values.conversion import as_leaves
from effects._values.value_types import SlotType, type_of


class Saved:
    """What one trace of `.init` learns about saved slots. For a plain `.init` there are none, and `new` is None."""

    def __init__(self, values: Mapping[str, Any], new: Pattern | None) -> None:
        self.values, self.new = dict(values), new
        self.types = {name: type_of(value) for name, value in values.items()}
        #: The type that the function needs, for each saved slot that cannot take it.
        self.misfits: dict[str, SlotType] = {}
        #: Missing slots that nothing gives a value.
        self.without_init: list[str] = []

    def has(self, name: str) -> bool:
        return name in self.values and name not in self.misfits

    def use_as(self, name: str, wanted: SlotType) -> None:
        """Converts a Python number to the type that is needed, or notes that the slot does not fit."""
        found = self.types[name]
        if found is None or found.layout() != wanted.layout():
            try:
                with jax.ensure_compile_time_eval():
                    self.values[name] = jax.tree.unflatten(wanted.tree, as_leaves(self.values[name], wanted, name))
                self.types[name] = type_of(self.values[name])
            except EffectError:
                self.misfits[name] = wanted

    def check(self, found: Collection[str], declared: Collection[str]) -> None:
        """Refuses, all at once, what is wrong with the saved slots. `found` has those that the function uses."""
        if self.new is None:
            return
        missing = [name for name in found if name not in self.values and not matches(self.new, name)]
        missing += [name for name in self.without_init if not matches(self.new, name)]
        unused = [name for name in self.values if name not in declared and name not in self.misfits]
        problems = [
            f"'{name}' is missing." + (f" The nearest unused name is '{nearest}'." if nearest else "")
            for name, nearest in zip(missing, nearest_names(missing, unused), strict=True)
        ]
        for name, wanted in self.misfits.items():
            saved_as = self.types[name] or type(self.values[name]).__name__
            problems.append(f"'{name}' is saved as {saved_as}, but is used as {wanted}.")
        if problems:
            raise refusal(
                "The saved state does not fit the function. Rename or convert these entries, or leave them out and let "
                "new= match them:" + "".join(f"\n- {problem}" for problem in problems)
            )
