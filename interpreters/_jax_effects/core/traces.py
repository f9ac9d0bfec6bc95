"""Questions about JAX's stack of transformations, and tracing of pytree functions."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Function, Jaxpr, Trace

#: What JAX raises when traced Python asks for the value of an array.
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def chain(trace: Trace) -> Iterator[Trace]:
    """`trace` and the traces that see its operations, down to the one that stages or evaluates them."""
    while trace is not None:
        yield trace
        trace = None if isinstance(trace, compat.StagingTrace) else compat.parent(trace)


def level(trace: Trace) -> Trace:
    """The trace in which operations under `trace` end up: the one that stages or evaluates them."""
    while not isinstance(trace, compat.StagingTrace) and (parent := compat.parent(trace)):
        trace = parent
    return trace


def current_level() -> Trace:
    return level(compat.current_trace())


def is_staging() -> bool:
    """Whether operations now end up in a jaxpr, rather than run."""
    return isinstance(current_level(), compat.StagingTrace)


def runs_in_python() -> bool:
    """Whether `disable_jit` makes values concrete here: no lanes or staging lie around the code."""
    *transformations, last = chain(compat.current_trace())
    only_derivatives = all(isinstance(trace, compat.DIFFERENTIATING_TRACES) for trace in transformations)
    return compat.jit_is_disabled() and only_derivatives and last is compat.eval_trace


def ancestors(trace: Trace) -> Iterator[Trace]:
    """`trace` and all the traces that were open when it began."""
    while trace is not None:
        yield trace
        trace = compat.parent(trace)


def encloses(outer: Trace, trace: Trace) -> bool:
    return any(link is outer for link in ancestors(trace))


def differentiating(trace: Trace) -> list[Trace]:
    """The differentiations that see the operations under `trace`."""
    return [link for link in chain(trace) if isinstance(link, compat.DIFFERENTIATING_TRACES)]


def peel(value: Any) -> Iterator[Any]:
    """The tracers that wrap a value, outermost first."""
    while is_traced(value):
        yield value
        value = compat.unwrap(value)


def has_tangent(value: Any, trace: Trace) -> bool:
    """Whether a differentiation that sees the operations under `trace` perturbs `value`."""
    active = {compat.identity(link) for link in differentiating(trace)}
    return any(
        compat.identity(compat.trace_of(tracer)) in active
        and compat.split_tangent(compat.trace_of(tracer), tracer)[1] is not None
        for tracer in peel(value)
        if isinstance(tracer, compat.DIFFERENTIATING_TRACERS)
    )


def flat_types(args: Any) -> tuple[list[Any], Any, tuple[Aval, ...]]:
    leaves, tree = jax.tree.flatten(args)
    return leaves, tree, tuple(map(jax.typeof, leaves))


def trace_tree(fun: Function, tree: Any, avals: tuple[Aval, ...]) -> tuple[Jaxpr, Any]:
    """Runs `fun` once on abstract arguments. Gives its closed jaxpr and the structure of its result."""
    out_trees = []

    def body(*leaves: Any) -> list[Any]:
        outs, out_tree = jax.tree.flatten(fun(*jax.tree.unflatten(tree, leaves)))
        out_trees.append(out_tree)
        return outs

    return compat.trace_flat(body, avals), out_trees[0]


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Casts each leaf to a type that may differ between the shards of `axes`."""

    def widen(leaf: Any) -> Any:
        missing = axes - compat.varying_axes(jax.typeof(leaf))
        return jax.lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(widen, tree) if axes else tree


def wraps(fun: Any) -> Callable[[Any], Any]:
    """`functools.wraps` without the `__dict__`, which would lend a jitted function's internals to its wrapper."""
    return functools.wraps(fun, updated=())


def is_traced(value: Any) -> bool:
    return isinstance(value, compat.Tracer)


def trace_call(fun: Function, args: Sequence[Any]) -> tuple[Jaxpr, Any]:
    """`trace_tree` on the types of `args`."""
    return trace_tree(fun, *flat_types(tuple(args))[1:])
