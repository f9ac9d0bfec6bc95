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
from .errors import EffectError, refusal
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
    #: The `fx.vmap` and `fx.scan` calls between the request and its handler that map over this slot, outermost first.
    #: Each is a pair of the call's number and the axis.
    stacks: tuple[tuple[int, int], ...] = ()
    #: The scope's path followed by the name. None if the address is the same from every scope.
    path: str | None = dataclasses.field(default=None, compare=False)
    #: What the effect needs, besides the path, to look the name up again in another scope.
    spelling: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"'{self.name}'"


@dataclasses.dataclass(frozen=True)
class Request:
    """One use of an effect. It takes and gives flat lists of arrays, and is staged as one equation.

    An effect defines subclasses. `class Get(Request, name="get_state")` makes the primitive that stands for it in a
    jaxpr. `batch` and `jvp` are its rules under `vmap` and differentiation.
    """

    address: Address

    primitive: ClassVar[Any]
    #: Whether skipping or repeating it would change the program's meaning.
    mutates: ClassVar[bool] = False
    #: Whether it reads a value. A backward rule that repeats a read gets the answer that the forward pass got.
    is_read: ClassVar[bool] = False
    #: Whether it is taken out of every construct around it and made once beforehand, as an `init` is.
    hoisted: ClassVar[bool] = False
    #: Whether it only checks something. Code that JAX runs after the fact skips it.
    is_assertion: ClassVar[bool] = False
    #: The function that handles it, for error messages.
    handled_by: ClassVar[str] = "with_state"

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.primitive = _primitive(name)

    def __str__(self) -> str:
        return str(self.address)

    def results(self) -> Sequence[Aval]:
        """The types of what it gives."""
        return ()

    def at(self, address: Address) -> Self:
        """The same request for another address."""
        return dataclasses.replace(self, address=address)

    def in_current_scope(self, relative: str) -> "Request | None":
        """The same request made from the current scope, or None if it does nothing here."""
        return self

    def uncertain(self) -> Self:
        """For a hoisted request: the request as it is made on behalf of a body that may never run."""
        return self

    def group(self) -> Hashable:
        """Within one construct, requests with equal groups are served by one discharge rule."""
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
        """The refusal for operands that differ between lanes when they must not."""
        return refusal(f"The value for {self} differs between the lanes of a vmap or shard_map.")

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        """Makes the request outside a differentiation, which only primal values may leave."""
        return perform(self, *tangents.split(args)[0])

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        """Passes the value that this request has changed through `mark`, an identity with a special derivative."""

    def check_in_custom_function(self) -> None:
        """Raises if this request may not leave a custom function or any of its rules."""

    def check_backward(self, *, touched: bool) -> None:
        """Raises if a backward rule may not make this request. `touched` says if its forward pass used the address."""

    def staged(self, trace: Trace, args: Values) -> Values:
        """Appends this request to the jaxpr that `trace` is building.

        The name is recorded relative to the scope in which the trace began, so that another scope can reuse the jaxpr.
        """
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
        """What happens when no handler takes the request."""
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
    """Answers the requests that reach the trace under which it was run.

    What `answer` performs in turn goes to the handlers outside this one, so a request is passed on by performing it.
    """

    #: Whether it sees each request where it is made, before any transformation inside the handler has.
    sees_nested_traces: ClassVar[bool] = False

    trace: Trace = None
    mesh: Any = None
    outer: "Handler | None" = None

    def answer(self, request: Request, args: Values) -> Values:
        return perform(request, *args)

    def handles(self, request: Request) -> bool:
        """Whether `request` is this handler's business. It is then refused if it comes from beneath the handler's
        trace.
        """
        return True

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Calls `fun` with this as the innermost handler."""
        self.trace, self.outer, self.mesh = (
            compat.current_trace(),
            current_handler.value,
            jax.sharding.get_abstract_mesh(),
        )
        try:  # as in `ThreadValue.run`, which would add a frame to the stack that JAX records for each equation
            current_handler.value = self
            result = fun(*args, **kwargs)
            current_handler.value = self.outer
            return result
        except BaseException:
            current_handler.value = self.outer
            raise
        finally:
            self.trace = self.outer = None


#: The innermost handler. While it is None, the patches leave JAX alone.
current_handler: ThreadValue[Handler | None] = ThreadValue(None)


class _Listeners(threading.local):
    """Objects that have to know when something they have read is changed."""

    def __init__(self) -> None:
        #: Each is told of every mutation, in the order of tracing, until it returns True.
        self.all: weakref.WeakSet[Callable[[Request], bool]] = weakref.WeakSet()


listeners = _Listeners()
#: Each sees every request first, and may refuse it. There are none, unless a library is of an untested version.
vetoes: dict[str, Callable[[Request], None]] = {}


def perform(request: Request, *args: Any) -> Values:
    """Sends a request outward from the current trace to whatever answers or stages it."""
    for veto in list(vetoes.values()) if vetoes else ():
        veto(request)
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
        # JAX is running a rule outside the transformation that the handler is inside, so the handler cannot answer.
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
    """The value inside a tracer of partial evaluation, which must be one that has been computed."""
    if not isinstance(value, compat.PartialEvalTracer):
        return value
    if compat.unwrap(value) is None:
        raise refusal(
            f"The value for {request} depends on the input of a linear function that JAX transposes, such as a "
            "tangent in a custom_jvp rule, so it is never computed. Pass it on as an argument or a result instead."
        )
    return compat.unwrap(value)
