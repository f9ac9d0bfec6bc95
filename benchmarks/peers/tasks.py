"""Small programs with known answers. Each is written against `Effects`, which every library implements in its way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

X = np.array([-1, 2, 5, 6], "f4")
START = {"n": 0.0, "v": 1.0}
REFUSED = "refused"


class Effects(NamedTuple):
    """The defaults are the idioms that serve a library best if it has only reads and writes."""

    get: Callable
    set: Callable
    key: Callable | None = None
    log: Callable | None = None
    own_add: Callable | None = None

    def add(self, name, delta, lanes=None):
        if self.own_add:
            return self.own_add(name, delta)
        self.set(name, self.get(name) + (lax.psum(delta, lanes) if lanes else delta))

    def lane_key(self, lanes):
        return self.key() if self.own_add else jax.random.fold_in(self.key(), lax.axis_index(lanes))


class Task(NamedTuple):
    #: (effects, X) -> result
    run: Callable
    #: Its result, or its log.
    gives: Any = None
    changes: dict = {}
    needs: str = "get"


def each(f, xs):
    return lax.scan(lambda _, x: (None, f(x)), None, xs)[1]


def lanes(f):
    return jax.vmap(f, axis_name="i")


def fold(s, x):
    """The order of the calls matters."""
    s.set("v", 2 * s.get("v") + x)


def counted(s):
    return lambda x: (s.add("n", 1.0), s.get("n") * jnp.sum(x**3))[1]


def distinct(keys):
    words = jax.random.key_data(keys)
    return ((words[:, None] == words).all(-1).sum(0) == 1).sum()


def through_rule(x, forward=lambda: None, backward=lambda g: None):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (forward(), (x, None))[1], lambda _, g: (backward(g), (g,))[1])
    return jax.grad(lambda x: 3 * identity(x))(x[1])


def helper_twice(s, x):
    helper = jax.jit(lambda x: s.get("v") * x)
    first = helper(x[1])
    s.set("v", 3.0)
    return jnp.stack([first, helper(x[1])])


def sharded_mean(s, x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    jax.shard_map(lambda x: s.set("v", lax.pmean(x.mean(), "i")), mesh=mesh, in_specs=jax.P("i"), out_specs=None)(x)


FOLDED, SLOPES, ONCE = {"v": np.polyval([START["v"], *X], 2)}, 3 * X**2, {"n": 1}
#: By group and name.
TASKS = {
    "control flow": {
        "jit": Task(lambda s, x: jax.jit(lambda x: fold(s, x))(x[1]), None, {"v": 4}),
        "a jitted helper, twice": Task(helper_twice, [2, 6], {"v": 3}),
        "eval_shape": Task(lambda s, x: jax.eval_shape(lambda: s.set("v", 3.0))),
        "scan": Task(lambda s, x: each(lambda x: fold(s, x), x), None, FOLDED),
        "fori_loop": Task(lambda s, x: lax.fori_loop(0, 4, lambda i, _: fold(s, x[i]), None), None, FOLDED),
        "while_loop": Task(
            lambda s, x: lax.while_loop(lambda i: i < x[2], lambda i: (s.add("n", 1.0), i + 1)[1], 0), 5, {"n": 5}
        ),
        "lax.map": Task(lambda s, x: lax.map(lambda x: (s.add("n", x), x)[1], x), X, {"n": X.sum()}),
        "cond": Task(lambda s, x: lax.cond(x[1] > 0, lambda: s.set("v", 3.0), lambda: s.set("v", 4.0)), None, {"v": 3}),
        "switch": Task(
            lambda s, x: lax.switch(x[1].astype(int), [lambda k=k: s.add("n", k) for k in (0.0, 1.0, 2.0)]),
            None,
            {"n": 2},
        ),
    },
    "derivatives": {
        "checkpoint": Task(lambda s, x: jax.grad(jax.checkpoint(counted(s)))(x), SLOPES, ONCE),
        "a stored statistic": Task(
            lambda s, x: jax.grad(lambda x: (s.set("v", lax.stop_gradient(x.mean())), x.sum())[1])(x),
            np.ones(4),
            {"v": X.mean()},
        ),
        "through a write and a read": Task(
            lambda s, x: jax.grad(lambda x: (s.set("v", x**2), s.get("v") ** 2)[1])(x[1]), 32, {"v": 4}
        ),
        "jvp": Task(lambda s, x: jax.jvp(counted(s), (x,), (jnp.ones(4),))[1], SLOPES.sum(), ONCE),
        "jacfwd": Task(lambda s, x: jax.jacfwd(counted(s))(x), SLOPES, ONCE),
        "hessian": Task(lambda s, x: jax.hessian(counted(s))(x), 6 * np.diag(X), ONCE),
        "an add in a forward rule": Task(lambda s, x: through_rule(x, forward=lambda: s.add("n", 1.0)), 3, ONCE),
        "an add in a backward rule": Task(lambda s, x: through_rule(x, backward=lambda g: s.add("n", g)), 3, {"n": 3}),
        "a write in a backward rule": Task(lambda s, x: through_rule(x, backward=lambda g: s.set("v", g)), 3, {"v": 3}),
    },
    "lanes": {
        "a common write": Task(lambda s, x: lanes(lambda x: s.set("v", lax.pmean(x, "i")))(x), None, {"v": X.mean()}),
        "an add": Task(lambda s, x: lanes(lambda x: s.add("n", x, "i"))(x), None, {"n": X.sum()}),
        "an add under a cond": Task(
            lambda s, x: lanes(lambda x: lax.cond(x > 0, lambda: s.add("n", 1.0), lambda: None))(x), None, {"n": 3}
        ),
        "writes that clash": Task(lambda s, x: lanes(lambda x: s.set("v", x))(x), REFUSED),
        "shard_map": Task(sharded_mean, None, {"v": X.mean()}),
    },
    "keys, logs": {
        "keys in lanes": Task(lambda s, x: distinct(lanes(lambda _: s.lane_key("i"))(x)), 4, needs="key"),
        "keys in a scan": Task(lambda s, x: distinct(each(lambda _: s.key(), x)), 4, needs="key"),
        "a log in a scan": Task(lambda s, x: each(s.log, x), X, needs="log"),
    },
}
#: With no transformation, every library must get these right. That shows that it is being used correctly.
CONTROLS = [
    Task(lambda s, x: (fold(s, x[1]), s.add("n", x[2]), s.get("v"))[2], 4, {"n": 5, "v": 4}),
    Task(lambda s, x: distinct(jnp.stack([s.key(), s.key()])), 2, needs="key"),
    Task(lambda s, x: [s.log(x[i]) for i in range(4)], X, needs="log"),
]
