"""`only=`, capacities by pattern, and `shared=`."""

import jax.numpy as jnp
import pytest
from jax import grad, jit, lax, vmap

import effects as fx
from tests.helpers import XS, F, refused, sharded


def as_lists(logs):
    return {name: (log.trim() if isinstance(log, fx.Log) else log).tolist() for name, log in logs.items()}


@jit
def block(x):
    fx.log("a", x)
    fx.log("b", 2 * x)


def two_scopes(x):
    fx.scope("p")(block)(x)
    fx.scope("q")(block)(x + 1)


def test_other_names_go_outward_under_the_outer_name():
    inner, outer = fx.with_logs(fx.scope("net")(vmap(fx.with_logs(two_scopes, only=("p/a", "*/b")))), capacity=8)(
        XS[:2]
    )
    assert as_lists(inner[1]) == {"p/a": [[1], [2]], "p/b": [[2], [4]], "q/b": [[4], [6]]}
    assert as_lists(outer) == {"net/q/a": [2, 3]}


def test_a_collected_log_is_differentiable_while_others_pass():
    def loss(x):
        return fx.with_logs(two_scopes, only="q/b")(x)[1]["q/b"][0] ** 2

    slope, logs = fx.with_logs(grad(loss))(F(2))
    assert (slope, as_lists(logs)) == (24, {"p/a": [2], "p/b": [4], "q/a": [3]})


def test_the_first_matching_capacity_counts():
    _, logs = fx.with_logs(vmap(two_scopes), capacity={"p/a": 1, ("p/*", "q/a"): 6})(XS)
    shapes = {name: getattr(log, "values", log).shape for name, log in logs.items()}
    assert shapes == {"p/a": (1,), "p/b": (6,), "q/a": (6,), "q/b": (4,)}
    assert (logs["p/a"].count, isinstance(logs["q/b"], fx.Log)) == (4, False)


@pytest.mark.parametrize("options, word", [({"only": 1}, "pattern"), ({"capacity": {"loss": True}}, "'loss'")])
def test_bad_options(options, word):
    with refused(word):
        fx.with_logs(block, **options)


@pytest.mark.parametrize("lanes", [lambda f: vmap(jit(f), axis_name="d"), lambda f: sharded(f, out_specs=None)])
def test_lanes_share_an_entry(lanes):
    f = lanes(lambda x: vmap(lambda k: fx.log("x", k * lax.psum(x.sum(), "d"), shared="d"))(XS[:2]))
    assert as_lists(fx.with_logs(f)(XS)[1]) == {"x": [10, 20]}


def mixed(x):
    fx.log("x", x)
    fx.log("x", F(0), shared=True)


def test_shared_and_plain_entries_of_one_name():
    assert as_lists(fx.with_logs(vmap(mixed))(XS)[1]) == {"x": [1, 2, 3, 4, 0]}
    assert as_lists(fx.with_logs(jit(jit(mixed)))(F(1))[1]) == {"x": [1, 0]}
    with refused("'x'", "two names"):
        fx.with_logs(vmap(jit(jit(mixed))))(XS)


@pytest.mark.parametrize("shared, word", [(True, "differs"), ("rows", "'rows'")])
def test_bad_sharing(shared, word):
    with refused("'x'", word):
        fx.with_logs(vmap(lambda x: fx.log("x", jnp.sin(x), shared=shared)))(XS)
