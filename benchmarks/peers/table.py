"""Prints how many tasks each library gets right. Each runs bare and under `jit`, and the worse outcome counts."""

import argparse
import collections
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from .libraries import LIBRARIES
from .tasks import CONTROLS, REFUSED, START, TASKS, X

#: From best to worst.
OUTCOMES = ["right", "not offered", "error", "silently wrong"]


def outcome(library, task, jit):
    run, offers = LIBRARIES[library]
    if task.needs not in ("get", *offers):
        return "not offered"
    try:  # a leaked tracer raises when it is read, so it counts as an error
        out, state, logged = run(task.run, jax.tree.map(jnp.float32, START), jnp.array(X), jit)
        got = jax.tree.map(np.asarray, [logged if task.needs == "log" else out, *map(state.get, START)])
    except ImportError:
        raise
    except Exception:
        return "right" if task.gives is REFUSED else "error"
    pairs = zip(got, [task.gives, *(START | task.changes).values()], strict=True)
    is_right = task.gives is not REFUSED and all(
        a is b or (np.shape(a) == np.shape(b) and np.allclose(a, b)) for a, b in pairs
    )
    return "right" if is_right else "silently wrong"


def outcomes(library):
    def worst(task):
        return max((outcome(library, task, jit) for jit in (lambda f: f, jax.jit)), key=OUTCOMES.index)

    jax.config.update("jax_num_cpu_devices", 2)
    assert all(worst(control) in OUTCOMES[:2] for control in CONTROLS), f"{library} is not being used correctly"
    return {group: {name: worst(task) for name, task in tasks.items()} for group, tasks in TASKS.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES))
    parser.add_argument("--tasks", action="store_true", help="also list each task that is not right")
    options = parser.parse_args()
    # A process for each library, so that none runs with another's hooks.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        found = dict(zip(options.libraries, pool.map(outcomes, options.libraries), strict=True))
    headings = [f"JAX {jax.__version__}", *(f"{group} ({len(tasks)})" for group, tasks in TASKS.items()), *OUTCOMES]
    print(f"| {' | '.join(headings)} |\n|---|" + "--:|" * (len(headings) - 1))
    for library, groups in found.items():
        counts = [collections.Counter(group.values()) for group in groups.values()]
        totals = sum(counts, collections.Counter())
        print("|", " | ".join(map(str, [library, *(c["right"] for c in counts), *(totals[o] for o in OUTCOMES)])), "|")
    for library, groups in found.items() if options.tasks else ():
        for group, results in groups.items():
            print(
                *(f"{library}: {group}: {name}: {o}\n" for name, o in results.items() if o != "right"), sep="", end=""
            )
