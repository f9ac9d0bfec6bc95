"""The initial values of a module that makes its own, as part of the trace of `.init`."""

import itertools
from collections.abc import Hashable

import jax

from _jax_effects import compat
from _jax_effects.discharge.dataflow import needed_for
from effects._names.scopes import PARAMS
from effects._state.declarations import init_key, is_initializing
from effects._state.locating import SlotPlace, locate

from .module import Arrays, Call, Entry
from .tracing import Program, Trace


def place_of(layer: str, entry: Entry) -> SlotPlace:
    return locate(f"{layer}/{entry.path}", PARAMS * entry.is_param)


def created_values(program: Program, layer: str, call: Call | None, entries: list[Entry]) -> Arrays:
    """Slots that are stacked alike come from one run of the module's `init`, with a key for the layer's full name."""
    runs: dict[Hashable, dict[Entry, SlotPlace]] = {}
    for entry in entries:
        if is_initializing(place := place_of(layer, entry)):
            if not place.table.saved.has(place.address.name):  # type: ignore
                program.module.check_initial(entry, place.address.name)
            on_zeros = program.module.starts_on_zeros and not entry.is_param
            runs.setdefault((place.table, *(stack for stack, _ in place.stacks), on_zeros), {})[entry] = place
    values = {}
    for (*_, on_zeros), places in runs.items():  # type: ignore
        entry, place = next(iter(places.items()))
        key = init_key(place, place.address.name.removeprefix(PARAMS * entry.is_param).removesuffix(f"/{entry.path}"))
        values |= _evaluated(program.trace_create(key, call), list(places), on_zeros=on_zeros)
    return values


def _evaluated(trace: Trace, entries: list[Entry], *, on_zeros: bool) -> Arrays:
    """Stages what `entries` need, inline, so that `.init` can leave out whatever it does not need in turn."""
    key, *data = trace.inputs
    inputs = [key, *(compat.zeros(jax.typeof(array)) if on_zeros else array for array in data)]
    wanted = {entry: trace.outputs[entry] for entry in entries}
    outvars = {entry: var for entry, var in wanted.items() if isinstance(var, compat.Var | compat.Literal)}
    part, used = needed_for(trace.jaxpr, list(outvars.values()))
    inputs = list(itertools.compress([*trace.closed_over, *inputs], used))
    if any(used[len(trace.closed_over) + 1 :]):  # it may only seem to need the data, as in a scan over it
        part, used = compat.without_dead_code(part, [True] * len(outvars))
        inputs = list(itertools.compress(inputs, used))
    return wanted | dict(zip(outvars, compat.evaluate(part, *inputs), strict=True))
