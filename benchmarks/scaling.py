"""How time and memory grow, and what importing the library costs other code."""

import functools
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
from jax import lax

import effects as fx

from .timing import cold, print_table, side_by_side


def tick(name):
    fx.set_state(name, fx.get_state(name, init=0.0) + 1)


def many_slots(count):
    return lambda: lax.scan(lambda *_: (None, [tick(f"slot{i}") for i in range(count)]), None, length=2)


def many_calls(count):
    return lambda: [tick("slot") for _ in range(count)]


def many_layers(count):
    block = jax.jit(lambda: tick("slot"))
    return lambda: [fx.scope(f"layer{i}")(block)() for i in range(count)]


def deep_stack(count):
    def layer(x, _):
        return fx.nn.linear(x, 4, name="linear"), None

    return lambda: fx.scan(layer, jnp.ones(4), length=count, state_axes={"*": 0})


def nested(depth):
    f = functools.partial(tick, "slot")
    wrappers = [jax.jit, jax.checkpoint, lambda f: lambda: lax.scan(lambda *_: (None, f()), None, length=2)]
    wrappers.append(lambda f: lambda: lax.cond(True, f, lambda: jax.eval_shape(f)))
    for level in range(depth):
        f = wrappers[level % 4](lambda f=f: (f(), None)[1])
    return f


def tracer(f):
    state = jax.eval_shape(fx.with_state(f).init, jax.random.key(0))
    return lambda: jax.jit(fx.with_state(f)).trace(state) and None


def plain(count):
    def step(xs, _):
        return [x + 1 for x in xs], None

    return lambda: jax.jit(lambda xs: lax.scan(step, xs, length=2)).trace([0.0] * count) and None


def peak_bytes(action):
    jax.clear_caches()
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling():
    programs = {
        "slots, in a scan": many_slots,
        "calls": many_calls,
        "jitted layers": many_layers,
        "fx.scan depth": deep_stack,
    }
    actions = {
        f"{count:,}": {name: tracer(make(count)) for name, make in programs.items()} | {"plain JAX scan": plain(count)}
        for count in (1000, 10_000)
    }

    def timed(actions):
        return side_by_side({name: functools.partial(cold, action) for name, action in actions.items()}, 3)

    print_table("Tracing", {count: timed(row) for count, row in actions.items()}, "ms", 1e3)
    peaks = {count: {name: peak_bytes(action) for name, action in row.items()} for count, row in actions.items()}
    print_table("Peak memory of tracing", peaks, "MB", 1e-6)
    depths = {f"depth {depth}": timed({"nested constructs": tracer(nested(depth))}) for depth in (4, 8, 16)}
    print_table("Tracing", depths, "ms", 1e3)


STORE_MEMORY = """
import pathlib, re, jax, jax.numpy as jnp, effects as fx
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
def step():
    fx.set_state("written", fx.get_state("written") * 0.5 + fx.get_state("read"))
def run(size):
    store = fx.Store({"written": jnp.ones(size), "read": jnp.full(size, 2.0)})
    jitted = store.jit(step)
    for _ in range(3):
        jitted()
    jax.block_until_ready(store["written"])
run(8)
baseline = peak()
run(125_000_000)
print(peak() - baseline)
"""

PLAIN_TRACING = """
import jax, jax.numpy as jnp
from benchmarks.timing import cold, side_by_side
from _jax_effects.patches import installation
def network(x):
    for _ in range(30):
        x = jax.nn.relu(jax.lax.scan(lambda c, _: (jnp.tanh(c @ c) + c.mean(), None), x, length=2)[0])
    return x.sum()
def measure(install):
    install()
    return cold(lambda: jax.jit(jax.grad(network)).trace(jnp.ones((4, 4))) and None)
times = side_by_side({0: lambda: measure(installation.uninstall), 1: lambda: measure(installation.install)}, 61)
print(*times.values())
"""


def in_new_process(code):
    return [float(word) for word in subprocess.check_output([sys.executable, "-c", code], text=True).split()]


def footprint():
    print_table("Store", {"peak above the baseline": {"1 GB of state": in_new_process(STORE_MEMORY)[0]}}, "GB", 1e-9)
    times = dict(zip(["without the hooks", "with the hooks"], in_new_process(PLAIN_TRACING), strict=True))
    print_table("Plain JAX", {"tracing": times}, "ms", 1e3)
