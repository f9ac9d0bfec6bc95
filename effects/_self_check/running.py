"""Runs the programs of a self-check, and has the parts that they share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Function
from _jax_effects.core.errors import EffectError
from effects._state.calls import add_state, get_state, set_state
from effects._state.stateful import with_state

REFUSED = "refused"
#: By name: a function of the number 1, and the value that it leaves in the slot "n", which starts at 0.
Programs = dict[str, tuple[Function, float | str]]


def count(x: Any) -> Any:
    add_state("n", 1.0)
    return x


def write(x: Any) -> Any:
    set_state("n", get_state("n") + 1)
    return x


def stored(f: Function) -> Function:
    """For a program whose answer is its result."""
    return lambda x: set_state("n", np.float32(0) + f(x))


def two_lanes(f: Function) -> Function:
    return lambda x: jax.vmap(f)(x * np.array([1, -1], "float32")).sum()


def compiled(f: Function) -> Function:
    """One compilation is quicker than one for each operation. The state stays outside the `jit`."""
    return lambda x: set_state("n", jax.jit(with_state(f))(_state(), x)[1]["n"])


def _state() -> dict[str, Any]:
    return {"n": np.float32(0), "a/n": np.float32(0), "w": np.float32(3)}


def outcome_of(program: Function) -> float | str:
    try:
        with compat.default_options():
            return float(with_state(program)(_state(), np.float32(1))[1]["n"])
    except EffectError:
        return REFUSED
    except Exception as error:
        return repr(error)


def first_failure(make_programs: Callable[[], Programs]) -> str | None:
    for name, (program, expected) in make_programs().items():
        if (found := outcome_of(program)) != expected:
            return f"its internals have changed (the check of {name} gave {found}, not {expected})"
    return None
