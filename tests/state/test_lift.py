import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, add, assert_same, get, put, refused, scanned, sharded


def weight(x):
    return x * fx.param("w", F(2))


def doubled(slots):
    return jax.tree.map(lambda value: 2 * value, slots)


def with_doubled(f, x, **options):
    apply, slots = fx.lift(f, x, **options)
    return apply(doubled(slots), x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, lambda f: scanned(f, 1)])
def test_only_apply_has_effects_and_the_stored_values_stay(run, wrap):
    def f(x):
        add("calls", 1)
        fx.log("x", x)
        return weight(x) + get("shift")

    state = {"params/s/w": F(3), "params/s/unread": F(1), "s/shift": F(1), "s/calls": 0}
    (y, logs), new = run(fx.with_logs(fx.scope("s")(lambda x: with_doubled(wrap(f), x))), state, F(10))
    assert (y, logs["s/x"].tolist(), new) == (61, [10], state | {"s/calls": 1})


def test_apply_keeps_its_scope_and_takes_its_callers_handlers(run):
    def f(x):
        apply, slots = fx.scope("a")(fx.lift)(lambda x: weight(x) + get("shift"), x)
        block = jax.jit(apply)
        negated = fx.handle({fx.param: lambda *args: -fx.param(*args)})(block)
        return fx.scope("a")(block)(slots, x), fx.scope("b")(block)(slots, x), negated(slots, x)

    state = {"params/a/w": F(2), "params/b/w": F(5), "a/shift": F(1), "b/shift": F(100)}
    assert run(f, state, F(3))[0] == (7, 7, -5)


def test_apply_needs_no_with_state_and_takes_slots_as_people_hold_them():
    (apply, slots), _ = fx.with_state(lambda: fx.lift(weight, jax.ShapeDtypeStruct((4,), F)))({"params/w": F(2)})
    assert slots == {"params/w": 2}
    for held in {"params/w": 3}, {"params/w": np.array(3, "f4")}, fx.Store({"params/w": F(3)}):
        assert_same(apply(held, XS), 3 * XS)
    assert_same(jax.vmap(jax.grad(apply), (0, None))({"params/w": XS}, F(5)), {"params/w": np.full(4, 5, "f4")})


def test_blocks_that_look_alike_are_traced_once_in_apply():
    traced = []
    block = jax.jit(lambda x: (traced.append(1), weight(x))[1])

    def network(x):
        for name in "abc":
            x = fx.scope(name)(block)(x)
        return x

    state = {f"params/{name}/w": F(index + 1) for index, name in enumerate("abc")}
    assert fx.with_state(lambda x: with_doubled(network, x))(state, F(1))[0] == 48
    assert len(traced) == 2  # once in lift, and once in apply


def test_stacked_slots_inside_and_outside_the_lifted_function(run):
    def stack(layer):
        return lambda x: fx.scan(lambda x, _: (layer(x), None), x, length=4, state_axes={"params/w": 0})[0]

    for f in stack(lambda x: with_doubled(weight, x)), lambda x: with_doubled(stack(weight), x):
        assert_same(fx.with_state(f).init(None, F(1)), {"params/w": np.full(4, 2, "f4")})
        assert_same(run(fx.value_and_grad(f), {"params/w": XS}, F(1))[0], (F(384), {"params/w": 384 / XS}))


def test_in_a_nested_with_state_names_are_relative_to_it(run):
    def inner():
        return fx.lift(lambda: weight(get("own")), wrt="*")[1]

    f = fx.scope("s")(lambda: fx.with_state(inner, only="own")({"own": F(1)})[0])
    assert run(f, {"params/s/w": F(2)})[0] == {"own": 1, "params/w": 2}


def test_each_shard_may_adapt_its_own_slots(run):
    def adapt(x):
        apply, slots = fx.lift(weight, x)
        return apply({"params/w": slots["params/w"] + x[0]}, x)

    assert_same(run(sharded(adapt), {"params/w": F(2)}, XS)[0], (2 + XS) * XS)


def test_an_init_may_depend_on_the_arguments():
    f = fx.with_state(lambda x: with_doubled(lambda x: x - fx.param("mean", x.mean()), x))
    assert f.init(None, jnp.asarray(XS)) == {"params/mean": 2.5}


def test_a_change_that_only_apply_makes_is_refused(run):
    def f(x, writes=False):
        if writes:
            lax.cond(x > 0, lambda: add("a", x), lambda: None)
        return get("a")

    def main(x):
        apply, slots = fx.lift(f, x, wrt="a")
        return apply(slots, x, writes=True)

    with refused("'a'", "wrt="):
        run(main, {"a": F(1)}, F(1))


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: fx.lift(lambda: put("a", get("a")), wrt="a"), ["'a'", "wrt="]),
        (lambda: fx.lift(lambda: get("a"), wrt="a")[0]({"b": F(1)}), ["lack 'a'", "unknown 'b'"]),
        (lambda: fx.lift(lambda: get("a"), wrt="a")[0]({"a": XS}), ["'a'", "float32[4]"]),
        (lambda: fx.lift(lambda: get("a"), wrt="a")[0](F(1)), ["mapping"]),
        (lambda: fx.lift("f"), ["function"]),
    ],
)
def test_bad_input_is_refused_at_the_users_line(call, words):
    with refused(*words):
        fx.with_state(call)({"a": F(1)})
