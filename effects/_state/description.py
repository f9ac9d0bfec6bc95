"""The table that `describe` gives."""

import os
from typing import NamedTuple

from _jax_effects import compat
from _jax_effects.discharge.equations import Equation
from effects._values.tables import as_html, as_text

from .slot_requests import Get, Set
from .slots import SlotTable


class Row(NamedTuple):
    """One slot in a `Description`."""

    name: str
    type: str
    size: int
    access: str
    line: str


class Description:
    """What a function does with each slot, as `Stateful.describe` gives it. It prints as a table, in a notebook too.

    Attributes:
        rows: For each slot: its `name`, `type` and `size`, its `access`, and the `line` that first touches it.

    Example:
        >>> import effects as fx
        >>> fx.with_state(lambda: fx.get_state("n")).describe({"n": 0}).rows[0].access
        'read'
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def _cells(self) -> list[list[str]]:
        body = [[row.name, row.type, f"{row.size:,}", row.access, row.line] for row in self.rows]
        total = ["total", "", f"{sum(row.size for row in self.rows):,}", "", ""]
        return [["slot", "type", "size", "access", "first touched at"], *body, total]

    def __repr__(self) -> str:
        return as_text(self._cells())

    def _repr_html_(self) -> str:
        return as_html(self._cells())


def describe(slots: SlotTable, equations: list[Equation]) -> Description:
    uses: dict[str, list[Equation]] = {name: [] for name in slots.types}
    for equation in equations:
        if equation.request.address.owner == slots.owner and _access(equation):
            uses[equation.request.address.name].append(equation)
    rows = []
    for name, kind in slots.types.items():
        access = [word for word in ("read", "written", "added to", "updated") if word in map(_access, uses[name])]
        place = compat.user_line(uses[name][0].source) if uses[name] else None
        line = f"{os.path.basename(place[0])}:{place[1]}" if place else ""
        shown, size = (kind.summary(), kind.size()) if kind else (type(slots.others[name]).__name__, 0)
        rows.append(Row(name, shown, size, ", ".join(access) or "unused", line))
    return Description(rows)


def _access(equation: Equation) -> str | None:
    if isinstance(equation.request, Get):
        return None if equation.request.is_implicit else "read"
    return "written" if isinstance(equation.request, Set) else getattr(equation.request, "access", None)
