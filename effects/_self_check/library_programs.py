"""The self-checks of Equinox and Lineax. They are only made once that library has been imported."""

import functools
from typing import Any

import jax

from _jax_effects.compat import Function
from effects._state.calls import get_state

from .running import Programs, compiled, count, stored, two_lanes


def _scaled(x: Any, *_: Any) -> Any:
    return x * get_state("w")


def _closed_over(make: Function) -> Function:
    """The slots that a function reads must become leaves of the object that holds it."""
    return stored(lambda x: sum(leaf for leaf in jax.tree.leaves(make(x)) if isinstance(leaf, jax.Array)))


def equinox_programs() -> Programs:
    import equinox as eqx

    def loop(kind: Any, x: Any) -> Any:
        return eqx.internal.while_loop(lambda x: x < 3, lambda x: count(x + 1), x, max_steps=8, kind=kind)

    def scan(x: Any) -> Any:
        return eqx.internal.scan(lambda x, _: (count(x * x), None), x, None, 3, kind="checkpointed", checkpoints=1)[0]

    return {
        "while_loop": (compiled(two_lanes(functools.partial(loop, "lax"))), 2 + 4),
        "a checkpointed while_loop": (compiled(two_lanes(functools.partial(loop, "checkpointed"))), 2 + 4),
        "scan": (compiled(jax.grad(scan)), 3),
        "filter_closure_convert": (_closed_over(lambda x: eqx.filter_closure_convert(_scaled, x)), 3),
    }


def lineax_programs() -> Programs:
    import lineax as lx

    def function(x: Any) -> Any:
        return lx.FunctionLinearOperator(_scaled, jax.ShapeDtypeStruct((), x.dtype), closure_convert=False)

    def jacobian(x: Any) -> Any:
        return lx.JacobianLinearOperator(_scaled, 0 * x, closure_convert=False)

    return {
        "FunctionLinearOperator": (_closed_over(function), 3),
        "JacobianLinearOperator": (_closed_over(jacobian), 3),
    }
