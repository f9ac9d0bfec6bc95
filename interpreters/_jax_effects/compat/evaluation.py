"""Running the equations of a jaxpr under the current trace."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core, source_info_util
from jax._src.interpreters import partial_eval as pe

from .aliases import Eqn, Jaxpr
from .jaxprs import Literal, Var, closed


def evaluate(jaxpr: Jaxpr, *args: Any, keep_lines: bool = True) -> list[Any]:
    jaxpr = closed(jaxpr)
    return core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=keep_lines)


def interpret(jaxpr: Jaxpr, args: Sequence[Any], bind: Callable[[Eqn, list[Any]], Sequence[Any]]) -> list[Any]:
    """`evaluate`, with `bind(equation, operands)` called for each equation."""
    jaxpr = closed(jaxpr)
    values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            values.update(zip(eqn.outvars, bind(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.jaxpr.outvars)


def bind_equation(eqn: Eqn, operands: Sequence[Any]) -> Sequence[Any]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def replay(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """`evaluate`, about twice as fast under a staging trace."""
    is_staging = isinstance(core.trace_ctx.trace, pe.DynamicJaxprTrace) and not closed(jaxpr).jaxpr.is_high
    return interpret(jaxpr, args, _replay_equation) if is_staging else evaluate(jaxpr, *args)


def _replay_equation(eqn: Eqn, operands: Sequence[Any]) -> Sequence[Any]:
    results = copy_equation(eqn, operands)
    return bind_equation(eqn, operands) if results is None else results


def copy_equation(eqn: Eqn, operands: Sequence[Any]) -> list[Any] | None:
    """Appends it to the current trace with no rule run, as JAX does to inline a `jit`. None if it has to be bound."""
    trace, tracers = core.trace_ctx.trace, []
    if eqn.effects or eqn.primitive in pe.const_fold_rules or not isinstance(trace, pe.DynamicJaxprTrace):
        return None
    source = eqn.source_info.replace(name_stack=source_info_util.current_name_stack())
    for operand, var in zip(operands, eqn.invars, strict=True):
        x = pe.DynamicJaxprTracer(trace, var.aval, var, source) if type(var) is Literal else operand
        if not (isinstance(x, pe.DynamicJaxprTracer) and x._trace is trace and x.aval == var.aval):
            return None
        tracers.append(x)
    avals = [var.aval for var in eqn.outvars]
    return trace.emit_eqn(tracers, avals, eqn.primitive, eqn.params, eqn.effects, source, eqn.ctx)
