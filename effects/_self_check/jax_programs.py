"""The self-check of JAX."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import grad, jit, lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning

from _jax_effects import compat
from _jax_effects.compat import Function
from effects._names.scopes import scope
from effects._operations import handle, operation
from effects._state.calls import get_state, set_state
from effects._state.stateful import with_state
from effects._store.store import Store

from .running import REFUSED, Programs, compiled, count, stored, two_lanes, write

_SCALAR = jax.ShapeDtypeStruct((), np.float32)


def jax_programs() -> Programs:
    return _constructs() | _custom_functions() | _later_python() | _closures() | _caches()


def _same(x: Any) -> Any:
    return x


def _scanned(f: Function) -> Function:
    return lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=3)[0]


def _if_positive(f: Function) -> Function:
    return lambda x: lax.cond(x > 0, f, _same, x)


def _until_large(f: Function) -> Function:
    return lambda x: lax.while_loop(lambda x: x < 3, lambda x: f(x + 1), x)


def _forward_derivative(f: Function) -> Function:
    return lambda x: jax.jvp(f, (x,), (x,))[1]


def _with_jvp(fun: Function, forward: Function, slope: Function = _same) -> Function:
    custom = jax.custom_jvp(lambda x: fun(x))
    custom.defjvp(lambda xs, dots: (forward(*xs), slope(*dots)))
    return custom


def _with_vjp(fun: Function, forward: Function, backward: Function, **options: Any) -> Function:
    custom = jax.custom_vjp(lambda x: fun(x))
    custom.defvjp(lambda x: (forward(x), None), lambda _, cotangent: (backward(cotangent),), **options)
    return custom


def _constructs() -> Programs:
    shared, mesh = jit(count), jax.sharding.Mesh(jax.local_devices()[:1], ("shards",))

    def through_a_slot(x: Any) -> Any:
        set_state("w", 3 * x)
        return jit(lambda: get_state("w"))()

    def stepping_out(x: Any) -> Any:
        with compat.eval_context():
            return count(x)

    return {
        "bind": (compiled(grad(_scanned(jax.checkpoint(write)))), 3),
        "bind of shard_map": (compiled(jax.shard_map(count, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())), 1),
        **({"bind of calls": (functools.partial(compat.bind_call, write), REFUSED)} if compat.BIND_CALLS else {}),
        "the vmap of jacfwd": (compiled(lambda x: jax.jacfwd(count)(jnp.stack([x, x]))), 1),
        "linear_transpose": (compiled(lambda x: jax.linear_transpose(count, x)), 1),
        "eval_context": (_scanned(stepping_out), REFUSED),
        "jit under two scopes": (compiled(lambda x: scope("a")(shared)(shared(x))), 1),
        "linearize of while_loop": (compiled(lambda x: jax.linearize(_until_large(count), x)[0]), 2),
        "vmap of cond": (compiled(two_lanes(_if_positive(count))), 1),
        "a write under a per-lane condition": (compiled(two_lanes(_if_positive(write))), REFUSED),
        "a derivative through a slot": (compiled(stored(grad(through_a_slot))), 3),
        "reduce": (compiled(lambda x: lax.reduce(x[None], x, lambda a, b: count(a + b), (0,))), REFUSED),
    }


def _custom_functions() -> Programs:
    in_jvp, in_backward = _with_jvp(_same, count), _with_vjp(_same, _same, count)
    mapped = jax.custom_batching.custom_vmap(_same)
    mapped.def_vmap(lambda size, is_batched, xs: (count(xs), True))

    def outliving(x: Any) -> Any:
        state = {"n": x}
        pullback = with_state(lambda: jax.vjp(in_backward, x)[1])(state)[0]
        return with_state(pullback)(state, x)

    doubled: Function = _with_jvp(_same, lambda x: doubled(x), lambda dot: 2 * dot)
    second_derivative = grad(grad(_scanned(lambda x: x * doubled(x))))

    return {
        "custom_jvp": (compiled(grad(_scanned(_with_jvp(count, count)))), 3),
        "custom_vjp": (compiled(grad(_scanned(_with_vjp(count, count, count)))), 6),
        "custom_vmap": (compiled(two_lanes(mapped)), REFUSED),
        "bind of custom_jvp": (compiled(_forward_derivative(two_lanes(_if_positive(in_jvp)))), REFUSED),
        "bind of custom_vjp": (compiled(grad(two_lanes(_if_positive(in_backward)))), REFUSED),
        "batching of cond": (compiled(grad(two_lanes(_if_positive(in_backward)))), REFUSED),
        "batching of while_loop": (compiled(_forward_derivative(two_lanes(_until_large(in_jvp)))), REFUSED),
        "batching of hijax rules": (compiled(stored(_tags_in_rule)), 1),
        "partial evaluation": (compiled(lambda x: jax.linearize(jit(in_jvp), x)[0]), 1),
        "linearize_from_jvp": (compiled(lambda x: jax.linearize(jit(in_jvp), x)[0]), 1),
        "hoisting out of a scan": (compiled(stored(second_derivative)), 468),
        "linearize": (compiled(outliving), REFUSED),
        "the backward pass": (compiled(outliving), REFUSED),
        "a forward rule alone": (compiled(grad(_scanned(_with_vjp(_same, count, _same)))), 3),
        "a backward rule of all lanes": (
            compiled(grad(lambda w: two_lanes(lambda x: x * in_backward(w))(1.0))),
            REFUSED,
        ),
    }


def _tags_in_rule(x: Any) -> int:
    """A throw tags the lanes that it stops, and a rule that JAX batches later has to see that."""
    has_option = "generic_batching" in inspect.signature(jax.custom_vjp.defvjp).parameters
    seen, as_hijax = [], {"generic_batching": True} if has_option else {}

    def forward(x: Any) -> Any:
        seen.extend(compat.tags_of(compat.current_trace().axis_data))
        return x

    def tagged(x: Any) -> Any:
        compat.tag_lanes(compat.current_trace(), "stopped")
        return _with_vjp(_same, forward, _same, **as_hijax)(x)

    grad(two_lanes(tagged))(x)
    return len(seen)


def _later_python() -> Programs:
    """Python that JAX keeps and runs after a handler's block has ended must still see its clauses."""
    factor = operation(lambda: np.float32(1))
    times_five = handle({factor: lambda: np.float32(5)})

    def scaled(*args: Any) -> Any:
        return args[-1] * factor()

    def called_back(callback: Function, *result: Any) -> Function:
        seen = []

        def note() -> Any:
            seen.append(factor())
            return seen[0]

        def program(_: Any) -> Any:
            jax.block_until_ready(jit(times_five(lambda: callback(note, *result)))())
            jax.effects_barrier()
            return seen[0]

        return stored(program)

    def partitioned(x: Any) -> Any:
        custom = custom_partitioning(_same)
        custom.def_partition(lambda *_: (None, scaled, None, None), sharding_rule="->")
        return jax.make_jaxpr(times_five(custom))(x).eqns[0].params["partition"]()[1](x)

    def transposed(x: Any) -> Any:
        return jax.custom_derivatives.linear_call(lambda _, x: x, scaled, (), x)

    def hijax(x: Any) -> Any:
        return compat.hijax_identity(jax.typeof(x), backward=scaled)(x)

    foreign = compat.Primitive("self_check")
    foreign.def_impl(_same)
    foreign.def_abstract_eval(_same)
    compat.register_linear(foreign, lambda cotangent, _: [count(cotangent)])
    return {
        "pure_callback": (called_back(jax.pure_callback, _SCALAR), 5),
        "io_callback": (called_back(io_callback, _SCALAR), 5),
        "debug.callback": (called_back(jax.debug.callback), 5),
        "custom_partitioning": (stored(partitioned), 5),
        "linear_call": (compiled(stored(grad(times_five(transposed)))), 5),
        "hijax": (compiled(stored(grad(times_five(hijax)))), 5),
        "transpose rules": (grad(foreign.bind), REFUSED),
    }


def _closures() -> Programs:
    """A function that JAX traces to find its closure closes over the slots that it reads."""

    def scaled(x: Any) -> Any:
        return x * get_state("w")

    def converted(w: Any) -> Any:
        set_state("w", w)
        return sum(jax.closure_convert(lambda x: scaled(x), 1.0)[1]) * 1.0

    def root(w: Any) -> Any:
        set_state("w", w)
        return lax.custom_root(lambda x: scaled(x) - 2, 2 * w, lambda f, x: x, lambda g, y: y / g(1.0))

    def declared_in_trace(x: Any) -> Any:
        return with_state(lambda: jax.eval_shape(lambda: get_state("m", init=2.0))).init(None)["m"]

    return {
        "make_jaxpr": (stored(lambda x: sum(jax.make_jaxpr(scaled)(x).consts)), 3),
        "closure_convert": (compiled(stored(grad(converted))), 1),
        "custom_root": (compiled(stored(grad(root))), -2),
        "tracing without running": (stored(declared_in_trace), 2),
    }


def _caches() -> Programs:
    """No trace may be reused once what it has seen has changed."""

    def after_change(make: Function, x: Any) -> Any:
        store = Store({"w": np.float32(1)})
        f = make(lambda x: x * store["w"], x)
        f(x)
        store["w"] = np.float32(2)
        return f(x)

    def reading(make: Function) -> Function:
        return stored(functools.partial(after_change, make))

    def around_cached_checkpoint(f: Function, x: Any) -> Function:
        (inner := jax.checkpoint(f))(x)
        return jit(lambda x: inner(x))

    def under_new_handler(x: Any) -> Any:
        factor = operation(lambda: 1)
        inner = jit(lambda x: x * factor())
        outer = jit(lambda x: inner(x))
        jit(lambda x: inner(x)).trace(x)
        outer.trace(x)
        return handle({factor: lambda: 5})(outer)(x)

    def after_clearing(x: Any) -> Any:
        factors, unused = [1], handle({operation(_same): _same})
        f: Any = jit(lambda x: x * factors[-1])
        f.trace(x)
        factors.append(2)
        f.clear_cache()
        return unused(f)(x)

    return {
        "running of jit": (jit(count), 1),
        "tracing of jit": (stored(under_new_handler), 5),
        "tracing of bodies": (reading(lambda f, x: jit(f)), 2),
        "tracing of checkpoint": (reading(around_cached_checkpoint), 2),
        "lower": (reading(lambda f, x: jit(f).lower(x).compile()), REFUSED),
        "compile": (reading(lambda f, x: jit(f).lower(x).compile()), REFUSED),
        "clear_cache": (stored(after_clearing), 2),
    }
