"""`throw` and `catch`. The package `_jax_effects.exits` gets a throw out of the constructs between the two."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.requests import Address, perform
from _jax_effects.discharge.hoisting import hoist
from _jax_effects.exits.catching import Catch, Catcher
from _jax_effects.exits.skipping import run_if
from _jax_effects.exits.stretches import Exit, until_throw, with_throws_last
from _jax_effects.exits.throws import Throw

from ._first_use import check_jax
from ._state.growing import is_inside_init
from ._values.conversion import as_leaves
from ._values.placement import sharded_like
from ._values.value_types import SlotType, checked_type_of, type_of

P = ParamSpec("P")
R = TypeVar("R")
Clauses = Mapping[str, Callable[[Any], Any]]


def _check_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise refusal(f"The name of a throw must be a non-empty string. Got {name!r}.")
    return str.__str__(name)


def _as_flag(when: Any, name: str) -> jax.Array:
    kind = type_of(when)
    aval = kind.avals[0] if kind and jax.tree_util.treedef_is_leaf(kind.tree) and kind.avals else None
    if aval is None or aval.shape != () or compat.is_key(aval):
        raise refusal(
            f"when= of the throw of '{name}' must be one boolean. Got {kind if aval else repr(when)}. For an array, "
            "use .any() or .all()."
        )
    return jnp.asarray(when).astype(bool)


def throw(name: str, value: Any = None, *, when: Any = True) -> None:
    """Leaves for the enclosing `catch` if `when` is true, as `if when: raise` would. It is decided as the program runs.

    What follows is a branch: if the throw happens, no later effect does, and no loop takes another step.

    Args:
        name: The innermost `catch` with this name takes it. Scopes do not apply.
        value: A pytree of arrays, for the clause. Derivatives flow through it.
        when: A scalar.

    Raises:
        EffectError: If nothing catches the name, or the throw would have to leave a custom function.

    Example:
        >>> import jax, effects as fx
        >>> def step(x, _):
        ...     fx.throw("large", x, when=x > 10)
        ...     return 2 * x, None
        >>> int(fx.catch(lambda: jax.lax.scan(step, 1, length=1000)[0], {"large": lambda x: -x})())
        -16
    """
    name = _check_name(name)
    flag, kind = _as_flag(when, name), checked_type_of(value, f"The value of the throw of '{name}'")
    catches = (item for item in reversed(context.current().items) if isinstance(item, Catch))
    target = next((item for item in catches if name in item.names), None)
    if is_inside_init():
        if isinstance(target, _NotedThrows):
            target.thrown.append((name, kind))
        return
    if target is None:
        raise refusal(f"Nothing catches '{name}'. Call this code inside fx.catch(f, {{'{name}': clause}}).")
    shards = frozenset(jax.sharding.get_abstract_mesh().manual_axes) - target.manual_axes
    perform(Throw(Address(target.owner, name), shards, kind.tree), flag, *map(jnp.asarray, jax.tree.leaves(value)))


def catch(f: Callable[P, R], clauses: Clauses) -> Callable[P, R]:
    """Gives the throws in a function somewhere to go, as `try` and `except` would. It needs no `with_state`.

    With the `catch` inside a `vmap` or `shard_map`, each lane leaves on its own. With it outside, the first throw stops
    all lanes, and the lowest lane that makes it gives the value.

    Args:
        f: The function. It is traced, as under `jit`, except under `jax.disable_jit`.
        clauses: Maps each name to a function of the thrown value. It runs outside this `catch`, and may have effects.

    Returns:
        A function with the arguments of `f`. It gives the result of `f`, or that of the clause.

    Raises:
        EffectError: If a clause gives another structure, shape or dtype than `f` does.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> def root(x):
        ...     fx.throw("negative", when=x < 0)
        ...     return jnp.sqrt(x)
        >>> safe_root = fx.catch(root, {"negative": lambda _: 0.0})
        >>> jax.vmap(jax.grad(safe_root))(jnp.array([-1.0, 4.0])).tolist()
        [0.0, 0.25]
    """
    if not callable(f):
        raise refusal(f"catch takes a function. Got {type(f).__name__}.")
    if not isinstance(clauses, Mapping):
        raise refusal(f"catch takes a mapping from names to clauses. Got {type(clauses).__name__}.")
    clauses = {_check_name(name): clause for name, clause in clauses.items()}
    for name, clause in clauses.items():
        if not callable(clause):
            raise refusal(f"The clause for '{name}' must be a function, such as lambda value: value. Got {clause!r}.")

    @traces.wraps(f)
    def caught(*args: P.args, **kwargs: P.kwargs) -> R:
        check_jax()
        run = _as_if_nothing_threw if is_inside_init() else _in_python if traces.runs_in_python() else _traced
        return run(functools.partial(f, *args, **kwargs), clauses)

    return caught


def _traced(call: Callable[[], Any], clauses: Clauses) -> Any:
    source = compat.current_source()

    def checked() -> Any:
        result = call()
        with compat.at_source(source):
            checked_type_of(result, "The result of a function under catch")
        return result

    item = Catch(clauses)
    catcher = Catcher(item)
    with jax.disable_jit(False):
        body, tree = context.current().within(item).run(catcher.run, traces.trace_call, checked, ())
        results, exits = catcher.run(until_throw, body, ())
        #: The exits that one trace of a clause can serve.
        alike: dict[str, dict[Hashable, list[Exit]]] = {name: {} for name in clauses}
        for exit in exits.all:
            if catcher.handles(exit.request):
                types = exit.request.tree, *map(jax.typeof, exit.value)
                alike[exit.request.address.name].setdefault(types, []).append(exit)
            else:
                exit.throw_again()
        results = jax.tree.unflatten(tree, list(map(jnp.asarray, results)))
        for name, groups in alike.items():
            for group in groups.values():
                with compat.at_source(group[0].source):
                    results = _clause_or(results, name, clauses[name], group)
    return results


def _clause_or(result: Any, name: str, clause: Function, exits: list[Exit]) -> Any:
    """The result of `clause` if one of `exits` is taken, and otherwise `result`."""
    is_taken, value = exits[0].is_taken, exits[0].value
    for exit in exits[1:]:
        is_taken = lax.bitwise_or(is_taken, exit.is_taken)
        value = [jnp.where(exit.is_taken, new, old) for new, old in zip(exit.value, value, strict=True)]
    result = traces.vary(result, compat.varying_axes(jax.typeof(is_taken)))
    body = _trace_clause(name, clause, jax.tree.unflatten(exits[0].request.tree, value), result)
    leaves, tree = jax.tree.flatten(result)
    leaves = [traces.vary(leaf, compat.varying_axes(aval)) for leaf, aval in zip(leaves, body.out_avals, strict=True)]
    return jax.tree.unflatten(tree, run_if(is_taken, with_throws_last(body), value, leaves))


def _trace_clause(name: str, clause: Function, value: Any, result: Any) -> Jaxpr:
    wanted = checked_type_of(result, "The result of a function under catch")

    def converted(value: Any) -> Values:
        found = checked_type_of(given := clause(value), f"The result of the clause for '{name}'")
        try:
            leaves = sharded_like(as_leaves(given, wanted, name), wanted)
        except EffectError:
            raise refusal(
                f"The clause for '{name}' gives {found}, but the function under catch gives {wanted}. Which of them "
                "runs is decided too late for the types to differ: convert one, or pad it with zeros."
            ) from None
        return [traces.vary(leaf, compat.varying_axes(aval)) for leaf, aval in zip(leaves, wanted.avals, strict=True)]

    return traces.trace_call(converted, [value])[0]


class _Thrown(BaseException):
    """A throw under `disable_jit`. It is no `Exception`, which the user's code might catch by accident."""


def _in_python(call: Callable[[], Any], clauses: Clauses) -> Any:
    def on_throw(request: Throw, args: Values) -> Values:
        if args[0]:
            raise _Thrown(item, request.address.name, jax.tree.unflatten(request.tree, args[1:]))
        return ()

    item = Catch(clauses)
    try:
        return context.current().within(item).run(Catcher(item, on_throw).run, call)
    except _Thrown as thrown:
        target, name, value = thrown.args
        if target is not item:
            raise
    return clauses[name](value)


class _NotedThrows(Catch):
    """A `catch` under `.init`, where a throw only leaves the type of its value."""

    def __init__(self, clauses: Clauses) -> None:
        super().__init__(clauses)
        self.thrown: list[tuple[str, SlotType]] = []
        self.token = object()

    def cache_key(self, path: str) -> Hashable:
        return self.token  # a cached trace would leave no note


def _as_if_nothing_threw(call: Callable[[], Any], clauses: Clauses) -> Any:
    item = _NotedThrows(clauses)
    result = context.current().within(item).run(call)
    for name, kind in dict.fromkeys(item.thrown):
        value = jax.tree.unflatten(kind.tree, [jnp.zeros(aval.shape, aval.dtype) for aval in kind.avals])
        body = traces.trace_call(lambda value, name=name: jax.tree.leaves(clauses[name](value))[:0], [value])[0]
        hoist(body, [None] * len(body.in_avals), certain=False)
    return result
