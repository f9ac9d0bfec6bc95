"""The adapter for Equinox."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from _jax_effects.core.errors import refusal

from .holding_arrays import layer_of
from .layer import Layer
from .module import Arrays, Call, Entry, Module, Outcome, has_own_method


@dataclasses.dataclass(frozen=True)
class _Index:
    """A `StateIndex`: the structure of its value, and the entries for the leaves."""

    tree: Any
    entries: tuple[Entry, ...]

    def value(self, arrays: Arrays) -> Any:
        return self.tree.unflatten(map(arrays.get, self.entries))


@dataclasses.dataclass(frozen=True)
class _Setting:
    """A leaf that is no array. Its type counts, since 1 == True."""

    kind: type
    value: Any


@dataclasses.dataclass(frozen=True)
class _Equinox(Module):
    kind: type
    tree: Any
    leaves: tuple[Entry | _Index | _Setting, ...]

    def merge(self, arrays: Arrays, indices: dict[_Index, Any]) -> Any:
        known = arrays | indices
        return self.tree.unflatten(leaf.value if isinstance(leaf, _Setting) else known[leaf] for leaf in self.leaves)

    def apply(self, arrays: Arrays, key: jax.Array, call: Call) -> Outcome:
        import equinox as eqx

        indices = {leaf: eqx.nn.StateIndex(leaf.value(arrays)) for leaf in self.leaves if isinstance(leaf, _Index)}
        module, signature = self.merge(arrays, indices), inspect.signature(getattr(self.kind, call.method))
        given = signature.bind_partial(module, *call.args, **call.kwargs).arguments
        wanted = {name: found for name, found in signature.parameters.items() if name not in given}
        extra: dict[str, Any] = {"key": key} if "key" in wanted else {}
        if "state" in wanted and (indices or wanted["state"].default is inspect.Parameter.empty):
            extra["state"] = eqx.nn.State(list(indices.values()))
        result = getattr(module, call.method)(*call.args, **call.kwargs, **extra)
        parts = result if isinstance(result, tuple) else (result,)
        states = [part for part in parts if isinstance(part, eqx.nn.State)] if "state" in extra else []
        if not states:
            return Outcome(result, arrays)
        after = dict(arrays)
        for leaf, index in indices.items():
            after.update(zip(leaf.entries, jax.tree.leaves(states[0].get(index)), strict=True))
        rest = tuple(part for part in parts if part is not states[0])
        return Outcome(rest if len(rest) > 1 else rest[0] if rest else None, after)

    def has_method(self, name: str) -> bool:
        return has_own_method(self.kind, name)

    def unwrap(self, originals: dict[_Index, Any], arrays: Arrays) -> Any:
        """With the module's own `StateIndex`es, so that the state also fits the module that was given."""
        import equinox as eqx

        module = self.merge(arrays, originals)
        with_values = [eqx.tree_at(lambda i: i.init, index, leaf.value(arrays)) for leaf, index in originals.items()]
        return (module, eqx.nn.State(with_values)) if originals else module


def _value_of(index: Any, state: Any, path: str) -> Any:
    import equinox as eqx

    try:
        return (eqx.nn.State(index) if state is None else state).get(index)
    except (KeyError, ValueError) as error:
        raise refusal(
            f"from_equinox has no value for the module's state '{path}'. Pass its latest eqx.nn.State as state=."
        ) from error


def _split(source: Any) -> tuple[_Equinox, Arrays, Callable[[Arrays], Any]]:
    import equinox as eqx

    module, state = source if isinstance(source, tuple) and len(source) == 2 else (source, None)
    if not isinstance(module, eqx.Module) or not isinstance(state, eqx.nn.State | None):
        wrong = state if isinstance(module, eqx.Module) else module
        raise refusal(
            "from_equinox takes an eqx.Module with its eqx.nn.State, if any, or a function from a key to those. Got "
            f"{type(wrong).__name__}."
        )
    nodes, tree = jax.tree.flatten_with_path(module, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    arrays, leaves, by_marker, originals = {}, [], {}, {}

    def entry(keys: Any, array: Any, *, is_param: bool) -> Entry:
        arrays[found := Entry(is_param, jax.tree_util.keystr(keys, simple=True, separator="/"))] = array
        return found

    for keys, node in nodes:
        if not isinstance(node, eqx.nn.StateIndex):
            is_array = eqx.is_array(node)
            leaves.append(
                entry(keys, node, is_param=eqx.is_inexact_array(node)) if is_array else _Setting(type(node), node)
            )
            continue
        if node.marker not in by_marker:  # one index may be in the module twice
            inner, structure = jax.tree.flatten_with_path(_value_of(node, state, jax.tree_util.keystr(keys)))
            index = _Index(structure, tuple(entry((*keys, *path), leaf, is_param=False) for path, leaf in inner))
            by_marker[node.marker], originals[index] = index, eqx.nn.delete_init_state(node)
        leaves.append(by_marker[node.marker])
    adapted = _Equinox(type(module), tree, tuple(leaves))
    return adapted, arrays, functools.partial(adapted.unwrap, originals)


def from_equinox(module: Any, *, name: str, state: Any = None) -> Layer:
    """Keeps the arrays of an unmodified Equinox module in slots, so that no state or key has to be threaded.

    Its inexact arrays are parameters. A method gets `state=` and `key=` if it takes them and you do not pass them, and
    its new state is kept rather than returned.

    Args:
        module: An `eqx.Module`, whose values `.init` copies. Or a function from a key to one, or to a module and its
            state: `.init` then draws the values, separately for each lane or step of a stack.
        name: The scope of its slots. Layers of one name share them.
        state: The module's `eqx.nn.State`, if it has been trained or comes from `eqx.nn.make_with_state`.

    Returns:
        A `Layer`, which is called as the module is.

    Raises:
        EffectError: If `module` is neither of those, or `state` is needed and missing.

    Example:
        >>> import equinox as eqx, jax, jax.numpy as jnp, effects as fx
        >>> norm = fx.from_equinox(eqx.nn.BatchNorm(1, "batch", mode="ema"), name="norm")
        >>> g, x = fx.with_state(jax.vmap(norm, axis_name="batch")), jnp.array([[2.0], [6.0]])
        >>> g(g.init(None, x), x)[1]["norm/ema_state_index/0"].tolist()
        [4.0]
    """
    return layer_of(name, module if state is None else (module, state), _split)
