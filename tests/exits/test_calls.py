import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import effects as fx
from tests.helpers import (
    XS,
    F,
    add,
    assert_same,
    compilations,
    draw,
    equations,
    get,
    put,
    refused,
    seeded,
    with_backward,
)


def same(value):
    return value


def root(x):
    fx.throw("negative", x**3, when=x < 0)
    return jnp.sqrt(x)


@pytest.mark.parametrize("steps", [0, 3])
def test_no_later_nan_reaches_a_first_or_second_derivative(steps):
    def f(w, x):
        y = lax.scan(lambda x, _: (w * root(x) - 1, None), x, length=steps)[0]
        return w * root(y)

    def by_hand(w, x):
        for step in range(steps + 1):
            if x < 0:
                return x**3
            x = w * jnp.sqrt(x) - int(step < steps)
        return x

    ours = jax.jit(jax.hessian(fx.catch(f, {"negative": same}), (0, 1)))
    for x in F(-1), F(1.5), F(400):
        assert_same(ours(F(1.1), x), jax.jacfwd(jax.jacfwd(by_hand, (0, 1)), (0, 1))(F(1.1), x), rtol=1e-3, atol=1e-5)


def test_values_of_two_types_under_one_name():
    def f(x):
        fx.throw("stop", x, when=x < 1)
        fx.throw("stop", {"pair": jnp.stack([x, x])}, when=x < 2)
        fx.throw("stop", 10 * x, when=x < 3)
        return -x

    g = fx.catch(f, {"stop": lambda value: sum(leaf.sum() for leaf in jax.tree.leaves(value))})
    assert jax.vmap(g)(XS - F(0.5)).tolist() == [0.5, 3, 25, -3.5]


def test_other_arguments_are_not_traced_and_a_python_number_takes_the_results_dtype():
    f = fx.catch(lambda x, mode: root(x) if mode == "root" else x, {"negative": lambda _: 0})
    assert_same([f(F(-4), "root"), f(F(-4), mode="other")], [F(0), F(-4)])


def test_keys_do_not_depend_on_jit_or_on_whether_it_throws():
    def f(x):
        first = draw()
        fx.throw("stop", first, when=x > 0)
        return draw()

    g = fx.with_state(lambda x: (fx.catch(f, {"stop": same})(x), draw()))
    results = [call(seeded(), x)[0] for call in (g, jax.jit(g)) for x in (0, 1)]
    assert_same(results[:2], results[2:])
    assert results[0][1] == results[1][1] and len({*map(float, results[0] + results[1])}) == 3


@pytest.mark.parametrize("reverse", [False, True])
def test_stacked_slots_of_the_steps_not_taken_keep_their_values(run, reverse):
    def layer(x, _):
        put("input", x)
        fx.throw("sure", x, when=x > 3)
        add("runs", 1)
        return x * fx.param("w", 0), None

    def f(x):
        return fx.scan(layer, x, length=4, state_axes={"*": 0}, reverse=reverse)[0]

    order = slice(None, None, -1 if reverse else 1)
    state = {"params/w": (XS + 1)[order], "input": -XS[order], "runs": np.zeros(4, "i4")}
    (y, slopes), new = run(fx.value_and_grad(fx.catch(f, {"sure": same})), state, F(1))
    assert (y, slopes["params/w"][order].tolist()) == (6, [3, 2, 0, 0])
    assert (new["input"][order].tolist(), new["runs"][order].tolist()) == ([1, 2, 6, -4], [1, 1, 0, 0])


def count_to(limit):
    def step(total, number):
        fx.throw("stop", total, when=number == limit)
        return total + number, total

    return lax.scan(step, jnp.zeros_like(limit), jnp.arange(100, dtype=limit.dtype))[1].sum()


def test_a_scan_runs_as_a_while_loop_and_compiles_once():
    f, limit = fx.catch(count_to, {"stop": same}), jnp.asarray(4)
    (loop,) = (eqn for eqn in equations(jax.make_jaxpr(f)(limit)) if eqn.primitive.name == "two_forms")
    assert {"while"} == {eqn.primitive.name for eqn in equations(loop.params["forms"][0])} & {"while", "scan", "cond"}
    step = lambda total, number: (fx.throw("stop", total, when=number == 4), (total + number, None))[1]
    eager = fx.catch(lambda xs: lax.scan(step, xs[0], xs)[0], {"stop": same})
    assert eager(XS) == 7
    with compilations() as compiled:
        assert eager(XS) == 7
    assert compiled == []


def test_a_scan_of_symbolic_length_can_be_exported():
    def f(xs):
        def step(_, x):
            fx.throw("stop", get("sum"), when=x > 2)
            return None, add("sum", x)

        lax.scan(step, None, xs)
        return F(0)

    def step(total, x):
        return total + x, add("sum", x)

    g = fx.with_state(lambda xs: lax.scan(step, fx.catch(f, {"stop": same})(xs), xs)[0])
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), F)
    assert jax.export.export(jax.jit(g))({"sum": F(0)}, any_length).call({"sum": F(0)}, XS) == (13, {"sum": 13})


def test_checkify_and_refs_work_in_a_scan_that_throws():
    def f(xs):
        total = jax.new_ref(F(0))

        def step(_, x):
            fx.throw("stop", total[...], when=x > 3)
            total[...] += x

        lax.scan(lambda *args: (None, step(*args)), None, xs)
        return F(-1)

    def checked(xs):
        def step(_, x):
            fx.throw("stop", when=x > 2)
            return None, checkify.check(x != 2, "two")

        lax.scan(step, None, xs)

    assert jax.jit(fx.catch(f, {"stop": same}))(XS) == 6
    g = checkify.checkify(fx.catch(checked, {"stop": same}))
    assert "two" in g(XS)[0].get() and g(XS[::-1])[0].get() is None


def test_init_needs_no_catch_and_finds_a_clause_behind_a_cached_call():
    block = jax.jit(root)

    def f(x):
        for name in "ab":
            fx.catch(block, {"negative": lambda value, name=name: value * get(name, init=F(2))})(x)
        return block(x) + get("late", init=F(3))

    assert fx.with_state(f).init(None, F(-1)) == {"a": 2, "b": 2, "late": 3}


def test_under_disable_jit_it_is_python():
    def f(x):
        try:
            return float(fx.catch(root, {"other": same})(x))
        except Exception:
            return 0.0

    with jax.disable_jit():
        assert [fx.catch(f, {"negative": same})(F(x)) for x in (-2, 4)] == [-8, 2]


def ref_between_throws(x):
    ref = jax.new_ref(root(x))
    return root(x) + ref[...]


CAUGHT = {"negative": same}
REFUSED = {
    "no catch": (root, ["Nothing catches 'negative'", "fx.catch"]),
    "type": (fx.catch(root, {"negative": lambda x: (x, x)}), ["'negative'", "float32[]", "convert"]),
    "result": (fx.catch(lambda x: "text", CAUGHT), ["result", "str"]),
    "when": (fx.catch(lambda x: fx.throw("negative", when=x < XS), CAUGHT), ["bool[4]", ".any()"]),
    "when is None": (fx.catch(lambda x: fx.throw("negative", when=None), CAUGHT), ["None"]),
    "custom function": (fx.catch(with_backward(root, same), CAUGHT), ["'negative'", "custom_vjp"]),
    "forward rule": (fx.catch(jax.grad(with_backward(root, same)), CAUGHT), ["'negative'", "custom_vjp"]),
    "backward rule": (fx.catch(jax.grad(lambda x: with_backward(same, root)(x)), CAUGHT), ["'negative'", "custom_vjp"]),
    "reduce": (fx.catch(lambda x: lax.reduce(XS, x, lambda a, b: root(a + b), (0,)), CAUGHT), ["'negative'", "reduce"]),
    "Ref": (fx.catch(ref_between_throws, CAUGHT), ["Ref", "before the first throw"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_show_the_users_line(name):
    f, words = REFUSED[name]
    with refused(*words):
        f(F(1))
    with pytest.raises(fx.EffectError, match=r'File ".*tests/'):
        jax.jit(lambda x: f(x))(F(1))


def test_a_catch_inside_a_custom_function_and_its_rule():
    safe = fx.catch(root, CAUGHT)
    f = jax.jit(jax.value_and_grad(with_backward(safe, lambda g: safe(-2 * g))))
    assert f(F(4)) == (2, -8)
