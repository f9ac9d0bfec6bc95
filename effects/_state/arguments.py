"""Slots as arguments: `value_and_grad` and `lift` run a function with given values in place of the stored ones."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.requests import Address, Request, perform
from _jax_effects.discharge.capture import SubstituteReads
from _jax_effects.discharge.equations import Equation, equations_in
from _jax_effects.discharge.hoisting import hoist
from effects._names.patterns import Pattern, as_dict, check_pattern
from effects._names.scopes import relative_to, root_of
from effects._values.conversion import as_leaves
from effects._values.value_types import SlotType

from .abstract_calls import trace_on_arrays
from .calls import matching_places, names_matching
from .growing import is_inside_init
from .slot_requests import Get, Set, SlotRequest
from .slots import Options, SlotTable
from .state_types import types_of
from .updates import Update

P = ParamSpec("P")
R = TypeVar("R")


def _values_of(reads: Mapping[str, Get]) -> dict[str, Any]:
    return {name: jax.tree.unflatten(read.type.tree, perform(read)) for name, read in reads.items()}


def _trace_effects(f: Callable[..., Any], args: Values) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of a call that is not made, and the arrays among its arguments."""

    def without_result(*args: Any) -> None:
        f(*args)

    jaxpr, _, arrays = trace_on_arrays(without_result, args, {})
    return jaxpr, arrays


class _WithValues(SubstituteReads):
    """Answers the reads of some slots with the values in `slots`.

    Writing those values to the slots would be simpler, but would turn each parameter into a carry of every loop.
    """

    def __init__(self, addresses: Mapping[str, Address], slots: Mapping[str, Any]) -> None:
        super().__init__({address: jax.tree.leaves(slots[name]) for name, address in addresses.items()})

    def answer(self, request: Request, args: Values) -> Values:
        if self.handles(request):
            self.before_change(request)
        return perform(request, *args) if request.hoisted else super().answer(request, args)

    def handles(self, request: Request) -> bool:
        return request.mutates and request.address in self.values

    def before_change(self, request: Request) -> None:
        """The function changes one of the slots itself. From then on it sees the stored value."""
        values = self.values.pop(request.address)
        if isinstance(request, Update):
            perform(Set(request.address, request.type), *values)


def value_and_grad(
    f: Callable[P, R], wrt: Pattern = "params/*", has_aux: bool = False
) -> Callable[P, tuple[R, dict[str, Any]]]:
    """Like `jax.value_and_grad`, but with respect to slots. For use inside `with_state`.

    Args:
        f: A function that gives a scalar. Its other effects happen once.
        wrt: A pattern for the full names of the slots to differentiate.
        has_aux: Whether `f` gives a pair of the scalar and other values.

    Returns:
        A function with the arguments of `f`, which gives `(value, gradients)`. The gradients are a dict like
        `get_states(wrt)`.

    Raises:
        EffectError: If no slot matches, or a matching one is not floating-point.

    Example:
        >>> import effects as fx
        >>> step = fx.with_state(fx.value_and_grad(lambda: fx.get_state("params/w") ** 2))
        >>> (value, gradients), _ = step({"params/w": 3.0})
        >>> float(value), float(gradients["params/w"])
        (9.0, 6.0)
    """
    check_pattern(wrt)

    @traces.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if is_inside_init():
            _trace_effects(functools.partial(f, *args, **kwargs), ())  # to find the slots that it declares
        places = matching_places(wrt, "value_and_grad")
        if not places:
            raise refusal(f"No slot matches {wrt!r}, so there is nothing to differentiate. Check wrt=.")
        reads = {name: Get(place.address, place.type()) for name, place in places.items()}
        for name, read in reads.items():
            if not all(compat.is_inexact(aval) for aval in read.type.avals):
                raise refusal(f"'{name}' has type {read.type}, which has no gradient. Leave it out of wrt=.")

        def loss(slots: dict[str, Any]) -> Any:
            return _WithValues({name: read.address for name, read in reads.items()}, slots).run(f, *args, **kwargs)

        return jax.value_and_grad(loss, has_aux=has_aux)(_values_of(reads))

    return differentiated


class _LiftedTable(SlotTable):
    """The slots that one call of `apply` is given. It hides the stored ones, which need not even be within reach."""

    def __init__(self, slots: Mapping[str, Any]) -> None:
        super().__init__(types_of(slots), Options(only=()))
        self.root = root_of(context.current())

    def owns(self, slot: str) -> bool:
        return slot in self.types

    def cache_key(self, path: str) -> Hashable:
        return _LiftedTable, self.key_of_visible_slots(path)


class _Lifted(_WithValues):
    def handles(self, request: Request) -> bool:
        return isinstance(request, SlotRequest) and request.address in self.values and not request.is_read

    def before_change(self, request: Request) -> None:
        raise _changes_lifted(request)


def _changes_lifted(request: Request) -> EffectError:
    return refusal(
        f"A lifted function changes {request}, whose value is one of its arguments, so the change would be lost. Leave "
        "that slot out of wrt=, or return its new value."
    )


def _reads_matching(pattern: Pattern, equations: list[Equation]) -> dict[str, Get]:
    """The first read of each slot whose full name matches. The slots must not be changed."""
    current = context.current()
    roots = {item.owner: item.root for item in current.items if isinstance(item, SlotTable)}
    reads: dict[str, Get] = {}
    for request in (equation.request for equation in equations):
        if isinstance(request, Get) and not (request.is_implicit or request.starts_result):
            scope = root_of(current)[len(roots[request.address.owner]) :]
            reads.setdefault(relative_to(scope, request.address.name) or request.address.name, request)
    reads = {name: reads[name] for name in names_matching(pattern, sorted(reads))}
    lifted = {read.address for read in reads.values()}
    for equation in (equation for equation in equations if equation.request.mutates):
        if equation.request.address in lifted:
            with compat.at_source(equation.source):
                raise _changes_lifted(equation.request)
    return reads


def _checked_slots(slots: Any, types: Mapping[str, SlotType]) -> dict[str, Any]:
    slots = as_dict(slots)
    problems = {"lack": types.keys() - slots.keys(), "have the unknown": slots.keys() - types.keys()}
    if found := [f"{problem} {', '.join(map(repr, sorted(names)))}" for problem, names in problems.items() if names]:
        raise refusal(
            f"The slots passed to a lifted function {' and '.join(found)}. Pass a mapping with just the names that "
            "lift gave."
        )
    return {
        name: jax.tree.unflatten(kind.tree, as_leaves(slots[name], kind, f"'{name}'")) for name, kind in types.items()
    }


def lift(
    f: Callable[P, R], *args: Any, wrt: Pattern = "params/*"
) -> tuple[Callable[Concatenate[Mapping[str, Any], P], R], dict[str, Any]]:
    """Turns the slots that a function reads into its first argument, for code that wants weights passed in.

    Args:
        f: A function that reads slots. It is only traced here, so it has no effects.
        *args: Arguments to trace it on.
        wrt: A pattern for the full names of the slots to lift.

    Returns:
        `(apply, slots)`. `slots` has the present value of each matching slot that `f(*args)` reads.
        `apply(slots, *args)` runs `f` with such values, in the scope of this call and under the handlers of its own
        caller. It leaves the stored values alone, and has all the other effects of `f`.

    Raises:
        EffectError: Outside `with_state`, or if `f` changes a lifted slot. `apply` refuses missing, unknown and
            mis-shaped entries.

    Example:
        >>> import effects as fx
        >>> def with_double_weights(x):
        ...     apply, slots = fx.lift(lambda x: x * fx.param("w", 0.0), x)
        ...     return apply({name: 2 * value for name, value in slots.items()}, x)
        >>> float(fx.with_state(with_double_weights)({"params/w": 3.0}, 5.0)[0])
        30.0
    """
    if not callable(f):
        raise refusal(f"lift takes a function. Got {type(f).__name__}.")
    check_pattern(wrt)
    current = context.current()
    if not any(isinstance(item, SlotTable) for item in current.items):
        raise refusal("Nothing handles 'lift'. Call this code inside fx.with_state.")
    current.depend_on_scope_name()
    scope = current.path[len(root_of(current)) :]

    jaxpr, arrays = _trace_effects(f, args)
    hoist(jaxpr, [None if isinstance(array, jax.ShapeDtypeStruct) else array for array in arrays])
    reads = _reads_matching(wrt, equations_in([jaxpr]))
    types = {name: read.type for name, read in reads.items()}

    def apply(slots: Mapping[str, Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        slots, caller = _checked_slots(slots, types), context.current()
        caller.depend_on_scope_name()  # the scope below is the same whichever this is called from
        table = _LiftedTable(slots)
        handler = _Lifted({name: Address(table.owner, name) for name in slots}, slots)
        with table.copies:
            return context.Context(table.root + scope, (*caller.items, table), caller).run(
                handler.run, f, *args, **kwargs
            )

    return apply, _values_of(reads)
