"""`.init`: traces a function, then evaluates only what its initial values need."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Aval, Jaxpr, Values
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import NamedLanes
from _jax_effects.core.requests import Handler, Request, perform
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.dataflow import needed_for
from effects._names.patterns import Pattern
from effects._values.conversion import as_leaves
from effects._values.value_types import SlotType

from .abstract_calls import trace_on_arrays
from .cell import Cell
from .declarations import Declare, InitKey
from .growing import GrowingSlotTable
from .handler import StateHandler
from .saved import Saved
from .slot_requests import Get, PerLane, Set, SlotRequest
from .slots import Options
from .updates import Add, Update

_MOST_TRACES = 8


@dataclasses.dataclass(frozen=True, repr=False)
class _Create(Declare):
    """Stands for a slot's initial value until the trace is evaluated."""

    hoisted = False

    def results(self) -> Sequence[Aval]:
        return self.type.here()


@dataclasses.dataclass(frozen=True, repr=False)
class _InitialValue(Get):
    """Stands for the initial value of a slot that is saved, or whose `init` comes later in the trace."""


class _Tracing(StateHandler):
    """The handler while `.init` traces. It runs the program on the declared slots, since an `init` may read earlier
    ones.
    """

    slots: GrowingSlotTable

    def __init__(self, slots: GrowingSlotTable) -> None:
        super().__init__(slots, {})
        self.created: dict[str, Values] = {}
        #: The slots whose every `init` so far may never run, and the later initial values that could count instead.
        self.undecided: set[str] = set()
        self.rivals: list[tuple[str, Values]] = []

    def lanes(self) -> list[NamedLanes]:
        return [NamedLanes(name) for name in self.slots.axis_names or () if compat.axis_is_bound(name)]

    def check_axes(self, request: PerLane) -> None:
        """Nothing is checked: `.init` may be called outside the lanes that the real call will have."""

    def initial(self, request: SlotRequest) -> Values:
        name, slots = request.address.name, self.slots
        if name in slots.declared or name in slots.foreseen or slots.saved.has(name):
            return _InitialValue(dataclasses.replace(request.address, path=None), request.type).staged(self.trace, ())
        return self._without_init(name, request.type)

    def _without_init(self, name: str, kind: SlotType) -> Values:
        """Zeros, unless the first change is one that zeros would not leave as it is, as `max_state`."""
        first = self.slots.changed_by.get(name, [Set])[0]
        return list(map(first.neutral if issubclass(first, Update) else compat.zeros, kind.here()))

    def answer(self, request: Request, args: Values) -> Values:
        name = request.address.name
        if not isinstance(request, SlotRequest) or request.address.owner != self.slots.owner:
            return super().answer(request, args)
        cell = self.cells.get(name)
        if cell and cell.value and [leaf.dtype for leaf in cell.value] != [a.dtype for a in request.type.avals]:
            pairs = zip(cell.read(), request.type.avals, strict=True)
            cell.write([leaf.astype(aval.dtype) for leaf, aval in pairs])
        if not isinstance(request, Declare):
            return super().answer(request, args)
        if name not in self.created or name in self.undecided:
            address = dataclasses.replace(request.address, path=None)
            leaves = _Create(address, request.type, request.initializer).staged(self.trace, args)
            if self.created.setdefault(name, leaves) is not leaves:
                self.rivals.append((name, leaves))
            (self.undecided.discard if request.is_certain else self.undecided.add)(name)
            self.cells.setdefault(name, Cell(leaves, {}))
        return ()

    def initial_state(self) -> dict[str, Any]:
        state = {}
        for name in itertools.filterfalse(self.slots.saved.has, self.slots.types):
            kind = self.slots.type_of(name)
            if name in self.slots.declared and name not in self.created:
                raise refusal(
                    f"The init of '{name}' depends on the arguments of a function that is only traced, as by "
                    "eval_shape, so it has no value. Compute it from shapes."
                )
            if set(self.slots.changed_by.get(name, ())) == {Add}:
                kind = kind.map(_as_summed)
            state[name] = jax.tree.unflatten(kind.tree, self.created.get(name) or self._without_init(name, kind))
        return state


def _as_summed(aval: Aval) -> Aval:
    return aval.update(dtype=jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), aval.dtype)).dtype)


class _Creating(Handler):
    """The handler while the trace is evaluated. It runs each initializer, with a key made from the slot's name."""

    def __init__(self, traced: "_Traced", key: Any) -> None:
        self.traced, self.key = traced, key
        #: What has been computed, by the id of its request. None while the computation is under way.
        self.known: dict[Hashable, Values | None] = {}

    def value_of(self, outvars: dict[str, Any]) -> list[Any]:
        """Evaluates what the slots in `outvars` need, and nothing else."""
        jaxpr, arrays = self.traced.jaxpr, self.traced.arrays
        part, used = needed_for(jaxpr, jax.tree.leaves(outvars))
        inputs = list(itertools.compress(arrays, used))
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in inputs):
            raise _needs_data(jaxpr, outvars, arrays)
        nested = _Creating(self.traced, self.key)  # a handler can only run once at a time
        nested.known = self.known
        return nested.run(compat.evaluate, compat.with_dynamic_key_slices(part), *inputs)

    def answer(self, request: Request, args: Values) -> Values:
        if request.address.owner != self.traced.slots.owner:
            return perform(request, *args)
        if isinstance(request, InitKey):
            return [self._key_for(request)]
        if id(request) not in self.known:
            self.known[id(request)] = None
            self.known[id(request)] = self._compute(request, args)
        if (leaves := self.known[id(request)]) is None:
            raise refusal(
                f"The init of {request} depends on its own value, through a pattern that matches it. Narrow the "
                "pattern."
            )
        return leaves

    def _compute(self, request: Request, args: Values) -> Values:
        name, saved = request.address.name, self.traced.slots.saved
        if isinstance(request, _Create):
            return request.initializer.make(self._key_for(request) if request.initializer.random else None, *args)
        assert isinstance(request, _InitialValue)
        if saved.has(name):
            return as_leaves(saved.values[name], request.type, request.address)
        leaves = self.value_of({name: self.traced.state[name]})
        return [jnp.asarray(leaf, aval.dtype) for leaf, aval in zip(leaves, request.type.avals, strict=True)]

    def _key_for(self, request: Request) -> jax.Array:
        if self.key is None:
            raise refusal(f"The initial value of {request} is random, so .init needs a key: jax.random.key(seed).")
        words = compat.key_shape(self.key)[0]
        digest = hashlib.shake_128(request.address.name.encode(errors="surrogatepass")).digest(4 * words)
        return _key_for(self.key, np.frombuffer(digest, "<u4"))


@jax.jit
@context_free
def _key_for(key: jax.Array, name_digest: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(jax.random.key_data(key) ^ name_digest, impl=jax.random.key_impl(key))


def _typed_key(key: Any) -> Any:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if isinstance(key, jax.Array | np.ndarray):
        if shape == () and compat.is_key(key):
            return key
        if (dtype, shape) == compat.raw_key_type():
            return jax.random.wrap_key_data(jnp.asarray(key))
    got = type(key).__name__ if dtype is None else f"{type(key).__name__} of {dtype}{list(shape or ())}"
    raise refusal(f"The first argument of .init is one random key, jax.random.key(seed), or None. Got {got}.")


class _Traced(NamedTuple):
    """The function as `.init` has traced it. `state` and `rivals` have variables of `jaxpr` as their leaves."""

    slots: GrowingSlotTable
    jaxpr: Jaxpr
    arrays: list[Any]
    state: dict[str, Any]
    rivals: list[dict[str, Any]]


def _trace(f: Callable[..., Any], slots: GrowingSlotTable, args: Any, kwargs: dict[str, Any]) -> _Traced:
    def run(*args: Any, **kwargs: Any) -> Any:
        handler = _Tracing(slots)
        handler.call(f, *args, **kwargs)
        return handler.initial_state(), [{name: leaves} for name, leaves in handler.rivals]

    jaxpr, tree, arrays = _without_logs().run(trace_on_arrays, run, args, kwargs)
    return _Traced(slots, jaxpr, arrays, *jax.tree.unflatten(tree, jaxpr.jaxpr.outvars))


def _trace_with_all_slots(
    trace: Callable[[GrowingSlotTable], _Traced], table: Callable[..., GrowingSlotTable]
) -> _Traced:
    """Traces again for as long as a pattern has missed a slot that was found after it."""
    foreseen: dict[str, SlotType] = {}
    for _ in range(_MOST_TRACES):
        slots = table(foreseen)
        try:
            traced = trace(slots)
            if not slots.missed_by_patterns():
                break
        except Exception:  # the function may have failed for want of those very slots, or on a saved one that misfits
            if not slots.missed_by_patterns():
                slots.saved.check(slots.types, slots.declared)
                raise
        foreseen = foreseen | slots.missed_by_patterns()
    else:
        raise refusal(
            f"Each time that a pattern sees more slots, the function makes more that match it, such as "
            f"'{[*foreseen][-1]}'. Narrow the pattern."
        )
    slots.saved.check(slots.types, slots.declared)
    return traced


def initialize(
    f: Callable[..., Any],
    options: Options,
    saved: Mapping[str, Any],
    new: Pattern | None,
    key: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> dict[str, Any]:
    """The slots in `saved`, and the initial values of the others. Those must match `new`, unless it is None."""
    key = None if key is None else _typed_key(key)
    key_type = compat.abstract(jax.eval_shape(jax.random.key, 0) if key is None else key)
    traced = _trace_with_all_slots(
        functools.partial(_trace, f, args=args, kwargs=kwargs),
        lambda foreseen: GrowingSlotTable(options, key_type, Saved(saved, new), foreseen),
    )

    def value_of(outvars: dict[str, Any], key: Any) -> list[Any]:
        return _Creating(traced, key).value_of(outvars)

    for rival in traced.rivals:
        (name,) = rival
        first = functools.partial(value_of, {name: traced.state[name]})
        if not _same_value(first, functools.partial(value_of, rival), key):
            raise refusal(
                f"'{name}' has two different inits, and the first is in a branch or loop that may never run. Give "
                "both the same init, or declare the slot before that construct."
            )
    made = jax.tree.unflatten(jax.tree.structure(traced.state), map(jnp.asarray, value_of(traced.state, key)))
    return traced.slots.saved.values | made


def _same_value(first: Callable[[Any], Values], second: Callable[[Any], Values], key: Any) -> bool:
    """Equal programs need not be run, which matters for large weights. Others are compared by their results."""
    a, b = (jax.make_jaxpr(make)(key) for make in (first, second))
    if str(a) == str(b) and all(map(_equal, a.consts, b.consts)):
        return True
    with compat.under_trace(compat.eval_trace):
        any_key = None if key is None else jax.random.key(0, impl=jax.random.key_impl(key))
        is_concrete = not any(map(is_traced, [*a.consts, *b.consts]))
        return is_concrete and all(map(_equal, first(any_key), second(any_key)))


def _equal(a: Any, b: Any) -> bool:
    if a is b or is_traced(a) or is_traced(b):
        return a is b
    return np.array_equal(*(jax.random.key_data(x) if compat.is_key(x) else x for x in (a, b)), equal_nan=True)


def _without_logs() -> context.Context:
    """The current context without its `with_logs`, since `.init` does not run the program."""
    current = context.current()
    items = tuple(item for item in current.items if not item.is_late_bound)
    return context.Context(current.path, items, current)


def _needs_data(jaxpr: Jaxpr, state: dict[str, Any], arrays: list[Any]) -> Exception:
    def needs_data(outvars: Any) -> bool:
        used = needed_for(jaxpr, jax.tree.leaves(outvars))[1]
        return any(needed and isinstance(a, jax.ShapeDtypeStruct) for a, needed in zip(arrays, used, strict=True))

    name = next(name for name, outvars in state.items() if needs_data(outvars))
    return refusal(f"The init of '{name}' depends on the data in an argument. Pass an array, not a ShapeDtypeStruct.")
