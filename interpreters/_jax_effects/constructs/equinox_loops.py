"""The rules for `equinox.internal.while_loop` and `scan`, on which Diffrax, Optimistix and Lineax run.

Equinox lets finished lanes run on and discards their carry, and it recomputes steps for the backward pass. Both are
harmless for a pure body. So the effects go into the loop's own carry, as they do for JAX's loops.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Values
from _jax_effects.core import context, traces
from _jax_effects.core.requests import current_handler
from _jax_effects.discharge.hoisting import changed_by, hoist
from _jax_effects.discharge.rebuilding import discharge_of, sealed
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.exits.loops import first_flag, skipping_steps, step_until_throw, while_until_throw
from _jax_effects.exits.throws import throws_in

from .custom.limits import RuleLimits
from .while_loop import pure_while_loop, while_context


class _Traced:
    """A function of a loop whose Python runs once, although it is needed both to find the effects and to loop."""

    def __init__(self, fun: Function, limits: RuleLimits) -> None:
        self.fun, self.limits = fun, limits
        self.found: dict[Any, tuple[Jaxpr, Any, Any]] = {}

    def trace(self, tree: Any, avals: tuple[compat.Aval, ...]) -> Jaxpr:
        # Not keyed by the tree: Equinox puts a new tag into the structure of its buffers at each call.
        if avals not in self.found:
            jaxpr, out_tree = context.current().within(self.limits).run(traces.trace_tree, self.fun, tree, avals)
            self.found[avals] = jaxpr, tree.children()[0], out_tree
        return self.found[avals][0]

    def __call__(self, carry: Any, *args: Any) -> Any:
        leaves, tree, avals = traces.flat_types((carry, *args))
        outs = compat.evaluate(self.trace(tree, avals), *leaves)
        _, carry_tree, out_tree = self.found[avals]
        # The carry leaves with the tags that it came in with. Equinox reports any other change of structure.
        if out_tree == carry_tree and not args:
            out_tree = tree.children()[0]
        elif args and out_tree.children()[:1] == [carry_tree]:
            out_tree = jax.tree_util.treedef_tuple([tree.children()[0], *out_tree.children()[1:]])
        return jax.tree.unflatten(out_tree, outs)


class _Called(BaseException):
    """Stops a loop at the first call of its body."""


def _body_arguments(loop: Function, *operands: Any) -> tuple[Any, tuple[compat.Aval, ...]] | None:
    """The structure and types of what `loop(body, *operands)` passes to its body. None if it never calls it."""
    found = []

    def body(*args: Any) -> Any:
        found.append(traces.flat_types(args)[1:])
        raise _Called

    def until_called(*operands: Any) -> None:
        with contextlib.suppress(_Called):
            loop(body, *operands)

    with jax.disable_jit(False):
        traces.trace_call(until_called, operands)
    return found[0] if found else None


def _within_carry(buffers: Function | None) -> Function | None:
    return buffers and (lambda carry: buffers(carry[0]))


def _discharge(discharge: Discharge, bodies: list[Jaxpr], loop: Callable[[Values, Values], Any]) -> Any:
    for body in bodies:
        hoist(body, [None] * len(body.in_avals), certain=False)
    given, carries = discharge.enter()
    with jax.disable_jit(False):
        result, carries, outputs = sealed(discharge, loop, given, carries)
    discharge.leave(carries, outputs)
    return result


def while_loop(original: Function, /, cond_fun: Function, body_fun: Function, init_val: Any, **options: Any) -> Any:
    if current_handler.value is None:
        return original(cond_fun, body_fun, init_val, **options)
    if options.get("kind") in ("lax", "bounded") and traces.runs_in_python():
        return _python_while_loop(original, cond_fun, body_fun, init_val, options)
    types = _body_arguments(functools.partial(original, lambda _: True, **options), init_val)
    if types is None:
        return original(cond_fun, body_fun, init_val, **options)
    limits = RuleLimits("a loop of Equinox", recomputed=options["kind"] == "checkpointed", unmasked=True)
    test, body = _Traced(cond_fun, limits), _Traced(body_fun, limits)
    jaxprs = [body.trace(*types), test.trace(*types)]
    if not any(compat.EFFECT in jaxpr.effects for jaxpr in jaxprs):
        return original(test, body, init_val, **options)

    options = options | {"buffers": _within_carry(options.get("buffers"))}
    if any(map(throws_in, jaxprs)):
        loop = functools.partial(while_loop, original, **options)
        return while_until_throw(loop, test, body, jax.tree.map(jnp.array, init_val), first_flag(*jaxprs))
    verdict = test(jax.tree.map(jnp.array, init_val)) if changed_by(jaxprs[1:]) else None
    discharge = discharge_of(jaxprs, while_context(jaxprs[1]))
    loop = functools.partial(original, **options)
    return _discharge(
        discharge, jaxprs, functools.partial(pure_while_loop, loop, test, body, init_val, verdict, discharge)
    )


def _python_while_loop(original: Function, test: Function, body: Function, init: Any, options: dict[str, Any]) -> Any:
    def step(carry: Any) -> Any:
        value = body(carry[0])
        return value, test(value)

    init = jax.tree.map(jnp.array, init)
    options = options | {"kind": "lax", "buffers": _within_carry(options.get("buffers"))}
    return original(lambda carry: carry[1], step, (init, test(init)), **options)[0]


def scan(original: Function, /, f: Function, init: Any, xs: Any, length: int | None = None, **options: Any) -> Any:
    loop_with = functools.partial(original, length=length, **options)
    is_ours = current_handler.value is not None and options.get("kind") != "lax"  # that kind is `lax.scan`
    types = _body_arguments(loop_with, init, xs) if is_ours else None
    if types is None:
        return loop_with(f, init, xs)
    body = _Traced(f, RuleLimits("a loop of Equinox", recomputed=True, unmasked=False))
    jaxpr = body.trace(*types)
    if compat.EFFECT not in jaxpr.effects:
        return loop_with(body, init, xs)
    steps = len(jax.tree.leaves(xs)[0]) if length is None else length
    buffers = _within_carry(options.get("buffers"))
    if throws_in(jaxpr):
        return _scan_until_throw(functools.partial(loop_with, buffers=_within_flag(buffers)), body, types, init, xs)
    discharge = discharge_of([jaxpr], DischargeContext(Runs.REPEATEDLY, steps))

    def loop(given: Values, carries: Values) -> Any:
        def step(carry: Any, x: Any) -> Any:
            (value, y), carries, outputs = discharge.run(body, (carry[0], x), given, carry[1])
            return (value, carries), (y, outputs)

        (value, last), (ys, outputs) = loop_with(step, (init, carries), xs, buffers=buffers)
        return (value, ys), last, outputs

    return _discharge(discharge, [jaxpr], loop)


def _within_flag(buffers: Function | None) -> Function | None:
    return buffers and (lambda carry: buffers(carry[1]))


def _scan_until_throw(loop_with: Function, body: _Traced, types: Any, init: Any, xs: Any) -> Any:
    jaxpr, (tree, avals) = body.trace(*types), types
    first = first_flag(jaxpr)
    stoppable = functools.partial(step_until_throw, body)
    traced, out_tree = traces.trace_tree(
        stoppable, jax.tree_util.treedef_tuple([jax.tree.structure(0), *tree.children()]), (jax.typeof(first), *avals)
    )
    discharge = discharge_of([traced], while_context(traced))
    no_y = jax.tree.unflatten(out_tree, traced.out_avals)[1][1]

    def loop(given: Values, carries: Values) -> Any:
        def step(carry: Any, x: Any) -> Any:
            (goes_on, (value, y)), carries, _ = discharge.run(stoppable, (carry[0], carry[1][0], x), given, carry[1][1])
            return (goes_on, (value, carries)), y

        (_, (value, last)), ys = loop_with(
            skipping_steps(step, lambda _: jax.tree.map(compat.zeros, no_y)), (first, (init, carries)), xs
        )
        return (value, ys), last, [None] * len(last)

    return _discharge(discharge, [], loop)
