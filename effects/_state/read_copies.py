"""Refuses, at the end of a `with_state`, the in-place edits that were never written back."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.core import traces
from _jax_effects.core.requests import Request, listeners
from effects._values.edits import Copies

T = TypeVar("T")


class ReadCopies(Copies):
    """The containers that one call of a `with_state` has given out."""

    is_open = False

    def read(self, name: str, tree: Any, leaves: Sequence[Any]) -> Any:
        # JAX's leak checker would take the watched containers for leaked tracers.
        if not self.is_open or compat.checks_leaks():
            return jax.tree.unflatten(tree, leaves)
        value = super().read(name, tree, leaves)
        if self.of:
            listeners.all.add(self)
        return value

    def __call__(self, mutation: Request) -> bool:
        """Hears of writes whose Python does not run, because JAX has cached the function that makes them."""
        name, trace = mutation.address.name, compat.current_trace()
        if name in self.of and mutation.primitive.name == "set_state":
            for copy in self.edited([name]):
                if not copy.bypassed and traces.encloses(copy.trace, trace):
                    self.of[name].remove(copy)
        return False

    def __enter__(self) -> None:
        self.is_open = True

    def __exit__(self, error_type: object, *_: object) -> None:
        self.is_open = False
        listeners.all.discard(self)
        lost, self.of = self.edited(self.of), {}
        if any(traces.level(copy.trace) is not traces.current_level() for copy in lost):
            jax.clear_caches()  # or the next call would reuse the body's trace, and miss the edit
        if lost and error_type is None:
            raise lost[0].refusal("set_state")
