"""Runs a body one stretch at a time, where a stretch is what lies between two throws."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Jaxpr, Values
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import perform

from .across_lanes import in_any_lane
from .skipping import all_equations, run_if
from .throws import IsRunning, Throw, throw_of, throws_in


class Exit(NamedTuple):
    """One throw of a body. No lane has more than one that `is_taken`."""

    request: Throw
    is_taken: Any
    value: Values
    source: Any

    def throw_again(self, place: int | None = None) -> None:
        with compat.at_source(self.source):
            perform(dataclasses.replace(self.request, place=place), self.is_taken, *self.value)


class Exits:
    """The throws of one run of a body, so far."""

    def __init__(self, *, stop_other_shards: bool) -> None:
        self.all: list[Exit] = []
        self._stop_other_shards = stop_other_shards
        #: What `goes_on` last gave, and the exits since then.
        self._goes_on: Any = np.True_
        self._recent: list[Exit] = []
        self._none_taken: Any = np.True_

    def add(self, request: Throw, when: Any, value: Values, source: Any) -> None:
        is_taken = _both(self._none_taken, when)
        self._none_taken = _both(self._none_taken, lax.bitwise_not(when))
        self.all.append(Exit(request, is_taken, value, source))
        self._recent.append(self.all[-1])

    def goes_on(self) -> Any:
        """Whether no throw has stopped this lane, neither its own nor that of another lane inside the same `catch`."""
        for (address, shards), group in itertools.groupby(
            self._recent, lambda x: (x.request.address, x.request.shards)
        ):
            exits, shards = list(group), shards if self._stop_other_shards else frozenset()
            with compat.at_source(exits[0].source):
                (is_running,) = perform(IsRunning(address, shards))
                is_taken = functools.reduce(lax.bitwise_or, [exit.is_taken for exit in exits])
                stops = in_any_lane(lax.bitwise_and(is_taken, is_running), address)
                stops = lax.pmax(stops.astype(np.int32), tuple(sorted(shards, key=str))) > 0 if shards else stops
                self._goes_on = _both(self._goes_on, lax.bitwise_and(is_running, lax.bitwise_not(stops)))
        self._recent, self._none_taken = [], self._goes_on
        return self._goes_on

    def throw_last(self) -> None:
        """Makes the throws again, as the last requests of a rewritten body."""
        for place, exit in enumerate(self.all):
            exit.throw_again(place)


def _both(known: Any, flag: Any) -> Any:
    return flag if known is np.True_ else lax.bitwise_and(known, flag)


class _Stretch(NamedTuple):
    """Some equations as a jaxpr, and the throw that follows them, if any."""

    jaxpr: Jaxpr
    throw: Eqn | None


def _variables(atoms: Values) -> dict[Any, None]:
    return dict.fromkeys(atom for atom in atoms if isinstance(atom, compat.Var))


def _stretches(body: Jaxpr) -> list[_Stretch]:
    """Each gives just the values that are used after it."""
    ends = [index for index, eqn in enumerate(body.eqns) if throw_of(eqn)]
    used_later, found = _variables(body.jaxpr.outvars), []
    for start, end in reversed(list(itertools.pairwise([-1, *ends, len(body.eqns)]))):
        eqns, throw = body.eqns[start + 1 : end], body.eqns[end] if end < len(body.eqns) else None
        used_later |= _variables(throw.invars if throw else ())
        made = _variables([var for eqn in eqns for var in eqn.outvars])
        inputs = {var: None for eqn in eqns for var in _variables(eqn.invars) if var not in made}
        outputs = [var for var in made if var in used_later]
        found.append(_Stretch(compat.with_equations(body, eqns, list(inputs), outputs, {}), throw))
        used_later |= inputs
    return found[::-1]


def until_throw(
    body: Jaxpr, args: Values, *, carry: Values | None = None, stop_other_shards: bool = True
) -> tuple[Values, Exits]:
    """Evaluates `body` up to the first throw that happens. Results that are not reached are zeros.

    A loop passes its `carry`, which stands in for the first results. Equinox needs that to recompute earlier steps.
    """
    body, exits = compat.closed(body), Exits(stop_other_shards=stop_other_shards)
    values = dict(zip([*body.jaxpr.constvars, *body.jaxpr.invars], [*body.consts, *args], strict=True))
    pairs = zip(body.jaxpr.outvars, carry or (), strict=False)
    unreached = {var: old for var, old in pairs if isinstance(var, compat.Var) and compat.same_type(var.aval, old)}

    def read(atom: Any) -> Any:
        return values[atom] if isinstance(atom, compat.Var) else atom.val

    for stretch, throw in _stretches(body):
        inputs, outvars = list(map(read, stretch.jaxpr.invars)), stretch.jaxpr.outvars
        if stretch.eqns and exits.all:
            _check_no_refs(outvars, exits.all[-1])
            otherwise = list(map(unreached.get, outvars))
            results = run_if(exits.goes_on(), stretch, inputs, otherwise, in_loop=carry is not None)
        else:
            results = compat.evaluate(stretch, *inputs)
        values.update(zip(outvars, results, strict=True))
        if throw:
            when, *value = map(read, throw.invars)
            exits.add(throw.params["request"], jnp.asarray(when), value, throw.source_info)
    return list(map(read, body.jaxpr.outvars)), exits


def _check_no_refs(outvars: Values, before: Exit) -> None:
    if any(compat.is_ref(var.aval) for var in outvars):
        with compat.at_source(before.source):
            raise refusal(
                f"A Ref is made after the throw of {before.request} and used after a later one, but a branch cannot "
                "return a Ref. Make it before the first throw."
            )


def with_throws_last(body: Jaxpr, *, stop_other_shards: bool = True) -> Jaxpr:
    """`body` as a construct can discharge it: nothing follows its throws."""
    return _with_throws_last(body, stop_other_shards) if throws_in(body) else body


@compat.cached_per_jaxpr
def _with_throws_last(body: Jaxpr, stop_other_shards: bool) -> Jaxpr:
    def rewritten(*args: Any) -> Values:
        results, exits = until_throw(body, args, stop_other_shards=stop_other_shards)
        exits.throw_last()
        return results

    with jax.disable_jit(False):
        return compat.trace_flat(rewritten, compat.closed(body).in_avals)


def shards_left_by(body: Jaxpr) -> frozenset[Hashable]:
    """The mesh axes that a throw in `body` leaves."""
    return frozenset().union(*(eqn.params["request"].shards for eqn in throws_in(body)))


def shards_that_stop_alone(*bodies: Jaxpr) -> frozenset[Hashable]:
    """The mesh axes along which a throw may stop some shards and not others."""
    throws = (eqn for body in bodies for eqn in throws_in(body))
    return frozenset().union(
        *(compat.varying_axes(eqn.invars[0].aval) - eqn.params["request"].shards for eqn in throws)
    )


def could_be_noticed_after_throw(body: Jaxpr) -> bool:
    """Whether it would show if a lane ran on to the end of `body` after another had thrown."""
    later = (stretch.jaxpr for stretch in _stretches(compat.closed(body))[1:])
    return any(stretch.effects or _may_hang_or_fail(stretch) for stretch in later)


def _may_hang_or_fail(jaxpr: Jaxpr) -> bool:
    """On the leftover values of a lane that has stopped."""
    return any(eqn.primitive.name == "while" or compat.may_run_python(eqn) for eqn in all_equations(jaxpr))
