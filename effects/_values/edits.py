"""Notices edits to a container that was read from a slot, such as `get_state("m")["n"] += 1`.

What a read gives is a copy, so an edit that is never written back would vanish. It is refused instead.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.core.errors import EffectError, refusal


class Copy:
    """One container that has been given to the user, and what it held then."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        self.source, self.trace = compat.current_source(), compat.current_trace()
        #: Whether the slot has been read again since this was edited.
        self.bypassed = False
        nodes: list[Any] = []
        self.leaves, self.tree = jax.tree.flatten(value, is_leaf=lambda node: bool(nodes.append(node)))
        not_containers = {*map(id, self.leaves), id(None), id(())}
        self.containers = [node for node in nodes if id(node) not in not_containers]
        #: The containers' reference counts while the user has none of them.
        self.unshared: list[int] = []

    def references(self) -> list[int]:
        return list(map(sys.getrefcount, self.containers))

    def is_edited(self) -> bool:
        leaves, tree = jax.tree.flatten(self.value)
        return tree != self.tree or any(new is not old for new, old in zip(leaves, self.leaves, strict=True))

    def is_lost_by_writing(self, value: Any) -> bool:
        """Any write may have been computed from the edit. After a fresh read, it has to contain the edit."""
        if value is self.value or not self.bypassed:
            return False
        edits = set(map(id, jax.tree.leaves(self.value))) - set(map(id, self.leaves))
        return not edits or not edits <= set(map(id, jax.tree.leaves(value)))

    def refusal(self, how: str) -> EffectError:
        with compat.at_source(self.source):
            return refusal(
                f"What was read from '{self.name}' has been edited in place and not written back, so the edit would "
                f"be lost. Write it back with {how}. To edit it for another use, copy it first with "
                "jax.tree.map(lambda leaf: leaf, value)."
            )


class Copies:
    """The containers that have been read from some slots, by the slot's name."""

    def __init__(self) -> None:
        self.of: dict[str, list[Copy]] = {}

    def read(self, name: str, tree: Any, leaves: Sequence[Any]) -> Any:
        """A slot's value, which is watched if it is a container."""
        if leaves and jax.tree_util.treedef_is_leaf(tree):
            return leaves[0]
        for edited in self.edited([name]):
            edited.bypassed = True
        copy = Copy(name, jax.tree.unflatten(tree, leaves))
        copy.unshared = copy.references()
        # Tuples cannot be edited. A type that makes new leaves whenever it is flattened cannot be watched.
        if not all(isinstance(node, tuple) for node in copy.containers) and not copy.is_edited():
            self.of.setdefault(name, []).append(copy)
        return copy.value

    def written(self, name: str, value: Any) -> None:
        """The slot has a new value, so earlier copies no longer stand for it, unless one is that value."""
        copies = self.of.pop(name, [])
        kept = [copy for copy in copies if copy.is_lost_by_writing(value)]
        if any(copy.value is value for copy in copies):
            kept.append(Copy(name, value))
        if kept:
            self.of[name] = kept

    def edited(self, names: Iterable[str]) -> list[Copy]:
        """The edited copies of these slots. Stops watching the others once the user has let go of them."""
        found = []
        for name in [name for name in names if name in self.of]:
            copies = self.of.pop(name)
            found += (edited := [copy for copy in copies if copy.is_edited()])
            if kept := [copy for copy in copies if copy in edited or copy.references() != copy.unshared]:
                self.of[name] = kept
        return found
