"""Slots, names, types and bad input."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, add, assert_same, compilations, get, put, refused, repeat, scanned, tick


def step(x):
    put("mean", 0.5 * get("mean") + x.at[0].set(get("scale")))
    add("n", 1)
    return get("mean").at[1].get() * get("scale")


CLEAN = {"mean": jnp.array([1, 2], F), "n": jnp.asarray(3, int), "scale": jnp.asarray(2, F)}
HELD = {
    "numpy": lambda _: jax.device_get(CLEAN),
    "numpy scalars": lambda _: CLEAN | {"n": np.int64(3), "scale": np.float32(2)},
    "python numbers": lambda _: CLEAN | {"n": 3},
    "another order": lambda _: collections.OrderedDict(reversed(CLEAN.items())),
    "read-only mapping": lambda _: types.MappingProxyType(CLEAN),
    "chain": lambda _: collections.ChainMap({"n": CLEAN["n"]}, CLEAN),
    "npz": lambda path: (np.savez(path / "state", **CLEAN), np.load(path / "state.npz"))[1],
}


@pytest.mark.parametrize("form", HELD)
def test_state_as_people_hold_it(form, tmp_path):
    state = HELD[form](tmp_path)
    got = fx.with_state(step)(state, jnp.ones(2, F))
    assert_same(got, (4.0, {"mean": np.array([2.5, 2], "f4"), "n": 4, "scale": 2.0}))
    assert type(got[1]) is dict
    assert_same(dict(state), CLEAN)
    getattr(state, "close", lambda: None)()


def test_untouched_entries_pass_through_whatever_they_are():
    state = {"n": 0, "note": "text", "big": 2**70}
    assert fx.with_state(tick)(state)[1] == state | {"n": 1}


def test_feeding_python_numbers_back_compiles_nothing():
    g = jax.jit(fx.with_state(lambda: (tick(), put("x", jnp.ones((), float)))))
    _, state = g({"n": 0, "x": 0.0})
    with compilations() as compiled:
        _, state = g(state)
    assert (compiled, state["n"]) == ([], 2)


@pytest.mark.parametrize(
    "slot, value, want",
    [
        (jnp.uint8(0), 255, 255),
        (jnp.bfloat16(0), 2, 2),
        (F(0), True, 1),
        (jnp.uint32(0), 2**31, 2**31),
        (F(0), 2**70, 2.0**70),
    ],
)
def test_a_python_number_takes_the_slots_dtype(run, slot, value, want):
    new = run(lambda: put("x", value), {"x": slot})[1]["x"]
    assert (new.item(), new.dtype) == (want, slot.dtype)


BAD = {
    "missing": (lambda: get("cuont", init=0), ["'cuont'", "'count'", ".init"]),
    "shape": (lambda: put("count", np.zeros(3, "i4")), ["'count'", "int32[]", "int32[3]"]),
    "dtype": (lambda: put("count", F(1)), ["'count'", "int32", "float32"]),
    "float into int": (lambda: add("count", 0.5), ["'count'", "float"]),
    "structure": (lambda: put("pair", {"a": 1, "c": 2}), ["'pair'", "'b'", "'c'"]),
    "text": (lambda: put("count", "one"), ["'count'", "str"]),
    "None": (lambda: put("count", None), ["'count'", "None"]),
    "too large": (lambda: put("small", 256), ["'small'", "256", "uint8"]),
    "negative": (lambda: add("small", -1), ["'small'", "uint8"]),
    "overflows to inf": (lambda: put("half", 1e9), ["'half'", "float16"]),
    "traced number": (lambda: jax.jit(lambda v: put("small", v))(300), ["'small'", "astype"]),
    "add to a flag": (lambda: add("flag", True), ["'flag'", "bool"]),
    "empty name": (lambda: get(""), ["non-empty string"]),
    "name is no string": (lambda: put(3, 1), ["non-empty string", "3"]),
    "empty scope": (lambda: fx.scope(""), ["scope", "non-empty string"]),
    "unknown axis": (lambda: add("count", 1, shared="model"), ["'count'", "'model'"]),
    "bad pattern": (lambda: fx.get_states(["a"]), ["pattern"]),
    "nothing to differentiate": (lambda: fx.value_and_grad(lambda: 1.0)(), ["'params/*'"]),
    "integer gradient": (lambda: fx.value_and_grad(lambda: 1.0, wrt="count")(), ["'count'", "int32"]),
    "per-lane write": (lambda: jax.vmap(lambda x: put("count", x))(jnp.arange(2, dtype="i4")), ["pmean", "state_axes"]),
    "shared delta differs": (
        lambda: jax.vmap(lambda x: add("count", x, shared=True))(np.arange(2, dtype="i4")),
        ["shared"],
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_and_nothing_changes(run, case):
    f, words = BAD[case]
    state = {"count": np.int32(0), "pair": {"a": 1, "b": 2}, "small": np.uint8(0), "half": np.float16(0), "flag": False}
    before = dict(state)
    with refused(*words):
        run(lambda: (tick(name="count"), f()), state)
    assert state == before
    assert run(lambda: tick(name="count"), state)[1]["count"] == 1


@pytest.mark.parametrize("state", [None, [1], {3: 1}, {"": 1}, {"n": "text"}, {"n": np.array(["a"])}, {"n": 2**70}])
def test_bad_state_is_refused(state):
    with refused():
        fx.with_state(tick)(state)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, scanned, jax.vmap, jax.grad])
def test_no_handler(wrap):
    with refused("'n'", "with_state"):
        wrap(tick)(XS if wrap is jax.vmap else F(1))


def test_an_error_in_a_replayed_body_shows_the_users_line():
    def body(x):
        put("h", x)  # the line to blame

    with pytest.raises(fx.EffectError, match="the line to blame"):
        fx.with_state(jax.vmap(jax.jit(lambda x: repeat(lambda: body(x), 2))))({"h": F(0)}, XS)


def test_a_body_whose_tracing_raised_has_had_no_effects(run):
    def f():
        with pytest.raises(KeyError):
            repeat(lambda: (tick(), {}["missing"]), 2)
        with refused("'missing'"):
            fx.set_states({"n": 7, "missing": 1})

    assert run(f, {"n": 0})[1] == {"n": 0}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_low_precision_sums_do_not_depend_on_jit(run, wrap):
    assert run(wrap(lambda: [add("s", 1) for _ in range(8)]), {"s": jnp.bfloat16(256)})[1]["s"] == 264


def test_reset_and_add_in_one_body_under_lanes(run):
    f = jax.vmap(jax.jit(lambda x: (get("s"), put("s", 100), add("s", x))[0]))
    assert_same(run(f, {"s": F(5)}, XS), (np.full(4, 5, "f4"), {"s": F(110)}))


def test_a_body_cannot_read_its_own_lanes_sum(run):
    with refused("'s'", "other lanes"):
        run(jax.vmap(scanned(lambda x: (get("s"), add("s", x))[0])), {"s": F(0)}, XS)


def test_named_lanes_that_count_once(run):
    f = jax.vmap(jax.vmap(lambda: add("n", 1, shared="model"), axis_size=3, axis_name="model"), axis_size=5)
    assert run(f, {"n": 0})[1] == {"n": 5}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_lanes_outside(wrap):
    def over_lanes(f, out_axes=None, **options):
        return jax.vmap(wrap(fx.with_state(f, **options)), (None, 0), out_axes, axis_name="i")({"s": F(1)}, XS)[1]["s"]

    assert over_lanes(lambda x: add("s", x), axis_name="i") == 11
    assert over_lanes(lambda x: put("s", lax.pmean(x, "i")), axis_name="i") == 2.5
    assert_same(over_lanes(lambda x: add("s", x), 0), XS + 1)
    with refused("'s'", "pmean"):
        over_lanes(lambda x: put("s", x), 0, axis_name="i")
    with refused("'j'"):
        over_lanes(lambda x: x, axis_name="j")


def test_names_are_relative_to_the_with_state_that_handles_them(run):
    def inner():
        with fx.scope("b"):
            tick(name="mine")
            tick(name="yours")
            tick(name="/yours")
            assert fx.current_scope() == "b"
        assert set(fx.get_states("*")) == {"b/mine", "b/yours"}

    f = fx.scope("a")(lambda: fx.with_state(jax.jit(inner), only="*mine")({"b/mine": 0})[1])
    assert run(f, {"a/b/yours": 10, "yours": 20}) == ({"b/mine": 1}, {"a/b/yours": 11, "yours": 21})


def test_gradient_with_respect_to_slots_that_the_function_changes(run):
    def loss():
        before = get("params/w")
        add("params/w", before * before)
        return scanned(lambda c: c * get("params/w"), 2)(before)  # w (w + w^2)^2

    (value, grads), state = run(fx.value_and_grad(loss), {"params/w": F(2)})
    assert (value, grads, state) == (72, {"params/w": 156}, {"params/w": 6})


def test_static_argument_names_survive_jit():
    def f(x, training):
        return tick(x) if training else x

    assert jax.jit(fx.with_state(f), static_argnames="training")({"n": 0}, 1.0, True)[1] == {"n": 1}


def test_a_restarted_while_loop_is_refused_under_disable_jit():
    def loop(test):
        return jax.vmap(lambda x: lax.while_loop(test, lambda c: (add("n", 1), c + 1)[1], x))

    with jax.disable_jit():
        assert fx.with_state(loop(lambda c: c < 3))({"n": 0}, XS)[1] == {"n": 3}
        with refused("'n'", "disable_jit"):
            fx.with_state(loop(lambda c: (add("n", 1), c < 3)[1]))({"n": 0}, XS)


def test_patterns():
    names = ["a", "a/b", "ab", "a.b", "a\nb", "[a]", "aba"]
    state = dict.fromkeys(names, 0)
    assert list(fx.split(state, "a*b")[0]) == ["a/b", "ab", "a.b", "a\nb"]
    assert list(fx.split(state, ("[a]", "a.b", "ab*ba"))[0]) == ["a.b", "[a]"]
    assert fx.split({"a" * 5000: 0}, "*a" * 30 + "*b*")[0] == {}
    assert fx.match({"opt": [{"count": 0}, 1]}, {"opt/0/count": "x", "*": "y"}) == {"opt": [{"count": "x"}, "y"]}


def test_describe():
    def f(x):
        repeat(lambda: put("<b>last</b>", x), 2)
        add("calls", 1)
        return x * get("w")

    state = {"<b>last</b>": XS, "calls": 0, "w": jax.ShapeDtypeStruct((4,), "f4"), "new\nline": 0}
    table = fx.with_state(f).describe(state, XS)
    first = f.__code__.co_firstlineno
    assert [(row.size, row.access, row.line) for row in table.rows] == [
        (4, "written", f"test_calls.py:{first + 1}"),
        (1, "added to", f"test_calls.py:{first + 2}"),
        (4, "read", f"test_calls.py:{first + 3}"),
        (1, "unused", ""),
    ]
    assert len(str(table).splitlines()) == 6
    assert "<td>&lt;b&gt;last&lt;/b&gt;</td><td>float32[4]</td>" in table._repr_html_()


def test_a_slot_keeps_its_own_static_fields():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scale:
        w: jax.Array
        factor: float = dataclasses.field(metadata={"static": True})

    g = fx.with_state(lambda: (put("m", get("m")), type(get("m").factor))[1])
    for factor in 1, 1.0, True:
        kind, state = g({"m": Scale(F(1), factor)})
        assert kind is type(state["m"].factor) is type(factor)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, scanned])
def test_no_lanes_have_no_effects(run, wrap):
    lane = wrap(lambda x: (add("once", 1, shared=True), add("each", 1), tick(x))[2])
    state = {"n": 0, "once": 0, "each": 0}
    assert run(jax.vmap(lane), state, XS[:0])[1] == state


def test_each_call_sees_the_types_of_its_own_state():
    g, box = fx.with_state(jax.jit(lambda: get("a"))), {"x": 1.0}
    for make in jnp.ones, lambda _: None, jnp.zeros, lambda n: jnp.ones(n + 1), lambda _: box, lambda _: box:
        box[str(len(box))] = 2.0
        assert_same(g({"a": make(2), "b": XS})[0], make(2))


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_describe_fits_the_terminal_and_cuts_no_name(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    params = {"params/" + "q" * 70: XS, **{f"params/layer{n}/w": XS for n in range(20)}}
    text = str(fx.with_state(lambda: get("adam")).describe(params | {"adam": optax.adam(0.1).init(params)}))
    assert max(map(len, text.splitlines())) <= columns and text.count("q") == 70
    assert columns < 200 or "tuple of 43 arrays" in text
