import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import (
    XS,
    F,
    add,
    assert_same,
    compilations,
    get,
    make_mesh,
    put,
    refused,
    scanned,
    sharded,
    tap,
    tick,
)

KEY = jax.random.key(0)


def init(f, *args, key=KEY):
    return fx.with_state(f).init(key, *args)


def layer(x):
    shift = get("shift", init=jnp.ones_like(x))
    add("calls", 1, init=7)
    return x * fx.param("w", lambda key: jax.random.normal(key, dtype=F)) + shift


CONSTRUCTS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": scanned,
    "empty scan": lambda f: scanned(f, 0),
    "while": lambda f: lambda x: lax.while_loop(lambda c: c < -9, f, x),
    "while test": lambda f: lambda x: lax.while_loop(lambda c: f(c) < -9, jnp.sin, x),
    "untaken branch": lambda f: lambda x: lax.cond(x > 9, f, jnp.sin, x),
    "both branches": lambda f: lambda x: lax.cond(x > 9, f, f, x),
    "grad": jax.grad,
    "hessian": jax.hessian,
    "vmap": lambda f: lambda x: jax.vmap(f)(x * XS).sum(),
    "shard_map": lambda f: lambda x: sharded(lambda x: f(x[0])[None])(x * XS).sum(),
    "eval_shape": lambda f: lambda x: (jax.eval_shape(f, x), x)[1],
    "make_jaxpr": lambda f: lambda x: (jax.make_jaxpr(f)(x), x)[1],
    "custom_jvp": lambda f: (lambda g: (g.defjvps(lambda t, y, x: t), g)[1])(jax.custom_jvp(f)),
    "backward rule": lambda f: jax.grad(tap(f)),
}


@pytest.mark.parametrize("outer", [lambda f: f, scanned], ids=["bare", "in scan"])
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_slots_are_found_in_every_construct(construct, outer):
    state = init(outer(CONSTRUCTS[construct](layer)), jax.ShapeDtypeStruct((), F))
    assert state == {"shift": 1, "calls": 7, "params/w": init(layer, F(0))["params/w"]}


def test_the_models_arithmetic_and_callbacks_do_not_run():
    calls = []

    def step(x, _):
        jax.debug.callback(calls.append, x)
        return layer(jax.pure_callback(calls.append, x, x)), None

    state = init(lambda x: fx.scan(step, x, length=2, state_axes={"params/*": 0, "*": None}), F(1))
    jax.effects_barrier()
    assert (calls, state["params/w"].shape) == ([], (2,))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_init_sees_data_and_earlier_slots(wrap):
    def f(x):
        tick()
        y = x * get("scale", init=F(2)) + get("n").astype(F)
        get("mean", init=y.mean())
        get("copy", init=lambda key: get("scale") * y.max())

    assert init(wrap(f), XS) == {"n": 0, "scale": 2, "mean": 6, "copy": 18}


def test_an_init_from_all_lanes():
    def f(x):
        return x - get("mean", init=lax.pmean(x.mean(), "d"))

    assert init(jax.vmap(f, axis_name="d"), XS) == init(sharded(f), XS) == {"mean": 2.5}


@pytest.mark.parametrize(
    "f, words",
    [
        (lambda x: scanned(lambda c: get("v", init=c))(x), ["'v'", "loop"]),
        (lambda x: lax.cond(x[0] > 0, lambda: get("v", init=x), lambda: get("v", init=-x)), ["'v'", "branch"]),
        (jax.vmap(lambda x: get("v", init=x)), ["'v'", "lanes"]),
        (sharded(lambda x: get("v", init=x)), ["'v'", "lanes"]),
        (lambda x: jax.eval_shape(lambda x: get("v", init=x), x), ["'v'", "eval_shape"]),
        (lambda x: (get("v", init=0), get("v", init=0.5)), ["'v'", "int", "float"]),
        (lambda x: get("v"), ["'v'", "init="]),
        (lambda x: get("v", init="text"), ["'v'", "str"]),
        (lambda x: get("v", init=lambda _: jax.random.normal(fx.next_key())), ["'v'", "key that it is given"]),
    ],
)
def test_refusals(f, words):
    with refused(*words):
        init(f, XS)


def test_keys_and_data_are_only_needed_if_used():
    assert init(lambda: fx.param("b", jax.nn.initializers.ones, (1,)), key=None) == {"params/b": 1}
    with refused("'params/w'", "key"):
        init(layer, F(0), key=None)
    with refused("random key", "int"):
        init(layer, F(0), key=0)
    with refused("'v'", "ShapeDtypeStruct"):
        init(lambda x: get("v", init=x), jax.ShapeDtypeStruct((), F))


def test_weights_depend_on_the_seed_and_not_on_its_form():
    first = init(layer, F(0))["params/w"]
    assert init(layer, F(0), key=np.asarray(jax.random.PRNGKey(0)))["params/w"] == first
    assert init(layer, F(0), key=jax.random.key(1))["params/w"] != first
    many = jax.vmap(lambda key: init(layer, F(0), key=key)["params/w"])(jax.random.split(KEY, 2000))
    assert_same((many.mean(), many.std()), (0.0, 1.0), atol=0.1)


def test_an_initialiser_runs_once_and_sees_its_variables_as_they_were():
    def f():
        for size in 1, 2:
            get(f"v{size}", init=lambda key: jnp.zeros(size) + next(counter))  # noqa: B023

    counter = iter([5, 6])
    assert_same(init(f), {"v1": np.array([5.0]), "v2": np.array([6.0, 6.0])})


def test_a_slot_without_init_starts_at_zero_in_its_final_type():
    def f(x):
        put("late", x)
        get("late", init=F(3))
        lax.scan(lambda c, y: (c + y.astype(float), put("carry", c)), 0, XS)

    state = init(f, F(1))
    assert (state, state["carry"].dtype.kind) == ({"late": 3, "carry": 0}, "f")


def test_a_callable_pytree_of_arrays_is_a_value():
    state = init(lambda: get("f", init=jax.tree_util.Partial(jnp.multiply, XS)))
    assert_same(fx.with_state(lambda: get("f")(2))(state)[0], 2 * XS)


def test_a_second_init_compiles_nothing_whatever_the_batch():
    g = fx.with_state(lambda x: fx.nn.batch_norm(fx.nn.linear(x, 3, name="a"), name="b", training=True))
    g.init(KEY, np.ones((2, 3), "f4"))
    with compilations() as compiled:
        g.init(KEY, jax.ShapeDtypeStruct((10**9, 3), F))
    assert compiled == []


def test_no_device_builds_a_whole_sharded_parameter(optimised):
    g, x = fx.with_state(lambda x: fx.nn.linear(x, 2048, name="a")), jax.ShapeDtypeStruct((1, 2048), F)
    shardings = fx.match(jax.eval_shape(g.init, KEY, x), {"*": jax.NamedSharding(make_mesh(), jax.P("d"))})
    compiled = jax.jit(lambda key: g.init(key, x), out_shardings=shardings).lower(KEY).compile()
    assert "[2048,2048]" not in compiled.as_text()
    assert_same(compiled(KEY), g.init(KEY, x))


def test_an_array_is_taken_as_it_was_when_it_was_given():
    array = np.ones(1, "f4")
    assert init(lambda: (get("v", init=array), array.fill(9))) == {"v": 1}


UNCERTAIN = {
    "branches": lambda first, second: lax.cond(get("p", init=True), second, first),
    "a branch, then the rest": lambda first, second: (lax.cond(get("p", init=False), first, lambda: None), second()),
    "a loop, then the rest": lambda first, second: (lax.while_loop(lambda _: False, lambda _: first(), None), second()),
}


def declaring(value):
    return lambda: (get("a", init=value()), None)[1]


@pytest.mark.parametrize("case", UNCERTAIN)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_init_that_may_never_run_must_agree_with_the_next(case, wrap):
    def initial(first, second, before=lambda: None):
        g = fx.with_state(lambda: (before(), UNCERTAIN[case](declaring(first), declaring(second))))
        return wrap(g.init)(KEY)["a"]

    normal = lambda scale: lambda: lambda key: scale * jax.random.normal(key, dtype=F)
    assert initial(lambda: F(0), lambda: jnp.zeros((), F)) == 0
    assert initial(normal(1), normal(1)) == init(declaring(normal(1)))["a"]
    assert initial(lambda: 1, lambda: 2, before=declaring(lambda: 3)) == 3
    for first, second in (lambda: F(1), lambda: F(2)), (normal(1), normal(2)), (lambda: XS, lambda: -XS):
        with refused("'a'", "two different inits"):
            initial(first, second)


def test_a_fresh_state_shares_no_array_and_so_can_be_donated():
    mine = jnp.ones(3)

    def f():
        w = fx.param("w", mine)
        get("average", init=w), get("target", init=lambda _: w)
        get("pair", init=lambda key: [jax.random.normal(key)] * 2)
        fx.set_state("params/w", w + 1)

    g = fx.with_state(f)
    assert jax.jit(g, donate_argnums=0)(g.init(KEY))[1]["average"].tolist() == mine.tolist()


def test_an_init_in_a_loop_may_read_a_ref_only_if_the_loop_does_not_write_it():
    def f(write):
        ref = jax.new_ref(F(2))
        scanned(lambda x: (write and ref.__setitem__(..., ref[...] + 1), x * get("w", init=ref[...]))[1])(F(1))

    assert init(f, False) == {"w": 2}
    with refused("'w'", "depends on what a loop"):
        init(f, True)


def in_each_scope(*layers):
    return fx.with_state(lambda: [fx.scope(name)(layer)() for name, layer in zip("abc", layers, strict=False)])


def test_a_jitted_block_is_traced_once_for_all_scopes_and_each_gets_its_own_values():
    traces = []

    def block():
        traces.append(None)
        put("m", get("m", init=fx.param("w", jax.random.normal)) + scanned(tick)(1.0))

    state = in_each_scope(*[jax.jit(block)] * 3).init(jax.random.key(0))
    assert len(traces) == 1
    assert_same(state, in_each_scope(*[block] * 3).init(jax.random.key(0)))


def test_a_jitted_block_is_traced_again_for_what_it_does_not_declare_itself():
    double = jax.jit(lambda: put("twice", 2 * get("x")))
    layers = [lambda n=n: (get("x", init=jnp.ones(n)), double()) for n in (2, 3)]
    assert [value.shape for value in fx.split(in_each_scope(*layers).init(None), "*/twice")[0].values()] == [(2,), (3,)]


def test_a_jitted_block_draws_from_numpy_for_each_scope():
    rng = np.random.default_rng(0)
    state = in_each_scope(*[jax.jit(lambda: fx.param("w", rng.normal(size=2)))] * 2).init(None)
    assert (state["params/a/w"] != state["params/b/w"]).all()
