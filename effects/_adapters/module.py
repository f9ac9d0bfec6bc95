"""What an adapter has to provide, and the flat form of a module's arrays."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from _jax_effects.core.errors import EffectError, refusal


class Entry(NamedTuple):
    """One array of a module, and so one slot."""

    is_param: bool
    #: The library's own path, joined by "/".
    path: str
    #: What the adapter needs besides, to put the array back.
    place: Hashable = None


Arrays = dict[Entry, Any]
Shapes = dict[Entry, tuple[int, ...]]


class Call(NamedTuple):
    """A call of one of a module's methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Outcome(NamedTuple):
    """What a call gives, all the module's arrays afterwards, and the values that it has sown under each path."""

    result: Any
    arrays: Arrays
    sown: Sequence[tuple[str, Any]] = ()


class Module:
    """A module without its arrays. Subclasses are frozen dataclasses, and equal ones share their traces."""

    #: Whether the initial state, unlike the parameters, is computed on arguments of zeros.
    starts_on_zeros: ClassVar[bool] = False

    def apply(self, arrays: Arrays, key: jax.Array, call: Call) -> Outcome:
        raise NotImplementedError

    def create(self, key: jax.Array, call: Any) -> Arrays:
        """The initial values, for a module that makes its own."""
        raise NotImplementedError

    def has_method(self, name: str) -> bool:
        raise NotImplementedError

    def update_arguments(self, call: Call, after: Call) -> None:
        """The module has changed its arguments in place. It was given copies, which are now in `after`."""
        raise refusal(
            "A module changes one of its arguments in place, and the change would be lost. Return it instead."
        )

    def entries_among(self, stored: Arrays, call: Call) -> Shapes | None:
        """If `create` fails: the entries that a call needs, as far as the types of the layer's slots can tell."""
        return None

    def entry_for(self, is_param: bool, path: str) -> Entry | None:
        """The entry that a slot stands for, if its name alone can tell."""
        return None

    def check_initial(self, entry: Entry, slot: str) -> None:
        """Raises if the value that `create` gives for an entry is not one to start from."""


def changed_structure(cause: str) -> EffectError:
    return refusal(
        f"A module changes its own structure in a call: {cause}. Slots and their types are fixed before the program "
        "runs. Give the module all its variables beforehand, and change only their values."
    )


def check_same_entries(before: Arrays, after: Arrays) -> None:
    for entry in after.keys() ^ before.keys():
        raise changed_structure(f"'{entry.path}' is {'added' if entry in after else 'removed'}")


def joined(*keys: Any) -> str:
    """A path of names, numbers and JAX's keys. Flax wraps an array in a `value`, which is left out."""
    kept = tuple(key for key in keys if key != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(kept, simple=True, separator="/")


def values_in(nested: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value in nested mappings, with its keys."""
    if isinstance(nested, Mapping):
        for key, inner in nested.items():
            yield from values_in(inner, (*keys, key))
    else:
        yield keys, nested


def flattened(nested: Any, *, is_param: bool) -> Arrays:
    """The arrays in nested mappings, as Linen and Haiku hold them. A value may itself be a pytree."""
    arrays = {}
    for keys, value in values_in(nested):
        leaves, tree = jax.tree.flatten_with_path(value)
        for index, (path, leaf) in enumerate(leaves):
            arrays[Entry(is_param, joined(*keys, *path), (keys, tree, index))] = leaf
    return arrays


def unflattened(arrays: Arrays, *, is_param: bool) -> dict[str, Any]:
    """The inverse of `flattened`, for the parameters or the other arrays."""
    values: dict[Any, dict[int, Any]] = {}
    for entry, leaf in arrays.items():
        if entry.is_param == is_param:
            keys, tree, index = entry.place  # type: ignore
            values.setdefault((keys, tree), {})[index] = leaf
    nested: dict[str, Any] = {}
    for ((*outer, last), tree), leaves in values.items():
        inner = nested
        for key in outer:
            inner = inner.setdefault(key, {})
        inner[last] = tree.unflatten(leaf for _, leaf in sorted(leaves.items()))
    return nested


def shapes_of(arrays: Arrays) -> Shapes:
    shapes = {entry: np.shape(getattr(array, "aval", array)) for entry, array in arrays.items()}
    paths: set[Any] = set()
    for entry in shapes:
        if entry[:2] in paths:
            raise refusal(
                f"Two arrays of a module have the path '{entry.path}', so they would be one slot. Rename one."
            )
        paths.add(entry[:2])
    return shapes


def each_sown(value: Any) -> Sequence[Any]:
    """Flax collects the values of one name in a tuple, unless it is told to reduce them."""
    return value if type(value) is tuple else [value]


def has_own_method(kind: type, name: str) -> bool:
    """`hasattr` would also find the `__call__` that makes an instance."""
    return any(name in vars(base) for base in kind.__mro__) and callable(getattr(kind, name))


def is_library_module(value: Any) -> bool:
    """Whether it is a module of one of the libraries. It can be called, so it could be taken for a function."""
    libraries = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return not libraries.isdisjoint(("equinox", "flax", "haiku", "torch"))
