"""Leaving a scan early, and calling jitted functions under handlers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import effects as fx

from .timing import cold, per_call, print_table, side_by_side

#: name: (steps, width, batch)
BODIES = {"scalar": (100_000, 1, 1), "width 16": (20_000, 16, 1), "width 256, batch 64": (500, 256, 64)}


def recurrence(w, x, stop_at, steps, throws):
    """The throw comes first, so that all of a step's work has to be skipped."""

    def step(x, number):
        if throws:
            fx.throw("stop", x, when=number >= stop_at)
        return jnp.tanh(x @ w if len(w) > 1 else x * w) + 0.1, None

    def run():
        return lax.scan(step, x, jnp.arange(steps))[0]

    return (fx.catch(run, {"stop": lambda x: x}) if throws else run)().sum()


def temporary_bytes(jitted, *args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def scan_ratios(steps, width, batch):
    w, x = jax.random.normal(jax.random.key(0), (width, width)) * 1.5 / width**0.5, jnp.ones((batch, width))
    ours, plain = (functools.partial(recurrence, steps=steps, throws=throws) for throws in (True, False))
    ours, plain, our_gradient, gradient = map(jax.jit, [ours, plain, jax.grad(ours), jax.grad(plain)])
    times = per_call(
        {
            "plain": functools.partial(plain, w, x, steps),
            "early": functools.partial(ours, w, x, steps // 100),
            "never": functools.partial(ours, w, x, steps),
            "gradient": functools.partial(gradient, w, x, steps),
            "our gradient": functools.partial(our_gradient, w, x, steps),
        }
    )
    return {
        "throws after 1% of its steps": times["early"] / times["plain"],
        "never throws": times["never"] / times["plain"],
        "its gradient": times["our gradient"] / times["gradient"],
        "its gradient's memory": temporary_bytes(our_gradient, w, x, steps) / temporary_bytes(gradient, w, x, steps),
    }


def many_throws(count):
    def f(x):
        for number in range(count):
            fx.throw("stop", x, when=x > number)
            fx.add_state("steps", 1)
            x = jnp.sin(x)
        return x

    return jax.make_jaxpr(fx.with_state(fx.catch(f, {"stop": lambda x: x})))({"steps": 0}, 1.0)


def calls_under_handlers():
    factor = fx.operation(lambda: 2.0)
    uses, ignores, x = jax.jit(lambda x: x * factor()), jax.jit(lambda x: x * 2.0), jnp.ones(3)
    lasting = fx.handle({factor: lambda: 3.0})

    def plain():
        return [ignores(x) for _ in range(100)]

    def fresh():
        with fx.handle({factor: lambda: 3.0}):
            return ignores(x)

    calls = {
        "inside an open handler that it does not use": lasting(plain),
        "inside an open handler that it uses": lasting(lambda: [uses(x) for _ in range(100)]),
        "with a fresh handler that it does not use": lambda: [fresh() for _ in range(100)],
    }
    times = per_call({"plain": plain} | calls)
    return {name: times[name] / times["plain"] for name in calls}


def handlers():
    print_table(
        "A scan with a throw", {name: scan_ratios(*size) for name, size in BODIES.items()}, "times a plain one", 1
    )
    counts = {f"{count:,}": functools.partial(cold, functools.partial(many_throws, count)) for count in (100, 1000)}
    print_table("Tracing", {count: {"throws": time} for count, time in side_by_side(counts, 3).items()}, "ms", 1e3)
    print_table("A jitted call", {"time": calls_under_handlers()}, "times a plain one", 1)
