"""Side-by-side timing. Rounds alternate between the contenders, so that a noisy machine slows all alike."""

import gc
import itertools
import statistics
import time

import jax
import numpy as np


def seconds(action):
    gc.collect()
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def side_by_side(measures, rounds):
    """The median of each measure, a function that gives seconds. None is repeated once it has had 10 seconds."""
    samples = {name: [] for name in measures}
    for _, (name, measure) in itertools.product(range(rounds), measures.items()):
        if sum(samples[name]) < 10:
            samples[name].append(measure())
    return {name: statistics.median(values) for name, values in samples.items()}


def per_call(calls, rounds=15, round_seconds=0.05):
    """Seconds for one call of each function, once it is warm."""

    def measure(call):
        jax.block_until_ready([call(), call()])
        count = max(1, int(round_seconds / seconds(call)))

        def repeated():
            start = time.perf_counter()
            for _ in range(count):
                result = call()
            jax.block_until_ready(result)
            return (time.perf_counter() - start) / count

        return repeated

    return side_by_side({name: measure(call) for name, call in calls.items()}, rounds)


def cold(action):
    """Seconds for `action` with all of JAX's caches empty."""
    jax.clear_caches()
    return seconds(action)


def print_table(title, columns, unit, scale):
    """`columns` maps each heading to {row: seconds}. Prints Markdown."""
    print(f"\n| {title}, {unit} | " + " | ".join(columns) + " |\n|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values())):
        values = [column[row] * scale for column in columns.values()]
        print(f"| {row} | " + " | ".join(f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in values) + " |", flush=True)


def print_ratios(title, pairs, sizes):
    """`pairs` maps each row to a function that gives two calls for a size: ours, and the one written by hand."""
    columns = {heading: {} for heading in sizes}
    for (heading, size), (row, make) in itertools.product(sizes.items(), pairs.items()):
        ours, by_hand = make(*size)
        jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, 1e-4, 1e-4), ours(), by_hand())
        times = per_call({"ours": ours, "by hand": by_hand}, rounds=9, round_seconds=0.03)
        columns[heading][row] = times["ours"] / times["by hand"]
    print_table(title, columns, "times the version by hand", 1)
