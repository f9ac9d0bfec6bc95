"""Requests, the handlers that answer them, and their way outward through JAX's transformations."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Params, Trace, Values

from . import context, meshes, partial_eval, traces
from .errors import EffectError, check_options, refusal
from .flax_trial import trial_of
from .lanes import JACOBIAN_AXIS, Lanes, VmapLanes
from .tangents import Tangents
from .thread_value import ThreadValue

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, slots=True)
class Address:
    """What a request is about, such as one slot of one `with_state`."""

    owner: Hashable
    name: str
    #: The mapped calls that still have to unstack it, outermost first, as (call, axis).
    stacks: tuple[tuple[int, int], ...] = ()
    #: Scope path and name as the user gave them; None if the address does not move with the scope.
    path: str | None = dataclasses.field(default=None, compare=False)
    #: The effect's own note on how the name was spelt.
    spelling: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"'{self.name}'"


@dataclasses.dataclass(frozen=True)
class Request:
    """One use of an effect. It takes and gives flat lists of arrays, and is staged as one equation."""

    address: Address

    primitive: ClassVar[Any]
    #: Whether skipping or repeating it would change the program's meaning.
    mutates: ClassVar[bool] = False
    #: Whether a backward rule that repeats it gets the answer that the forward pass got.
    is_read: ClassVar[bool] = False
    #: Whether it must be made once, before any construct that contains it.
    hoisted: ClassVar[bool] = False
    #: False for a check that a rule, which JAX runs after the fact, need not repeat.
    is_assertion: ClassVar[bool] = False
    #: The function that handles it, for error messages.
    handled_by: ClassVar[str] = "with_state"

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.primitive = _primitive(name)

    def __str__(self) -> str:
        return str(self.address)

    def results(self) -> Sequence[Aval]:
        return ()

    def at(self, address: Address) -> Self:
        return dataclasses.replace(self, address=address)

    def in_current_scope(self, relative: str) -> "Request | None":
        """The same request made from the current scope, or None if it does nothing here."""
        return self

    def uncertain(self) -> Self:
        """A hoisted request as it is made for a body that may never run."""
        return self

    def group(self) -> Hashable:
        """Requests with equal groups share a channel."""
        return self

    def batch(self, lanes: Lanes, args: Values) -> Values:
        """Makes one request outside `lanes` for all of them."""
        return perform(self, *lanes.common(self, args))

    def must_be_common(self, axis: Hashable) -> bool:
        """Whether the operands have to be the same in all lanes of `axis`."""
        return True

    def varies_along(self, axis: Hashable) -> bool:
        """Whether the answer differs between the lanes of `axis`."""
        return False

    def differs(self) -> EffectError:
        return refusal(f"The value for {self} differs between the lanes of a vmap or shard_map.")

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        """Makes the request outside a differentiation, which only primal values may leave."""
        return perform(self, *tangents.split(args)[0])

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        """Passes what later requests will read of this one's work through `mark`, which changes no value."""

    def check_backward(self) -> None:
        """Raises if a backward rule may not make this request."""

    def staged(self, trace: Trace, args: Values) -> Values:
        path, start = self.address.path, context.current().path_at_start_of(trace)
        relative = path[len(start) :] if path is not None and path.startswith(start) else None
        params = {"request": self, "relative": relative}
        if (trial := trial_of(trace)) is None:
            return compat.stage(trace, self.primitive, args, self.results(), params, pure=False)
        if self.mutates:
            trial.changed.add(self.address)
        if self.mutates or self.hoisted:
            return ()
        return compat.stage(trace, self.primitive, args, self.results(), params | {"trial": trial}, pure=True)

    def unanswered(self) -> Values:
        raise refusal(
            f"Nothing handles {self.primitive.name} of {self}. Call this code inside fx.{self.handled_by}. If it is, "
            "the effect is in code that JAX runs later or on its own, such as a callback, or a derivative rule whose "
            "function does not have the effect: move the effect out of that code, or differentiate inside "
            f"fx.{self.handled_by}."
        )


def _primitive(name: str) -> Any:
    primitive = compat.Primitive(name)
    primitive.multiple_results = True

    def replay(trace: Trace, args: Values, _: Any, params: Params) -> Values:
        with compat.under_trace(trace):
            if "trial" in params:
                params["trial"].check(params["request"].address)
            request = request_of(params)
            return [] if request is None else list(perform(request, *args))

    primitive.def_bind_with_trace(replay)
    primitive.def_effectful_abstract_eval(lambda *_, request, **__: (request.results(), {compat.EFFECT}))

    def lower(lowering: Any, *_: Any, request: Request, relative: str | None) -> Values:
        with compat.at_source(lowering):
            return request.unanswered()

    compat.register_lowering(primitive, lower, cacheable=False)
    return primitive


def is_request(eqn: compat.Eqn) -> bool:
    return isinstance(eqn.params.get("request"), Request)


#: Set while a jaxpr is evaluated only to get its values again. Its changes have already happened.
RECOMPUTING = context.Flag("recomputing")


def request_of(params: Params) -> Request | None:
    """The request that a staged equation makes in the current scope."""
    request, relative = params["request"], params["relative"]
    if request.mutates and RECOMPUTING.is_set():
        return None
    return request if relative is None else request.in_current_scope(relative)


class Handler:
    """Sees each request that reaches its `base` trace. What it performs in turn goes to the handlers outside it."""

    #: A watcher sees requests where they are made, whatever the trace.
    sees_nested_traces: ClassVar[bool] = False

    trace: Trace = None
    mesh: Any = None
    outer: "Handler | None" = None

    def answer(self, request: Request, args: Values) -> Values:
        return perform(request, *args)

    def handles(self, request: Request) -> bool:
        """Whether a request must not get past without being answered."""
        return True

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self.trace, self.outer, self.mesh = (
            compat.current_trace(),
            current_handler.value,
            jax.sharding.get_abstract_mesh(),
        )
        try:
            return current_handler.run(self, fun, *args, **kwargs)
        finally:
            self.trace = self.outer = None


#: The innermost handler. While it is None, the patches leave JAX alone.
current_handler: ThreadValue[Handler | None] = ThreadValue(None)


class _Listeners(threading.local):
    def __init__(self) -> None:
        #: Each is told of every mutation, in the order of tracing, until it returns True.
        self.all: weakref.WeakSet[Callable[[Request], bool]] = weakref.WeakSet()


listeners = _Listeners()


def perform(request: Request, *args: Any) -> Values:
    """Sends a request outward from the current trace to whatever answers or stages it."""
    check_options(request)
    trace, handler = compat.current_trace(), current_handler.value
    if request.mutates and listeners.all:
        listeners.all -= [listener for listener in listeners.all if listener(request)]
    if handler is not None and (handler.trace is trace or handler.sees_nested_traces):
        mesh = jax.sharding.get_abstract_mesh()
        if handler.sees_nested_traces or mesh is handler.mesh or not meshes.differ_in_axis_types(mesh, handler.mesh):
            return current_handler.run(handler.outer, handler.answer, request, args)
        with jax.sharding.use_abstract_mesh(handler.mesh):
            results = current_handler.run(handler.outer, handler.answer, request, meshes.cast(args))
        return meshes.cast(results)
    if handler is not None and trace in traces.chain(handler.trace):
        # JAX is running a rule beneath the handler's transformation.
        return (
            request.unanswered()
            if handler.handles(request)
            else current_handler.run(handler.outer, perform, request, *args)
        )
    if isinstance(trace, compat.StagingTrace):
        return request.staged(trace, args)
    parent = compat.parent(trace)
    if parent is None:
        return request.unanswered()
    if isinstance(trace, compat.PartialEvalTrace) and not partial_eval.runs_program(trace):
        params = {"request": request, "relative": None}
        return compat.stage_unknown(trace, request.primitive, args, request.results(), params)
    with compat.under_trace(parent):
        if isinstance(trace, compat.DIFFERENTIATING_TRACES):
            return request.jvp(Tangents(trace), args)
        if isinstance(trace, compat.BatchTrace):
            with compat.outside_lanes(trace):
                return _across_vmap(request, VmapLanes(trace), args)
        if isinstance(trace, compat.PartialEvalTrace):
            return perform(request, *(known(request, arg) for arg in args))
        if request.mutates or args:
            raise refusal(
                f"{request.primitive.name} of {request} cannot cross {type(trace).__name__}, a transformation that "
                "this library does not know. Apply fx.with_state first and the transformation to its result."
            )
        return perform(request)


def merge_lanes(request: Request, lanes: Lanes, args: Values) -> Values:
    """Makes one request outside `lanes` for all of them."""
    is_common = request.must_be_common(lanes.name)
    if request.mutates and is_common and isinstance(lanes.size, int) and lanes.size == 0:
        return ()  # there is no lane to make it
    if not is_common and not lanes.mesh_axes.isdisjoint(compat.spmd_axes()):
        raise refusal(
            f"Each shard along {lanes.name!r} has its own effect on {request}, but vmap(spmd_axis_name=...) has "
            "given those shards different lanes. Drop spmd_axis_name, or move the effect out of the shard_map."
        )
    return request.batch(lanes, args)


def _across_vmap(request: Request, lanes: VmapLanes, args: Values) -> Values:
    if lanes.name != JACOBIAN_AXIS:
        return merge_lanes(request, lanes, args)
    if any(map(lanes.varies, args)):
        raise refusal(
            f"The value for {request} depends on a tangent under jacfwd or hessian, which compute all tangents at "
            "once. Use jax.jvp, or return the value."
        )
    return perform(request, *lanes.common(request, args))


def known(request: Request, value: Any) -> Any:
    """The value inside a tracer of partial evaluation."""
    if not isinstance(value, compat.PartialEvalTracer):
        return value
    if compat.unwrap(value) is None:
        raise refusal(
            f"The value for {request} depends on the input of a linear function that JAX transposes, such as a "
            "tangent in a custom_jvp rule, so it is never computed. Pass it on as an argument or a result instead."
        )
    return compat.unwrap(value)
