"""A pure `scan` whose steps each change a few rows of their part of a stacked array, as layers do with a KV cache.

`lax.scan` would copy every part into a new stack. Here a step gives only the rows, and they are written into the old
stack afterwards, which XLA does in place.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Function, Jaxpr, Values
from _jax_effects.core import traces

#: The number of elements in one step's part from which this is worth a further trace of the step.
_LARGE_PART = 256


class _Edited(NamedTuple):
    """A value that is one of the step's `xs`, after some equations that each update their first operand."""

    value: Any
    source: int
    eqns: tuple[Eqn, ...] = ()
    #: The other operands of each equation.
    operands: tuple[Values, ...] = ()


def is_worth_trying(written: Any) -> bool:
    """`written` has the stacked arrays that the steps change. Explicit sharding could not follow their updates."""
    sizes = (math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(written))
    is_large = any(isinstance(size, int) and size >= _LARGE_PART for size in sizes)
    return is_large and not jax.sharding.get_abstract_mesh().explicit_axes


def scan_in_place(step: Function, init: Any, xs: Any, *options: Any) -> Any:
    """As `compat.scan`."""
    found: list[Any] = []

    def giving_rows(carry: Any, x: Any) -> Any:
        jaxpr, tree = traces.trace_call(step, (carry, x))
        edited = {id(leaf): _Edited(leaf, source) for source, leaf in enumerate(jax.tree.leaves(x))}
        carry, y = jax.tree.unflatten(tree, _evaluate(jaxpr, jax.tree.leaves((carry, x)), edited))
        ys, tree = jax.tree.flatten(y)
        edits = [edit if (edit := edited.get(id(y))) and _is_small(edit) else None for y in ys]
        found[:] = tree, [edit and edit._replace(value=None, operands=()) for edit in edits]  # no tracer may leak
        return carry, [y if edit is None else edit.operands for y, edit in zip(ys, edits, strict=True)]

    def stacked(y: Any, edit: _Edited | None) -> Any:
        return y if edit is None else jax.vmap(functools.partial(_apply, edit.eqns))(stacks[edit.source], y)

    stacks = jax.tree.leaves(xs)
    last, ys = compat.scan(giving_rows, init, xs, *options)
    return last, jax.tree.unflatten(found[0], map(stacked, ys, found[1]))


def _is_small(edit: _Edited) -> bool:
    sizes = [math.prod(jax.typeof(array).shape) for array in (edit.value, *jax.tree.leaves(edit.operands))]
    return isinstance(sum(sizes), int) and 2 * sum(sizes[1:]) < sizes[0]


def _apply(eqns: Sequence[Eqn], value: Any, operands: Sequence[Values]) -> Any:
    for eqn, others in zip(eqns, operands, strict=True):
        (value,) = compat.bind_equation(eqn, [value, *others])
    return value


def _evaluate(jaxpr: Jaxpr, args: Values, edited: dict[int, _Edited]) -> Values:
    """Adds to `edited`, by the ids of the values. It inlines the `jit`s that get one of those, to see into them."""

    def bind(eqn: Eqn, operands: Values) -> Values:
        if compat.can_be_inlined(eqn) and any(id(operand) in edited for operand in operands):
            return _evaluate(compat.bodies_in(eqn.params)[0], operands, edited)
        if not (compat.updates_first_operand(eqn) and (old := edited.get(id(operands[0])))):
            return compat.bind_equation(eqn, operands)
        # Without the barrier, XLA takes the part out of the stack twice, and copies it as well.
        part = old.value if old.eqns else jax.lax.optimization_barrier(old.value)
        (new,) = compat.bind_equation(eqn, [part, *operands[1:]])
        edited[id(new)] = _Edited(new, old.source, (*old.eqns, eqn), (*old.operands, operands[1:]))
        return [new]

    return compat.interpret(jaxpr, args, bind)
