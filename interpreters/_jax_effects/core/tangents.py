"""Derivatives through effects.

A handler outside a `grad` must only be given primal values. So the differentiation keeps the tangent of each write, and
puts it back on when the slot is read.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from _jax_effects import compat


class Tangents:
    """One level of `grad` or `jvp`. A tangent of None is zero."""

    def __init__(self, trace: compat.Trace) -> None:
        self.trace = trace
        # What each effect has kept back, by address. It lives on the trace, so that it ends with the differentiation.
        self.memory: dict[Hashable, Any] = vars(trace).setdefault("remembered_tangents", {})

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = [compat.split_tangent(self.trace, value) for value in values]
        return [primal for primal, _ in pairs], [tangent for _, tangent in pairs]

    def join(self, primal: Any, tangent: Any) -> Any:
        return primal if tangent is None else compat.with_tangent(self.trace, primal, tangent)

    def arithmetic(self) -> Any:
        """The context in which to compute with tangents."""
        return compat.under_trace(compat.tangent_trace(self.trace))
