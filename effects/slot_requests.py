"""Reading, writing and adding to a slot: what each means under lanes, derivatives and control flow."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax

from interpreters import compat, traces
from interpreters.channels import Afterwards, Channel, Passage, Runs, Site, Visit, only_in_rule
from interpreters.compat import Aval
from interpreters.errors import EffectError, refusal
from interpreters.lanes import Lanes
from interpreters.requests import Request, Values, perform
from interpreters.tangents import Tangents

from .lookup import locate
from .slot_types import SlotType, sharded_like

#: The axes whose lanes count as one: True for all.
Shared = bool | frozenset[Hashable]


def as_shared(shared: Any) -> Shared:
    if shared is True:
        return True
    try:
        return frozenset(shared if isinstance(shared, tuple) else () if shared is False else [shared])
    except TypeError:
        raise refusal(f"shared= takes True, an axis name or a tuple of names. Got {shared!r}.") from None


@dataclasses.dataclass(frozen=True, repr=False)
class SlotRequest(Request):
    type: SlotType

    def __repr__(self) -> str:
        return str(self.address)

    def group(self) -> Hashable:
        return self.address

    def relocated(self, relative: str) -> Request:
        place = locate(relative, self.address.spelling)
        found = place.type()
        if found is not self.type and found.layout() != self.type.layout():
            raise refusal(f"A function that was traced with {self} as {self.type} is used where it is {found}.")
        return (
            self
            if place.address.path == self.address.path and place.address == self.address
            else self.at(place.address)
        )

    def channel(self, sites: Sequence[Site], passage: Passage) -> Channel:
        return SlotChannel(sites, passage)

    def differs(self) -> EffectError:
        return refusal(
            f"Lanes of a vmap or shard_map share {self}, but would write different values to it, or write under a "
            "condition that differs between them. Write one common value (after lax.pmean, say), let each lane "
            "contribute with add_state, or give each lane its own value with fx.vmap(state_axes=...). For independent "
            "copies under shard_map, pass the slot in as varying (lax.pcast)."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class PerLane(SlotRequest):
    """A request that each lane makes for itself, except along the `shared` axes."""

    shared: Shared

    def must_be_common(self, axis: Hashable) -> bool:
        return self.shared is True or (isinstance(self.shared, frozenset) and axis in self.shared)

    def beyond(self, lanes: Lanes) -> "PerLane":
        """The request outside `lanes`, where their name may be bound to another axis."""
        return self if isinstance(self.shared, bool) else dataclasses.replace(self, shared=self.shared - {lanes.name})


@dataclasses.dataclass
class _Remembered:
    """The tangents of what has been written to a slot, and added to it since."""

    written: list[Any]
    added: list[tuple["Add", list[Any]]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class Get(SlotRequest, name="get_state"):
    #: Whether it is only made because a loop or branch may leave the slot as it was.
    incidental: bool = dataclasses.field(default=False, compare=False)

    remembered = True

    def results(self) -> Sequence[Aval]:
        return self.type.here()

    def differentiate(self, tangents: Tangents, args: Values) -> Values:
        memory = tangents.memory.get(self.address)
        if memory is None:
            return perform(self)
        for add, dots in memory.added:
            perform(ReadsOwnSum(add.address, add.type, add.shared))
            with tangents.arithmetic():
                rows = zip(memory.written, dots, self.type.avals, strict=True)
                memory.written = [_add_tangent(old, dot, aval) for old, dot, aval in rows]
        memory.added = []
        return [tangents.join(primal, dot) for primal, dot in zip(perform(self), memory.written, strict=True)]


def _add_tangent(old: Any, dot: Any, aval: Aval) -> Any:
    if dot is None:
        return old
    dot = lax.convert_element_type(dot, aval.dtype)
    return dot if old is None else old + dot


def _rewrite(request: SlotRequest, mark: Callable[[Any], Any]) -> None:
    if any(jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact) for aval in request.type.avals):
        perform(Set(request.address, request.type), *map(mark, perform(Get(request.address, request.type, True))))


@dataclasses.dataclass(frozen=True, repr=False)
class Set(SlotRequest, name="set_state"):
    mutates = True
    taint = _rewrite

    def differentiate(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        tangents.memory[self.address] = _Remembered(dots)
        return ()

    def check_backward(self) -> None:
        raise refusal(
            f"A backward rule writes {self}, but backward rules have no place in the program's order. Use add_state "
            "or log there; draw random keys in the forward rule and pass them as residuals."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Add(PerLane, name="add_state"):
    """Its operands have the type of the slot's sums."""

    mutates = True

    def across(self, lanes: Lanes, args: Values) -> Values:
        deltas = lanes.common(self, args) if self.must_be_common(lanes.name) else map(lanes.total, args)
        return perform(self.beyond(lanes), *deltas)

    def differs(self) -> EffectError:
        return refusal(
            f"The addition to {self} is declared shared=, but its delta, or the condition that it is under, differs "
            "along a shared axis. Apply lax.pmean to the delta, or drop shared= to let every lane add its own."
        )

    def differentiate(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        if any(dot is not None for dot in dots):
            tangents.memory.setdefault(self.address, _Remembered([None] * len(dots))).added.append((self, dots))
        return ()

    def taint(self, mark: Callable[[Any], Any]) -> None:
        if any(jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact) for aval in self.type.avals):
            nothing = [mark(compat.zeros(aval)) for aval in self.type.of_sums().here()]
            perform(dataclasses.replace(self, shared=frozenset()), *nothing)


@dataclasses.dataclass(frozen=True, repr=False)
class ReadsOwnSum(PerLane, name="assert_no_lanes"):
    """Says that a read has been given one lane's additions alone, which is only right if there are no others."""

    def group(self) -> Hashable:
        return self

    def channel(self, sites: Sequence[Site], passage: Passage) -> Channel:
        return Afterwards(sites, passage)

    def across(self, lanes: Lanes, args: Values) -> Values:
        if not self.must_be_common(lanes.name):
            raise refusal(
                f"{self} is added to and read inside a jit, loop, branch or derivative that is under a vmap or "
                "shard_map, where the read cannot see the other lanes' additions. Read it outside that body, or "
                "write the sum yourself with set_state and lax.psum."
            )
        return perform(self.beyond(lanes))


class Cell:
    """A slot's value, and the sums that have been added since it was last written."""

    def __init__(self, value: Values | None, sums: dict[Shared, Values]) -> None:
        self.value, self.sums = value, sums

    def read(self) -> Values:
        assert self.value is not None
        if not self.sums:
            return self.value
        totals = [sum(deltas[1:], start=deltas[0]) for deltas in zip(*self.sums.values(), strict=True)]
        pairs = zip(self.value, totals, strict=True)
        return [(old.astype(total.dtype) + total).astype(old.dtype) for old, total in pairs]

    def write(self, value: Values) -> None:
        self.value, self.sums = value, {}

    def add(self, shared: Shared, deltas: Values) -> None:
        old = self.sums.get(shared)
        self.sums[shared] = deltas if old is None else [a + b for a, b in zip(old, deltas, strict=True)]


class SlotChannel(Channel):
    """A slot that is only read is an input, and one that is written a carry. Additions leave as their sum."""

    request: SlotRequest

    def __init__(self, sites: Sequence[Site], passage: Passage) -> None:
        super().__init__(sites, passage)
        self.reads = [site for site in sites if isinstance(site.request, Get)]
        self.writes = [site for site in sites if isinstance(site.request, Set)]
        self.adds = {site.request.shared: site for site in reversed(sites) if isinstance(site.request, Add)}
        self.observed = self._observed_additions() if self.reads and self.adds else []
        starts_with_write = bool(self.writes) and sites[0] is self.writes[0] and passage.runs is Runs.ONCE
        self.needs_value = bool(self.reads or self.writes) and not starts_with_write

    def _observed_additions(self) -> list[Shared]:
        """The kinds of addition that some read can follow."""
        if self.passage.runs is Runs.REPEATEDLY:
            return list(self.adds)
        observed, pending, body = {}, {}, 0
        for site in self.sites:
            if site.body != body or isinstance(site.request, Set):
                pending, body = {}, site.body
            if isinstance(site.request, Add):
                pending[site.request.shared] = None
            elif isinstance(site.request, Get):
                observed |= pending
        return list(observed)

    def initial(self) -> Values:
        wanted = any(isinstance(site.request, Get) and not site.request.incidental for site in self.reads)
        return self.perform((self.reads or self.writes)[0], Get(self.request.address, self.request.type, not wanted))

    def enter(self) -> tuple[Any, Any]:
        value = list(self.initial()) if self.needs_value else None
        if self.passage.once:
            return value, None
        return (None, self.packed(Cell(value, {}))) if self.writes else (value, self.packed(Cell(None, {})))

    def packed(self, cell: Cell) -> Any:
        """What leaves a body, with the same types whichever requests have been made."""
        sums = [
            list(cell.sums.get(shared) or map(compat.zeros, self.request.type.of_sums().here())) for shared in self.adds
        ]
        value = list(cell.value) if self.writes and cell.value is not None else None
        if self.passage.once:
            return value, sums
        return traces.vary(value, self.axes_of(self.writes)), traces.vary(sums, self.axes_of_sums())

    def axes_of(self, sites: Sequence[Site]) -> frozenset[Hashable]:
        avals = [*self.request.type.avals, *(aval for site in sites for aval in site.avals)]
        return frozenset().union(*map(compat.varying_axes, avals))

    def axes_of_sums(self) -> frozenset[Hashable]:
        return self.passage.diverges | self.axes_of([site for site in self.sites if isinstance(site.request, Add)])

    def visit(self, given: Any, carry: Any, body: int) -> Visit:
        if self.passage.once:
            return _SlotVisit(self, Cell(given, {}))
        return _SlotVisit(self, Cell(carry[0] if self.writes else given, dict(zip(self.adds, carry[1], strict=True))))

    def leave(self, carry: Any, output: Any) -> None:
        value, sums = output if self.passage.once else carry
        address, kind = self.request.address, self.request.type
        if any(
            [leaf.shape for leaf in leaves] != [aval.shape for aval in kind.avals]
            for leaves in filter(None, [value, *sums])
        ):
            raise only_in_rule(self.request)  # JAX batches a rule's results without comparing them with its function's
        for shared in self.observed:
            self.perform(self.reads[-1], ReadsOwnSum(address, kind, shared))
        if self.writes:
            self.write(sharded_like(traces.vary(value, self.passage.diverges), kind))
        for site, deltas in zip(self.adds.values(), sums, strict=True):
            self.perform(site, site.request, *deltas)

    def write(self, value: Values) -> None:
        alike = len({type(site.request) for site in self.writes}) == 1
        request = self.writes[0].request if alike else Set(self.request.address, self.request.type)
        self.perform(self.writes[0], request, *value)

    def conflicts(self, request: Request) -> bool:
        commutes = isinstance(request, Add) and not (self.reads or self.writes)
        return not commutes and super().conflicts(request)


class _SlotVisit(Visit):
    def __init__(self, channel: SlotChannel, cell: Cell) -> None:
        self.channel, self.cell = channel, cell

    def may_read(self) -> bool:
        """A derivative rule must not see additions where its function does not."""
        return self.channel.passage.runs is not Runs.OR_RULE or set(self.cell.sums) <= set(self.channel.observed)

    def answer(self, request: Request, args: Values) -> Values:
        channel, cell = self.channel, self.cell
        if isinstance(request, Get) and cell.value is not None and self.may_read():
            values = cell.read()
            pairs = zip(values, request.type.avals, strict=True)
            if any(compat.varying_axes(jax.typeof(value)) - compat.varying_axes(aval) for value, aval in pairs):
                raise request.differs()
            return values
        if isinstance(request, Set) and channel.writes:
            cell.write(args)
        elif isinstance(request, Add) and request.shared in channel.adds:
            cell.add(request.shared, sharded_like(args, request.type))
        else:
            raise only_in_rule(request)
        return ()

    def close(self) -> tuple[Any, Any]:
        packed = self.channel.packed(self.cell)
        return (None, packed) if self.channel.passage.once else (packed, None)
