"""Small uses of a large state, and of a `Store`."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import effects as fx

from .networks import built
from .timing import per_call, print_table


def looking(size):
    """A step followed by a look at one small slot that it writes, over the same by hand with donation."""
    models, x = built(["Store", "by hand"], size)
    model, own = models.values()
    store = fx.Store(model.init(x))
    step = store.jit(lambda x: model.effectful_step(x, True))
    by_hand, state = jax.jit(lambda state, x: own.step(state, x, True)[1], donate_argnums=0), [own.init(x)]

    def looks_by_hand():
        state[0] = by_hand(state[0], x)
        return np.array(state[0][1][0]["mean"])

    calls = {"looks": lambda: (step(x), np.array(store["layer0/norm/mean"])), "waits": lambda: np.array(step(x))}
    times = per_call(calls | {"by hand": looks_by_hand})
    return {
        "a step that is awaited": times["looks"] / times["waits"],
        "the same by hand": times["looks"] / times["by hand"],
    }


def one_of(count):
    state = {f"layer{n}/w": jnp.zeros(3) + n for n in range(count)}
    add = fx.with_state(lambda: fx.set_state("layer7/w", fx.get_state("layer7/w") + 1))

    numbers = itertools.count()

    def typo():
        """With names that no earlier call has seen."""
        with contextlib.suppress(fx.EffectError):
            fx.with_state(lambda: fx.get_state("layre7/w"))(state | {f"new{next(numbers)}": 0})

    return per_call(
        {"an un-jitted call that touches one": lambda: add(state)[0], "the refusal of a typo": typo}, rounds=5
    )


def overheads():
    print_table(
        "Looking at a slot after each step", {size: looking(size) for size in ("4 layers", "32 layers")}, "times", 1
    )
    print_table("Slots in the state", {f"{count:,}": one_of(count) for count in (10, 1000, 100_000)}, "ms", 1e3)
