"""`.init`: traces a function, then evaluates only what its initial values need."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Aval, Jaxpr, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import NamedLanes
from _jax_effects.core.requests import Handler, Request, perform
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.dataflow import needed_for
from effects._values.value_types import SlotType

from .cell import Cell
from .declarations import Declare, GrowingSlotTable
from .handler import StateHandler
from .slot_requests import PerLane, Set, SlotRequest
from .slots import Options
from .updates import Add, Update


def trace_on_arrays(
    run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Jaxpr, Any, list[Any]]:
    """Traces `run` on abstract arrays, passing other arguments as they are. Also gives the arrays."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    places = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]

    def call(*arrays: Any) -> Any:
        traced = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(tree, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        return run(*args, **kwargs)

    arrays = [leaves[index] for index in places]
    avals = tuple(map(compat.abstract, arrays))
    # Under `disable_jit`, JAX would skip untaken branches, and unroll loops.
    with jax.disable_jit(False):
        return *traces.trace_tree(call, jax.tree.structure((0,) * len(avals)), avals), arrays


def _is_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray) and (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return numeric or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


@dataclasses.dataclass(frozen=True, repr=False)
class _Create(Declare):
    """Stands for a slot's initial value until the trace is evaluated."""

    hoisted = False

    def results(self) -> Sequence[Aval]:
        return self.type.here()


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
        return self._without_init(request.address.name, request.type)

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
        for name in self.slots.types:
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

    def __init__(self, key: Any) -> None:
        self.key = key

    def answer(self, request: Request, args: Values) -> Values:
        if not isinstance(request, _Create):
            return perform(request, *args)
        if not request.initializer.random:
            return request.initializer.make(None, *args)
        if self.key is None:
            raise refusal(f"The initial value of {request} is random, so .init needs a key: jax.random.key(seed).")
        words = compat.key_shape(self.key)[0]
        digest = hashlib.shake_128(request.address.name.encode(errors="surrogatepass")).digest(4 * words)
        return request.initializer.make(_key_for(self.key, np.frombuffer(digest, "<u4")), *args)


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


def initialize(f: Callable[..., Any], options: Options, key: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    key = None if key is None else _typed_key(key)
    slots = GrowingSlotTable(options, compat.abstract(jax.eval_shape(jax.random.key, 0) if key is None else key))

    def run(*args: Any, **kwargs: Any) -> Any:
        handler = _Tracing(slots)
        handler.call(f, *args, **kwargs)
        return handler.initial_state(), [{name: leaves} for name, leaves in handler.rivals]

    jaxpr, tree, arrays = _without_logs().run(trace_on_arrays, run, args, kwargs)
    state, rivals = jax.tree.unflatten(tree, jaxpr.jaxpr.outvars)

    def value_of(outvars: Any, key: Any) -> list[Any]:
        part, used = needed_for(jaxpr, jax.tree.leaves(outvars))
        inputs = list(itertools.compress(arrays, used))
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in inputs):
            raise _needs_data(jaxpr, outvars, arrays)
        return _Creating(key).run(compat.evaluate, part, *inputs)

    for rival in rivals:
        (name,) = rival
        if not _same_value(functools.partial(value_of, {name: state[name]}), functools.partial(value_of, rival), key):
            raise refusal(
                f"'{name}' has two different inits, and the first is in a branch or loop that may never run. Give "
                "both the same init, or declare the slot before that construct."
            )
    return jax.tree.unflatten(jax.tree.structure(state), map(jnp.asarray, value_of(state, key)))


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
