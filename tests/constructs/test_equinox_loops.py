"""Equinox's loops, and Diffrax on top of them, against Python loops."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from equinox import internal as eqxi

import effects as fx
from tests.helpers import XS, F, add, assert_same, draw, get, is_on, put, refused, seeded, tap, tick

pytestmark = pytest.mark.usefixtures("standard_promotion")
KINDS = pytest.mark.parametrize("kind", ["lax", "bounded", "checkpointed"])
REVERSIBLE = pytest.mark.parametrize("kind", ["bounded", "checkpointed"])
TRIPS = np.array([0, 3, 1], "i4")


def loop(kind, body, x, trips, max_steps=8):
    options = {"kind": kind, "max_steps": max_steps, "base": 2, "checkpoints": 2}
    return eqxi.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, body(c[1])), (0, x), **options)[1]


@KINDS
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_finished_lanes_have_no_effects(run, kind, wrap):
    def body(x):
        add("steps", 1), put("last", x), fx.log("x", x)
        return 2 * x

    lanes = fx.vmap(wrap(functools.partial(loop, kind, body)), state_axes={"last": 0, "steps": None})
    (ys, logs), state = run(fx.with_logs(lanes, capacity=6), {"steps": 0, "last": -XS[:3]}, XS[:3], TRIPS)
    assert (ys.tolist(), state["steps"], state["last"].tolist()) == ([1, 16, 6], 4, [-1, 8, 3])
    assert logs["x"].trim().tolist() == [2, 3, 4, 8]


@KINDS
def test_lanes_outside_have_their_own_counts(kind):
    g = fx.with_state(lambda trips: loop(kind, tick, F(0), trips, max_steps=2))
    assert jax.vmap(g, (None, 0))({"n": 0}, TRIPS)[1]["n"].tolist() == [0, 2, 1]


@KINDS
@pytest.mark.parametrize("disabled", [False, True], ids=["", "disable_jit"])
@pytest.mark.parametrize("start, max_steps", [(0, 8), (0, 2), (5, 1)])
def test_the_test_has_its_effects_once_for_each_time_that_python_would_ask(kind, disabled, start, max_steps):
    def f():
        eqxi.while_loop(lambda _: (add("tests", 1), get("n") < 3)[1], tick, F(0), kind=kind, max_steps=max_steps)

    steps = min(max(3 - start, 0), max_steps)
    with jax.disable_jit(disabled):
        assert fx.with_state(f)({"n": start, "tests": 0})[1] == {"n": start + steps, "tests": steps + 1}


@KINDS
def test_the_test_may_read_what_the_body_writes(run, kind):
    f = lambda: eqxi.while_loop(lambda _: get("n") < 3, tick, F(0), max_steps=8, kind=kind)
    assert run(f, {"n": 0})[1] == {"n": 3}


@REVERSIBLE
def test_derivatives_pass_through_slots_and_effects_happen_once(run, kind):
    def body(x):
        put("mean", 0.5 * get("mean") + x), add("penalty", x * x)
        return tick(jnp.sin(x * get("w") + get("mean")))

    def loss(x, w, repeat):
        put("w", w)
        return repeat(x) + get("penalty") + get("mean")

    def by_hand(x, w):
        mean, penalty = 0.1, 0.0
        for _ in range(5):
            mean, penalty = 0.5 * mean + x, penalty + x * x
            x = jnp.sin(x * w + mean)
        return x + penalty + mean

    f = jax.value_and_grad(functools.partial(loss, repeat=lambda x: loop(kind, body, x, 5)), (0, 1))
    got, state = run(f, {"mean": F(0.1), "penalty": F(0), "w": F(0), "n": 0}, F(0.3), F(0.7))
    assert_same(got, jax.value_and_grad(by_hand, (0, 1))(F(0.3), F(0.7)))
    assert state["n"] == 5


@REVERSIBLE
def test_each_lane_and_step_draws_its_own_key_and_the_backward_pass_sees_the_same(run, kind):
    lane = jax.value_and_grad(lambda x, trips: loop(kind, lambda x: (fx.log("u", u := draw()), x * u)[1], x, trips))
    ((ys, slopes), logs), _ = run(fx.with_logs(jax.vmap(lane), capacity=5), seeded(), np.ones(3, "f4"), TRIPS)
    u = np.asarray(logs["u"].trim())
    assert len(set(u)) == 4
    assert_same((ys, slopes), (np.array([1, u[0] * u[2] * u[3], u[1]], "f4"),) * 2)


@KINDS
def test_buffers_and_nested_loops(run, kind):
    def fill(test, body, carry):
        return eqxi.while_loop(test, body, carry, kind=kind, max_steps=4, buffers=lambda c: c[1])

    def lane(rows):
        def row(outer):
            def cell(inner):
                add("cells", 1)
                return inner[0] + 1, inner[1].at[outer[0], inner[0]].set(get("w"), pred=inner[0] != 1)

            return outer[0] + 1, fill(lambda inner: inner[0] <= outer[0], cell, (0, outer[1]))[1]

        return fill(lambda outer: outer[0] < rows, row, (0, jnp.zeros((3, 3), F)))[1]

    tables, state = run(jax.vmap(lane), {"cells": 0, "w": F(2)}, TRIPS)
    assert_same(tables, np.float32([np.tri(3) * [2, 0, 2] * (np.arange(3) < rows)[:, None] for rows in TRIPS]))
    assert state["cells"] == 7


@pytest.mark.parametrize("kind", ["lax", "checkpointed"])
def test_scan_stacks_logs_without_a_capacity(run, kind):
    def step(x, scale):
        fx.log("x", x), add("sum", x)
        return x * scale * fx.param("w", F(1)), x

    def loss(x):
        last, ys = eqxi.scan(step, x, XS, kind=kind)
        return last + ys.sum() + get("sum")

    state = fx.with_state(loss).init(None, F(1))
    (slope, logs), state = run(fx.with_logs(jax.grad(loss)), state, F(1))
    assert (slope, logs["x"].tolist(), state["sum"]) == (44, [1, 1, 2, 6], 10)


@KINDS
def test_python_runs_once_and_a_pure_loop_keeps_its_jaxpr(kind):
    calls = []
    f = lambda x: loop(kind, lambda x: loop(kind, lambda x: (calls.append(x), jnp.sin(x))[1], x, 2), x, 2)
    ours = jax.make_jaxpr(lambda x: fx.with_state(f)({}, x)[0])(F(1))
    assert len(calls) == 1
    assert [eqn.primitive for eqn in ours.eqns] == [eqn.primitive for eqn in jax.make_jaxpr(f)(F(1)).eqns]


@REVERSIBLE
def test_no_tracer_leaks(run, kind):
    with jax.checking_leaks():
        assert run(jax.grad(lambda x: loop(kind, lambda x: tick(x * x), x, 2)), {"n": 0}, F(2)) == (32, {"n": 2})


@REVERSIBLE
def test_a_backward_rule_runs_once_for_each_step_and_never_for_a_finished_lane(run, kind):
    f = functools.partial(loop, kind, tap(lambda _: add("n", 1)))
    assert run(jax.grad(f), {"n": 0}, F(1), 5)[1] == {"n": 5}
    for lanes in jax.vmap(jax.grad(f)), jax.vmap(jax.jit(jax.grad(f))), jax.grad(lambda *a: jax.vmap(f)(*a).sum()):
        with refused("'n'", "lax.map"):
            run(lanes, {"n": 0}, XS[:3], TRIPS)


def test_a_forward_rule_that_would_be_recomputed_needs_its_functions_effects(run):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (add("n", 1), (*xs, *ts))[1])
    with refused("'n'", "same effects"):
        run(jax.grad(lambda x: loop("checkpointed", f, x, 5)), {"n": 0}, F(1))


def decay(rate, y0, solver, count=lambda: None, **options):
    term = diffrax.ODETerm(lambda t, y, _: (count(), -rate() * y)[1])
    controller = diffrax.PIDController(1e-5, 1e-5)
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, y0, stepsize_controller=controller, **options).ys[0]


def evaluations(solve):
    """How often a plain solve, with no derivative and no lanes, calls its function."""
    calls = []
    jax.block_until_ready(solve(lambda: jax.debug.callback(lambda: calls.append(1))))
    jax.effects_barrier()
    return len(calls)


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), diffrax.Kvaerno3()], ids=["explicit", "implicit"])
@pytest.mark.rejected_with("jax_custom_jvp3")
@pytest.mark.sweep
def test_adaptive_diffrax_and_its_gradients(solver):
    def loss(y0):
        y = decay(lambda: get("params/rate"), y0, solver)
        put("params/rate", 100.0)  # the backward pass recomputes, and must not see this
        return y

    g = fx.with_state(lambda: jax.grad(lambda y0, rate: (put("params/rate", rate), loss(y0))[1], (0, 1))(F(2), F(0.5)))
    assert_same(jax.jit(g)({"params/rate": F(0)})[0], (F(np.exp(-0.5)), F(-2 * np.exp(-0.5))), rtol=1e-3)


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint(), diffrax.DirectAdjoint()], ids=type)
@pytest.mark.rejected_with("jax_custom_jvp3")
@pytest.mark.sweep
def test_diffrax_counts_each_lanes_own_evaluations_under_grad(adjoint):
    def solve(count, rate):
        return decay(lambda: rate, F(2), diffrax.Heun(), count, adjoint=adjoint, max_steps=1024)

    rates = np.array([0.1, 2], "f4")
    lanes = fx.vmap(jax.grad(functools.partial(solve, lambda: add("n", 1))), state_axes={"n": 0})
    slopes, state = jax.jit(fx.with_state(lanes))({"n": np.zeros(2, "i4")}, rates)
    assert state["n"].tolist() == [evaluations(functools.partial(solve, rate=rate)) for rate in rates]
    assert_same(slopes, -2 * np.exp(-rates), atol=1e-3)


@pytest.mark.rejected_with("jax_custom_jvp3")
@pytest.mark.sweep
def test_an_implicit_solver_counts_only_its_forward_pass():
    solve = lambda count, rate: decay(lambda: rate, F(2), diffrax.Kvaerno3(), count)
    counted = fx.scope("a")(functools.partial(solve, lambda: add("n", 1)))
    state = jax.jit(fx.with_state(jax.grad(counted)))({"n": 0, "a/n": 0}, F(0.5))[1]
    assert state == {"n": 0, "a/n": evaluations(functools.partial(solve, rate=F(0.5)))}


def test_an_implicit_derivative_stays_in_its_scope():
    def solve(shift):
        cost = lambda y, shift: (add("n", 1), jnp.cosh(y - shift))[1]
        return optx.minimise(cost, optx.BFGS(1e-4, 1e-4), F(0), shift, throw=False).value

    slope, state = fx.with_state(jax.grad(fx.scope("a")(solve)))({"n": 0, "a/n": 0}, F(2))
    assert_same(slope, F(1), atol=1e-3)
    assert state["n"] == 0 < state["a/n"]


def test_optimistix_counts_each_lanes_own_evaluations():
    def solve(count, start):
        cost = lambda y, _: (count(), jnp.cosh(y - 2))[1]
        return optx.minimise(cost, optx.BFGS(1e-4, 1e-4), start, throw=False).value

    starts = np.array([-1, 1.9], "f4")
    lanes = fx.vmap(functools.partial(solve, lambda: add("n", 1)), state_axes={"n": 0})
    counts = fx.with_state(lanes)({"n": np.zeros(2, "i4")}, starts)[1]["n"]
    assert counts.tolist() == [evaluations(functools.partial(solve, start=start)) for start in starts]


@pytest.mark.rejected_with("jax_custom_jvp3")
def test_batch_norm_in_a_vector_field_under_grad():
    def solve(ys):
        field = lambda t, y, _: fx.nn.batch_norm(y, name="norm", training=True, momentum=0.5)
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Euler(), 0, 1, 0.25, ys).ys[0]

    def by_hand(scale):
        ys, mean = XS[:, None], 0
        for _ in range(4):
            mean, ys = 0.5 * (mean + ys.mean(0)), ys + 0.25 * scale * (ys - ys.mean()) / jnp.sqrt(ys.var() + 1e-5)
        return (ys**2).sum(), mean

    g = fx.with_state(fx.value_and_grad(lambda ys: (solve(ys) ** 2).sum(), wrt="params/norm/scale"))
    (_, grads), state = jax.jit(g)(fx.with_state(solve).init(None, XS[:, None]), XS[:, None])
    want = jax.grad(by_hand, has_aux=True)(np.ones(1, "f4"))
    assert_same((grads["params/norm/scale"], state["norm/mean"]), want, rtol=1e-4)


REFUSALS = {
    "a write from lanes": (jax.vmap, lambda: put("w", 1.0), {}, "state_axes"),
    "a slot under BacksolveAdjoint": (
        lambda f: lambda ys: fx.value_and_grad(f, wrt="w")(ys[0]),
        lambda: None,
        {"adjoint": diffrax.BacksolveAdjoint()},
        "args",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_shows_the_users_line(run, case):
    transform, effect, options, advice = REFUSALS[case]
    if options and is_on("jax_custom_jvp3"):
        pytest.skip("JAX rejects BacksolveAdjoint")
    with pytest.raises(fx.EffectError, match=advice) as caught:
        run(transform(lambda y0: decay(lambda: get("w"), y0, diffrax.Heun(), effect, **options)), {"w": F(1)}, XS)
    assert f'File "{__file__}"' in str(caught.value)
