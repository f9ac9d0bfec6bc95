"""custom_jvp, custom_vjp and custom_vmap, whose rules JAX runs under other traces, and often later."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint, grad, jit, lax, vmap

import effects as fx
from tests.helpers import (
    XS,
    F,
    add,
    assert_same,
    draw,
    get,
    is_on,
    put,
    refused,
    scanned,
    seeded,
    sharded,
    tap,
    tick,
    with_backward,
)

WRAPPERS = {
    "bare": lambda f: f,
    "jit": jit,
    "checkpoint": checkpoint,
    "scan": lambda f: scanned(f, 1),
    "cond": lambda f: lambda x: lax.cond(True, f, jnp.cos, x),
}
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def with_slope(f, slope):
    custom = jax.custom_jvp(f)
    custom.defjvp(lambda xs, ts: (custom(*xs), slope(ts[0])))
    return custom


both_kinds = pytest.mark.parametrize("custom", [with_slope, with_backward])


@wrapped
@both_kinds
def test_python_without_effects_runs_as_often_as_in_plain_jax(wrap, custom):
    def f(x):
        calls = itertools.count(1)
        result = jax.value_and_grad(wrap(custom(lambda x: x * next(calls), lambda g: g * next(calls))))(x)
        return result, next(calls)

    assert fx.with_state(f)({}, F(1))[0] == f(F(1))


@both_kinds
def test_a_python_if_works_as_in_plain_jax(custom):
    if is_on("jax_custom_jvp3" if custom is with_slope else "jax_custom_vjp3"):
        pytest.skip("JAX traces the function")
    f = custom(lambda x: tick(x * get("w")) if x > 0 else x, lambda g: g * get("w"))
    assert fx.with_state(jax.value_and_grad(f))({"w": F(3), "n": 0}, F(2)) == ((6, 3), {"w": 3, "n": 1})


@wrapped
@both_kinds
@pytest.mark.parametrize("inside", [True, False])
def test_a_statistic_needs_no_stop_gradient(run, wrap, custom, inside):
    f = wrap(custom(lambda x: (put("m", 0.5 * get("m") + x), 2 * x)[1], lambda g: 3 * g))
    twice, state = lambda x: f(f(x)), {"m": F(4)}
    got = run(grad(twice), state, F(1)) if inside else grad(lambda x: run(twice, state, x), has_aux=True)(F(1))
    assert got == (9, {"m": 3.5})


@wrapped
@both_kinds
def test_derivatives_through_a_slot_are_refused(run, wrap, custom):
    reads = wrap(custom(lambda x: x * get("w"), lambda g: g * get("w")))
    writes = wrap(custom(lambda x: (put("w", x), x)[1], lambda g: g))
    state = {"w": F(3)}
    for derivative in [
        lambda: run(grad(lambda x: (put("w", x), reads(x))[1]), state, F(1)),
        lambda: run(grad(lambda x: (put("w", x), reads(F(1)))[1]), state, F(1)),
        lambda: run(grad(lambda x: writes(x) * get("w")), state, F(1)),
        lambda: grad(lambda state: run(reads, state, F(1))[0])(state),
        lambda: grad(lambda x: run(writes, state, x)[1]["w"])(F(1)),
    ]:
        with refused("'w'", "pass it in"):
            derivative()


@wrapped
@both_kinds
def test_stop_gradient_lifts_the_refusal(run, wrap, custom):
    f = wrap(custom(lambda x: x * lax.stop_gradient(get("w")), lambda g: g * get("w")))
    assert run(grad(lambda x: (put("w", 3 * x), f(x))[1]), {"w": F(0)}, F(1))[0] == 3


@wrapped
@both_kinds
def test_a_second_derivative_through_a_rules_read(run, wrap, custom):
    f = wrap(custom(lambda x: x + 0 * lax.stop_gradient(get("w")), lambda g: g * get("w")))
    assert grad(lambda state: run(grad(f), state, F(1))[0] ** 2)({"w": F(3)}) == {"w": 6}


@wrapped
def test_a_backward_rule_sees_the_forward_value_of_what_was_read_and_else_the_present_one(run, wrap):
    f = wrap(with_backward(lambda x: x * get("w"), lambda g: g * get("w") * get("clip")))
    assert run(grad(lambda x: (f(x), put("w", 100))[0]), {"w": F(3), "clip": F(2)}, F(1))[0] == 6


@wrapped
@pytest.mark.parametrize(
    "f, words",
    [
        (with_backward(lambda x: tick(x), lambda g: (put("n", 0), g)[1]), ["'n'", "backward", "add_state"]),
        (tap(lambda _: draw()), ["'rng'", "residual"]),
        (with_backward(lambda x: tick(x), lambda g: g * get("n").astype(F)), ["'n'", "residual"]),
    ],
)
def test_what_a_backward_rule_may_not_do(run, wrap, f, words):
    with refused(*words):
        run(grad(wrap(f)), seeded() | {"n": 0}, F(1))


@wrapped
def test_a_backward_rule_cannot_outlive_its_with_state(wrap):
    f, state = wrap(tap(lambda g: add("s", g))), {"s": F(0)}
    assert fx.with_state(grad(f))(state, F(1))[1] == {"s": 1}
    pull, _ = fx.with_state(lambda x: jax.vjp(f, x)[1])(state, F(1))
    outside = grad(lambda x: fx.with_state(f)(state, x)[0])
    for late in (
        pull,
        outside,
        functools.partial(fx.with_state(pull), state),
        functools.partial(fx.with_state(outside), state),
    ):
        with refused("'s'", "with_state"):
            late(F(1))


@wrapped
@pytest.mark.parametrize("lanes", [vmap, sharded])
def test_backward_rules_under_lanes(run, wrap, lanes):
    def total(f):
        return grad(lambda w: lanes(lambda x: f(w, x.sum()).reshape(x.shape))(XS).sum())

    watch, once = wrap(tap(lambda g: add("s", g))), wrap(tap(lambda g: add("s", g, shared=True)))
    assert run(total(lambda w, x: watch(w * x) * x), {"s": F(0)}, F(1)) == (30, {"s": 10})
    assert run(total(lambda w, x: once(w) * x), {"s": F(0)}, F(1)) == (10, {"s": 10})
    with refused("'s'", "summed cotangent"):
        run(total(lambda w, x: watch(w) * x), {"s": F(0)}, F(1))


def test_each_lanes_own_backward_pass_counts(run):
    assert run(vmap(grad(tap(lambda g: add("n", 1)))), {"n": 0}, XS)[1] == {"n": 4}


@wrapped
def test_a_rule_under_a_per_lane_condition_is_refused(run, wrap):
    f = wrap(tap(lambda _: add("n", 1)))
    assert run(grad(lambda x: vmap(f)(x).sum()), {"n": 0}, XS)[1] == {"n": 4}
    branch = lambda x: lax.cond(x > 2, f, jnp.sin, x)
    assert run(vmap(grad(branch)), {"n": 0}, XS)[1] == {"n": 2}
    with refused("'n'", "per-lane condition"):
        run(grad(lambda x: vmap(branch)(x).sum()), {"n": 0}, XS)


def in_rule_alone(effect):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, (effect(x), None)[1]), lambda _, g: (g,))
    return f


@wrapped
def test_an_effect_in_the_rule_alone(run, wrap):
    f = wrap(in_rule_alone(tick))
    assert run(lambda x: (f(x), grad(scanned(f))(x)), {"n": 0}, F(1))[1] == {"n": 3}
    for effect in lambda x: put("h", x), lambda x: add("h", x):
        with refused("'h'", "derivative"):
            run(grad(lambda x, effect=effect: wrap(in_rule_alone(effect))(x) * get("h")), {"h": F(0)}, F(1))


@pytest.mark.parametrize("effect", [tick, lambda x: (fx.log("x", x), x)[1]], ids=["write", "log"])
def test_an_effect_in_the_rule_alone_cannot_be_ordered_among_a_loops_own(run, effect):
    with refused("too late"):
        run(fx.with_logs(grad(scanned(lambda x: effect(in_rule_alone(effect)(x))))), {"n": 0}, F(1))


def test_a_shared_jitted_block_keeps_each_calls_scope(run):
    block = jit(jit(tap(lambda g: add("s", g))))
    f = grad(lambda x: fx.scope("a")(block)(3 * fx.scope("b")(block)(x)))
    assert run(f, {"a/s": F(0), "b/s": F(0)}, F(1))[1] == {"a/s": 1, "b/s": 3}


@wrapped
def test_static_arguments_keywords_and_symbolic_zeros(run, wrap):
    @functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
    def f(x, name, y=2.0):
        return tick(x * y, name)

    def forward(x, name, y):
        assert (x.perturbed, y.perturbed) == (True, wrap is checkpoint and is_on("jax_remat3"))
        return f(x.value, name, y.value), None

    f.defvjp(forward, lambda name, _, g: (add(name + "_back", 1), (7 * g, None))[1], symbolic_zeros=True)
    assert run(grad(wrap(lambda x: f(x, name="n"))), {"n": 0, "n_back": 0}, F(1)) == (7, {"n": 1, "n_back": 1})


@wrapped
def test_a_draw_in_a_custom_function_is_the_same_with_and_without_its_rule(run, wrap):
    noisy = jax.custom_vjp(lambda x: x * draw())
    noisy.defvjp(lambda x: (lambda u: (x * u, u))(draw()), lambda u, g: (g * u,))
    assert_same(run(vmap(grad(wrap(noisy))), seeded(), XS)[0], run(vmap(wrap(noisy)), seeded(), XS / XS)[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_custom_vmap(run, wrap):
    def custom(f):
        g = jax.custom_batching.custom_vmap(f)
        g.def_vmap(lambda size, batched, x: (10 * f(x), True))
        return wrap(g)

    scale = custom(lambda x: x * get("w"))
    assert_same(run(lambda x: (scale(x), vmap(scale)(x)), {"w": F(2)}, XS)[0], (2 * XS, 20 * XS))
    with refused("'n'", "custom_vmap"):
        run(custom(lambda x: tick(x)), {"n": 0}, XS)
    with refused("'w'", "differs"):
        run(fx.vmap(scale, state_axes={"w": 0}), {"w": XS}, XS)


def test_an_effect_in_the_rule_alone_gets_past_handlers_that_have_no_part_in_it(run):
    f = scanned(in_rule_alone(lambda _: add("n", 1)))
    loss = lambda: fx.with_logs(f)(get("params/w"))[0]
    assert run(fx.value_and_grad(loss), {"params/w": F(2), "n": 0})[1]["n"] == 3


def test_an_effect_in_the_rule_alone_is_not_repeated_by_a_recomputation(run):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (add("n", 1), (f(*xs), ts[0]))[1])
    twice = lambda wrap: run(grad(grad(wrap(lambda x: jnp.sin(f(x))))), {"n": 0}, F(1))
    if is_on("jax_remat3"):
        assert_same(twice(checkpoint), twice(lambda f: f))
    else:
        with refused("'n'", "checkpoint"):
            twice(checkpoint)


def test_jax_still_explains_arguments_that_do_not_fit():
    with pytest.raises(TypeError, match="custom_jvp-decorated function"):
        with_slope(lambda x: x, lambda t: t)(y=1.0)


BODIES = {
    "jit": lambda f: jit(f)(),
    "checkpoint": lambda f: checkpoint(f)(),
    "scan": lambda f: lax.scan(lambda c, _: (c + f(), None), F(0), length=1)[0],
    "cond": lambda f: lax.cond(get("n") >= 0, f, f),
}


@pytest.mark.parametrize("body", BODIES)
def test_a_body_may_close_over_the_differentiated_argument_of_a_custom_function(run, body):
    double = with_backward(lambda k: (add("n", 1), 2 * k)[1], lambda g: 3 * g)
    assert run(grad(lambda k: BODIES[body](lambda: double(k))), {"n": 0}, F(1)) == (3, {"n": 1})


@pytest.mark.parametrize("wrap", [lambda f: f, jit, scanned])
@pytest.mark.parametrize("name, logged_as", [("g", "a/g"), ("/g", "g")])
def test_custom_gradient_logs_to_the_with_logs_of_the_backward_pass(wrap, name, logged_as):
    @fx.scope("a")
    @jax.custom_gradient
    def watch(x):
        return x, wrap(lambda g: (fx.log(name, g), g)[1])

    _, pull = jax.vjp(watch, F(1))
    assert pull(F(2)) == (2,)
    assert fx.with_logs(pull)(F(2))[1][logged_as].tolist() == [2] * (3 if wrap is scanned else 1)
