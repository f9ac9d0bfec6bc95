"""The same programs, written with the library and JAX's own transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from equinox import internal as eqxi
from jax import lax

import effects as fx

from .programs import CUSTOM_SLOPE, LANE_FACTORS, THROW_FREQUENCY

get, put = fx.get_state, fx.set_state


@jax.custom_vjp
def tap(x):
    return x


tap.defvjp(lambda x: (tap(x), None), lambda _, g: (fx.add_state("/seen", g), (g,))[1])


@jax.custom_jvp
def rule_only(x):
    return x


rule_only.defjvp(lambda xs, ts: (fx.add_state("/forward", 1), (rule_only(*xs), ts[0]))[1])


class Compiler:
    def __init__(self, wrappers=True, axes=()):
        self.wrappers, self.axes = wrappers, axes

    def run(self, program, x, lane):
        for kind, *fields in program:
            y = getattr(self, kind.replace(" ", "_") + "_")(x, lane, *fields)
            x = x if y is None else y
        return x

    def function(self, body):
        return lambda x, lane: self.run(body, x, lane)

    def read_(self, x, lane, name):
        return x * 0.6 + jnp.sin(x * get(name)) * 0.5

    def read_sum_(self, x, lane, _):
        return self.read_(x, lane, "sum")

    def write_(self, x, lane, name):
        put(name, jnp.sin(x + get(name)))

    def write_mean_(self, x, lane, name):
        put(name, functools.reduce(lax.pmean, self.axes, jnp.sin(x)))

    def decay_(self, x, lane, name):
        put(name, get("a") * 0.5 + get("b") * 0.25 + 0.1)

    def tick_(self, x, lane, _):
        put("n", get("n") + 1)

    def add_(self, x, lane, _):
        fx.add_state("sum", jnp.sin(x) * 0.125)

    def count_(self, x, lane, _):
        fx.add_state("k", 1)

    def count_once_(self, x, lane, _):
        fx.add_state("k", 1000, shared=True)

    def add_at_(self, x, lane, _):
        fx.add_state("sums", jnp.sin(x) * 0.125, at=lane)  # lane 3 is out of range

    def count_at_(self, x, lane, _):
        fx.add_state("counts", 1, at=jnp.stack([lane % 2, -lane]))

    def max_(self, x, lane, _):
        fx.max_state("high", lax.stop_gradient(x))

    def min_at_(self, x, lane, _):
        fx.min_state("lows", lax.stop_gradient(x) - 1, at=lane % 2)

    def add_to_lows_(self, x, lane, _):
        fx.add_state("lows", 0.5, at=lane)

    def set_at_(self, x, lane, name):
        put("cells", jnp.sin(x), at=lane % 2 if name == "a" else lane // 2)

    def read_rows_(self, x, lane, name):
        return x * 0.6 + jnp.sin(x * get("sums" if name == "a" else "cells")[lane % 2]) * 0.5

    def read_extremes_(self, x, lane, name):
        return x * 0.6 + jnp.sin(x * (get("high") if name == "a" else get("lows")[0])) * 0.5

    def log_once_(self, x, lane, name):
        fx.log(name, get("a"), shared=True)

    def log_(self, x, lane, name):
        fx.log(name, x)

    def draw_(self, x, lane, _):
        fx.log("/keys", jax.random.key_data(fx.next_key()))

    def tap_(self, x, lane, _):
        return tap(x)

    def rule_only_(self, x, lane, _):
        return rule_only(x)

    def throw_(self, x, lane, option):
        name, source = option
        fx.throw(name, x * 0.5, when=jnp.sin(THROW_FREQUENCY * x) > 0.5 if source == "x" else get("n") % 2 == 1)
        return x * 0.9 + 0.2

    def catch_(self, x, lane, name, body, clause):
        return fx.catch(self.function(body), {name: lambda value: self.run(clause, value + 0.3, lane)})(x, lane)

    def wrapped(self, wrapper, body):
        return wrapper(self.function(body)) if self.wrappers else self.function(body)

    def jit_(self, x, lane, _, body):
        return self.wrapped(jax.jit, body)(x, lane)

    def checkpoint_(self, x, lane, _, body):
        return self.wrapped(jax.checkpoint, body)(x, lane)

    def scope_(self, x, lane, name, body):
        with fx.scope(name):
            return self.run(body, x, lane)

    def reuse_(self, x, lane, _, body):
        block = self.wrapped(jax.jit, body)
        return fx.scope("q")(block)(fx.scope("p")(block)(x, lane), lane)

    def scan_(self, x, lane, length, body):
        return lax.scan(lambda x, _: (self.run(body, x, lane), None), x, length=length, reverse=length == 3)[0]

    def fori_(self, x, lane, length, body):
        return lax.fori_loop(0, length, lambda _, x: self.run(body, x, lane), x)

    def cond_(self, x, lane, source, if_false, if_true):
        taken = (lane if source == "lane" else get("n")) % 2 == 1
        return lax.cond(taken, self.function(if_true), self.function(if_false), x, lane)

    def while_(self, x, lane, source, body, loop=lax.while_loop):
        trips = ((lane if source == "lane" else get("n")) + 1) % 3
        return loop(lambda c: c[0] < trips, lambda c: (c[0] + 1, self.run(body, c[1], lane)), (0, x))[1]

    def lax_while_(self, *args):
        return self.while_(*args, functools.partial(eqxi.while_loop, kind="lax"))

    def bounded_while_(self, *args):
        return self.while_(*args, functools.partial(eqxi.while_loop, kind="bounded", max_steps=3, base=2))

    def checkpointed_while_(self, *args):
        return self.while_(*args, functools.partial(eqxi.while_loop, kind="checkpointed", checkpoints=1))

    def checkpointed_scan_(self, x, lane, length, body):
        step = lambda x, _: (self.run(body, x, lane), None)
        return eqxi.scan(step, x, None, length, kind="checkpointed", checkpoints=1)[0]

    def in_lanes(self, x, lane, name, body, mapped):
        inner = Compiler(self.wrappers, (*self.axes, name)).function(body)
        ys = mapped(inner)(x * np.array(LANE_FACTORS, x.dtype), 2 * lane + np.arange(2, dtype=lane.dtype))
        return ys[0] * 0.75 + ys[1] * 0.25

    def vmap_(self, x, lane, _, body):
        name = f"lanes{len(self.axes)}"
        return self.in_lanes(x, lane, name, body, lambda f: jax.vmap(f, axis_name=name))

    def shard_map_(self, x, lane, check_vma, body):
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",)), jax.P("d")

        def mapped(f):
            def shard(x, lane):
                return f(x[0], lane[0])[None]

            return jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)

        return self.in_lanes(x, lane, "d", body, mapped)

    def grad_(self, x, lane, _, body):
        y, slope = jax.value_and_grad(self.function(body))(x, lane)
        return y * 0.5 + jnp.sin(slope) * 0.5

    def jvp_(self, x, lane, _, body):
        y, slope = jax.jvp(lambda x: self.run(body, x, lane), (x,), (jnp.ones_like(x),))
        return y * 0.5 + jnp.sin(slope) * 0.5

    def jacfwd_(self, x, lane, _, body):
        slopes, y = jax.jacfwd(lambda v: (self.run(body, v[0], lane),) * 2, has_aux=True)(jnp.stack([x, x]))
        return y * 0.5 + jnp.sin(slopes[0]) * 0.5

    def custom(self, reads, body):
        def function(x, lane):
            y = x * 0.9 + (get("a") * 0.25 if reads else 0.0)
            self.run(body, x, lane)
            return y

        return function

    def custom_jvp_(self, x, lane, reads, body):
        f = jax.custom_jvp(self.custom(reads, body))
        f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * CUSTOM_SLOPE))
        return f(x, lane)

    def custom_vjp_(self, x, lane, reads, body):
        f = jax.custom_vjp(self.custom(reads, body))
        f.defvjp(lambda *args: (f(*args), None), lambda _, g: (g * CUSTOM_SLOPE, None))
        return f(x, lane)
