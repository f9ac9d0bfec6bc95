"""`.init`: evaluates only those parts of a function's trace that its initial values need."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Jaxpr, Values
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Handler, Request, perform
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.dataflow import needed_for
from effects._names.patterns import Pattern
from effects._values.conversion import as_leaves

from .declarations import InitKey
from .growing import GrowingSlotTable
from .init_trace import Create, InitialValue, Traced, trace_slots, trace_with_all_slots
from .saved import Saved
from .slots import Options


class _Creating(Handler):
    """The handler while the trace is evaluated. It runs each initializer, with a key made from the slot's name."""

    def __init__(self, traced: Traced, key: Any) -> None:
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
        if isinstance(request, Create):
            return request.initializer.make(self._key_for(request) if request.initializer.random else None, *args)
        assert isinstance(request, InitialValue)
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
    traced = trace_with_all_slots(
        functools.partial(trace_slots, f, args=args, kwargs=kwargs),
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


def _needs_data(jaxpr: Jaxpr, state: dict[str, Any], arrays: list[Any]) -> Exception:
    def needs_data(outvars: Any) -> bool:
        used = needed_for(jaxpr, jax.tree.leaves(outvars))[1]
        return any(needed and isinstance(a, jax.ShapeDtypeStruct) for a, needed in zip(arrays, used, strict=True))

    name = next(name for name, outvars in state.items() if needs_data(outvars))
    return refusal(f"The init of '{name}' depends on the data in an argument. Pass an array, not a ShapeDtypeStruct.")
