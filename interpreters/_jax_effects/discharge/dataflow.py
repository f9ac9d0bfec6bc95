"""Which values of a jaxpr depend on which."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Function, Jaxpr

Labels = frozenset[Any]
NONE: Labels = frozenset()
#: Labels an equation's results from its operands' labels, or gives None to leave it to `propagate`.
Rule = Callable[[Eqn, list[Labels]], Sequence[Labels] | None]


def needed_for(jaxpr: Jaxpr, wanted: Sequence[Any]) -> tuple[Jaxpr, list[bool]]:
    """The part of `jaxpr` that computes `wanted`, and which inputs it keeps.

    Unlike JAX's dead-code elimination, this also drops equations with effects, such as callbacks.
    """
    eqns, sources, consts = _index(jaxpr)
    live, kept, pending = set(), set(), list(wanted)
    while pending:
        var = pending.pop()
        if isinstance(var, compat.Var) and var not in live:
            live.add(var)
            kept.update(sources.get(var, ()))
            pending += [operand for index in sources.get(var, ()) for operand in eqns[index].invars]
    invars = compat.closed(jaxpr).jaxpr.invars
    used = [var in live for var in invars]
    eqns = [eqns[index] for index in sorted(kept)]
    operands = [*wanted, *(var for eqn in eqns for var in eqn.invars)]
    consts = {var: consts[var] for var in operands if isinstance(var, compat.Var) and var in consts}
    return compat.with_equations(jaxpr, eqns, list(itertools.compress(invars, used)), list(wanted), consts), used


@compat.cached_per_jaxpr
def _index(jaxpr: Jaxpr) -> tuple[list[Eqn], dict[Any, list[int]], dict[Any, Any]]:
    """The equations, those that give each variable its value, and the constants. Any use of a Ref may write it."""
    jaxpr, sources = compat.closed(jaxpr), {}
    for index, eqn in enumerate(jaxpr.eqns):
        for var in *eqn.outvars, *(var for var in eqn.invars if compat.is_ref(var.aval)):
            sources.setdefault(var, []).append(index)
    return jaxpr.eqns, sources, dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))


def staged_equation(bind: Function, args: Sequence[Any]) -> tuple[Eqn, list[Any]]:
    """Stages the call of a primitive whose body is a Python function. Gives its equation and its operands."""
    jaxpr = compat.trace_flat(bind, [jax.typeof(arg) for arg in args])
    *before, eqn = jaxpr.eqns
    # Without the call itself, which would count as a source of the Refs that it takes.
    consts = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
    part, used = needed_for(compat.with_equations(jaxpr, before, jaxpr.jaxpr.invars, [], consts), eqn.invars)
    return eqn, compat.evaluate(part, *itertools.compress(args, used))


def propagate(jaxpr: Jaxpr, inputs: Sequence[Labels], rule: Rule) -> list[Labels]:
    """Pushes sets of labels from the inputs to the outputs. It may report too many, never too few."""
    jaxpr = compat.closed(jaxpr).jaxpr
    labels = dict(zip(jaxpr.invars, inputs, strict=True))
    in_refs = NONE  # all Refs count as one

    def read(var: Any) -> Labels:
        own = labels.get(var, NONE) if isinstance(var, compat.Var) else NONE
        return own | in_refs if compat.is_ref(var.aval) else own

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        touches_refs = any(compat.is_ref(var.aval) for var in eqn.invars)
        results = rule(eqn, operands)
        if results is None:
            results = (_mixed if touches_refs else _through)(eqn, operands, rule)
        if touches_refs:
            in_refs = in_refs.union(*operands, _anywhere_in(eqn, rule))
        labels.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _anywhere_in(eqn: Eqn, rule: Rule) -> Labels:
    """Every label that some equation inside the bodies of `eqn` introduces."""
    found = NONE
    for inner in (inner for body in compat.bodies_in(eqn.params) for inner in body.eqns):
        found = found.union(*(rule(inner, [NONE] * len(inner.invars)) or ()), _anywhere_in(inner, rule))
    return found


def _mixed(eqn: Eqn, operands: list[Labels], rule: Rule) -> list[Labels]:
    """For an equation that we cannot see into: every result may depend on everything."""
    return [_anywhere_in(eqn, rule).union(*operands)] * len(eqn.outvars)


def _through(eqn: Eqn, operands: list[Labels], rule: Rule) -> list[Labels]:
    name, bodies = compat.name_of(eqn), compat.bodies_in(eqn.params)
    if name in compat.CALL_PRIMITIVES and len(operands) == len(compat.closed(bodies[0]).in_avals):
        return propagate(bodies[0], operands, rule)
    if name == "cond":
        branches = [propagate(branch, operands[1:], rule) for branch in bodies]
        return [operands[0].union(*results) for results in zip(*branches, strict=True)]
    if name == "scan":
        scan = compat.scan_parts(eqn.params, operands)
        return _settle(lambda carry: propagate(scan.body, scan.consts + carry + scan.xs, rule), scan.init)
    if name == "while":
        loop = compat.while_parts(eqn.params, operands)

        def step(carry: list[Labels]) -> list[Labels]:
            (test,) = propagate(loop.test, loop.test_consts + carry, rule)
            return [test | result for result in propagate(loop.body, loop.body_consts + carry, rule)]

        return _settle(step, loop.init)
    return _mixed(eqn, operands, rule)


def _settle(step: Callable[[list[Labels]], list[Labels]], carry: list[Labels]) -> list[Labels]:
    """Runs the `step` of a loop until the labels of the carry stop growing."""
    while True:
        results = step(carry)
        grown = [old | new for old, new in zip(carry, results, strict=False)]
        if grown == carry:
            return carry + results[len(carry) :]
        carry = grown


def forwarded_inputs(jaxpr: Jaxpr) -> dict[Any, Any]:
    """For each variable that is just an input of `jaxpr`, handed on through any bodies: that input."""
    jaxpr = compat.closed(jaxpr).jaxpr
    sources = {var: var for var in jaxpr.invars}
    for eqn in jaxpr.eqns:
        for var, operand in zip(eqn.outvars, _forwarded_operands(eqn), strict=False):
            if isinstance(operand, compat.Var) and operand in sources:
                sources[var] = sources[operand]
    return sources


@compat.cached_per_jaxpr
def _forwarded_positions(jaxpr: Jaxpr) -> list[int | None]:
    jaxpr, sources = compat.closed(jaxpr).jaxpr, forwarded_inputs(jaxpr)
    positions = {var: position for position, var in enumerate(jaxpr.invars)}
    return [positions.get(sources.get(var)) if isinstance(var, compat.Var) else None for var in jaxpr.outvars]


def _forwarded_operands(eqn: Eqn) -> list[Any]:
    """For each result, the operand that it equals, or None."""
    name, bodies = compat.name_of(eqn), compat.bodies_in(eqn.params)

    def through(body: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        return [None if position is None else operands[position] for position in _forwarded_positions(body)]

    if name in ("jit", "remat2"):
        return through(bodies[0], eqn.invars)
    if name == "cond":
        branches = zip(*(through(body, eqn.invars[1:]) for body in bodies), strict=True)
        return [first if all(other is first for other in others) else None for first, *others in branches]
    if name == "scan":
        scan = compat.scan_parts(eqn.params, list(range(len(eqn.invars))))
        allowed = [[position] for position in scan.init] + [scan.xs] * (len(eqn.outvars) - len(scan.init))
        pairs = zip(_forwarded_positions(scan.body), allowed, strict=True)
        return [eqn.invars[position] if position in own else None for position, own in pairs]
    return []
