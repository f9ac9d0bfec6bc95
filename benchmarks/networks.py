"""Steps, tracing and start-up of a linear + BatchNorm network, beside the peers."""

import functools

import jax
import numpy as np

from .contenders import BY_HAND, OURS, PEERS
from .timing import cold, per_call, print_table, seconds, side_by_side

EVERYONE = OURS | BY_HAND | PEERS
#: name: (widths, batch)
SIZES = {
    "4 layers": ((16,) * 5, 8),
    "32 layers": ((16,) * 33, 8),
    "256 layers": ((16,) * 257, 8),
    "4 wide": ((1024,) * 5, 256),
    "32 different": (tuple(range(16, 49)), 8),
}
MODES = {"training": True, "inference": False}


def built(names, size):
    widths, batch = SIZES[size]
    x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(batch, widths[0])), "float32")
    return {name: EVERYONE[name](widths) for name in names}, x


def steps():
    names, tables = [name for name in EVERYONE if name != "own jitted block"], {}
    for mode, training in MODES.items():
        tables[mode] = {}
        for size in list(SIZES)[:4]:
            models, x = built(names, size)
            calls = {name: model.stepper(model.init(x), training) for name, model in models.items()}
            tables[mode][size] = per_call({name: functools.partial(call, x) for name, call in calls.items()})
        print_table(f"Jitted step, {mode}", tables[mode], "µs", 1e6)
    return tables


def tracing():
    names, tables = [name for name in EVERYONE if name not in ("Store", "by hand, donated")], {}
    for mode, training in MODES.items():
        tables[mode] = {}
        for size in [size for size in SIZES if size != "4 wide"]:
            models, x = built(names, size)
            traces = {
                name: functools.partial(model.trace, model.init(x), x, training) for name, model in models.items()
            }
            tables[mode][size] = side_by_side({name: functools.partial(cold, call) for name, call in traces.items()}, 5)
        print_table(f"Tracing, {mode}", tables[mode], "ms", 1e3)
    return tables


def start_up():
    names, sizes = [name for name in EVERYONE if name != "by hand, donated"], list(SIZES)[:3]

    def first_step(model, x, training):
        state = model.init(x)
        jax.clear_caches()
        return seconds(lambda: model.stepper(state, training)(x))

    def table(measure):
        columns = {}
        for size in sizes:
            models, x = built(names, size)
            columns[size] = side_by_side({name: functools.partial(measure, m, x) for name, m in models.items()}, 3)
        return columns

    print_table("First init", table(lambda model, x: cold(lambda: model.init(x))), "ms", 1e3)
    for mode, training in MODES.items():
        print_table(f"First step, {mode}", table(functools.partial(first_step, training=training)), "ms", 1e3)


def eager():
    for mode, training in MODES.items():
        columns = {}
        for size in list(SIZES)[:3]:
            models, x = built(["with_state", "own jitted block", "Haiku"], size)
            calls = {name: model.stepper(model.init(x), training, jit=lambda f: f) for name, model in models.items()}
            columns[size] = per_call({name: functools.partial(call, x) for name, call in calls.items()}, rounds=5)
        print_table(f"Un-jitted step, {mode}", columns, "ms", 1e3)
