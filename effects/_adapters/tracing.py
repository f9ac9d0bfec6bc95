"""Jits a module's functions, and learns from their traces what a call needs."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Jaxpr, Values
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.discharge.dataflow import forwarded_inputs
from effects._state.abstract_calls import is_array

from .module import Arrays, Call, Module, Outcome, Shapes, check_same_entries


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A pytree without its arrays. Each other leaf is kept with its position and type, since 1 == True."""

    tree: Any
    others: tuple[tuple[int, type, Any], ...]

    def with_arrays(self, arrays: Values) -> Any:
        leaves = list(arrays)
        for position, _, leaf in self.others:
            leaves.insert(position, leaf)
        return self.tree.unflatten(leaves)


def _partition(value: Any) -> tuple[_Static, list[Any]]:
    leaves, tree = jax.tree.flatten(value)
    others = tuple((position, type(leaf), leaf) for position, leaf in enumerate(leaves) if not is_array(leaf))
    return _Static(tree, others), list(filter(is_array, leaves))


class TraceAgain(Exception):
    """A module has learnt something that it needs from the start of its trace."""


class Trace(NamedTuple):
    """One trace of a function. `outputs` is its result with variables of `jaxpr` for the arrays."""

    jaxpr: Jaxpr
    #: The first inputs of `jaxpr` are the traced values that the function has closed over.
    closed_over: list[Any]
    inputs: list[Any]
    outputs: Any
    #: Calls the function on other inputs.
    run: Callable[[Values], Any]


class _Jitted:
    """`jax.jit` for a function of any pytrees. What is not an array is static."""

    def __init__(self, fun: Callable[..., Any], name: str) -> None:
        def flat(static: _Static, arrays: Values) -> Any:
            return _partition(fun(*static.with_arrays(arrays)))

        flat.__name__ = flat.__qualname__ = name
        self._flat, self._jitted = flat, jax.jit(context_free(flat), static_argnums=0)

    def trace(self, *args: Any) -> Trace:
        static, inputs = _partition(args)
        for _, kind, _ in static.others:
            if kind.__hash__ is None:
                raise refusal(
                    f"A layer's arguments are traced as under jit, so each must be an array or hashable. Got a "
                    f"{kind.__name__}. Make it a pytree or a frozen dataclass."
                )

        traced = None
        while traced is None:
            with contextlib.suppress(TraceAgain):
                traced = self._jitted.trace(static, inputs)
        static_result, outvars = traced.out_tree.unflatten(traced.jaxpr.jaxpr.outvars)
        run = functools.partial(self._run, traced.jaxpr, static)
        return Trace(traced.jaxpr, compat.closed_over(traced), inputs, static_result.with_arrays(outvars), run)

    def _run(self, jaxpr: Jaxpr, static: _Static, inputs: Values) -> Any:
        if _is_faster_without_jit(jaxpr):
            static_result, arrays = self._flat(static, list(map(jnp.asarray, inputs)))
            return static_result.with_arrays(list(map(jnp.asarray, arrays)))
        static_result, arrays = self._jitted(static, inputs)
        return static_result.with_arrays(arrays)


#: The number of equations from which a module is taken for a whole network, with many layers that are alike.
_LARGE = 100
_differentiated: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def _is_faster_without_jit(jaxpr: Jaxpr) -> bool:
    """JAX differentiates a jaxpr equation by equation, but a `jax.numpy` function only once for all calls that are
    alike. So `jit` pays for a large module only if that module is itself called again.
    """
    is_large = len(jaxpr.eqns) >= _LARGE and jaxpr not in _differentiated
    if is_first := is_large and traces.is_staging() and bool(traces.differentiating(compat.current_trace())):
        _differentiated.add(jaxpr)
    return is_first


class PreparedCall(NamedTuple):
    """A call that has been traced, but not made. Its `Outcome` has only the arrays that have changed."""

    needs_key: bool
    run: Callable[[jax.Array | None], Outcome]


class Program:
    """The jitted functions of a module. Layers that look alike share one."""

    def __init__(self, module: Module) -> None:
        def apply(arrays: Arrays, call: Call, key: jax.Array) -> Any:
            before = jax.tree.leaves(call)
            result, after, sown = module.apply(arrays, key, call)
            check_same_entries(arrays, after)
            changed = {entry: array for entry, array in after.items() if array is not arrays[entry]}
            is_intact = list(map(id, before)) == list(map(id, jax.tree.leaves(call)))
            return Outcome(result, changed, sown), None if is_intact else call

        self.module, self._axis_env = module, compat.axis_env()
        self._apply, self._create = _Jitted(apply, "layer"), _Jitted(module.create, "layer_init")
        #: For a module that finds its arrays as it is called: all that it has been seen to have.
        self.known: Shapes = {}

    def trace_create(self, key: jax.Array, call: Call | None) -> Trace:
        """The key is the first input."""
        # Without a call it has no use for the caller's axis names, and JAX would trace it again for each set of them.
        with compat.under_axis_env(self._axis_env if call is None else compat.axis_env()):
            return self._create.trace(key, call)

    def prepare(self, arrays: Arrays, call: Call) -> PreparedCall:
        trace = self._apply.trace(arrays, call, jax.random.key(0))
        invars, outputs = trace.jaxpr.jaxpr.invars[len(trace.closed_over) :], trace.outputs[0].arrays
        # A transformation inside the module returns new tracers even for the arrays that it has left alone.
        sources = forwarded_inputs(trace.jaxpr) if outputs else {}
        pairs = zip(sorted(arrays), invars, strict=False)
        changed = {entry for entry, var in pairs if entry in outputs and not _is(sources, outputs[entry], var)}

        def run(key: jax.Array | None) -> Outcome:
            outcome, after = trace.run(trace.inputs if key is None else [*trace.inputs[:-1], key])
            if after is not None:
                self.module.update_arguments(call, after)
            return outcome._replace(arrays={e: array for e, array in outcome.arrays.items() if e in changed})

        return PreparedCall(_uses_last_input(trace.jaxpr), run)


def _is(sources: dict[Any, Any], output: Any, source: Any) -> bool:
    return isinstance(output, compat.Var) and sources.get(output) is source


@compat.cached_per_jaxpr
def _uses_last_input(jaxpr: Jaxpr) -> bool:
    last = jaxpr.jaxpr.invars[-1]
    is_mentioned = any(var is last for eqn in jaxpr.eqns for var in eqn.invars) or any(
        var is last for var in jaxpr.jaxpr.outvars
    )
    return is_mentioned and compat.without_dead_code(jaxpr, [True] * len(jaxpr.out_avals))[1][-1]


_programs: weakref.WeakValueDictionary[Module, Program] = weakref.WeakValueDictionary()


def program_of(module: Module) -> Program:
    try:
        return _programs.get(module) or _programs.setdefault(module, Program(module))
    except TypeError:  # a module with an array among its settings has no hash
        return Program(module)
