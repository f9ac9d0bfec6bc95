"""Prints Markdown tables of timings taken side by side."""

import argparse
import os
import platform

import jax
import matplotlib.pyplot as plt

from .contenders import OURS
from .handlers import handlers
from .networks import eager, start_up, steps, tracing
from .other_effects import other_effects
from .rare_logs import rare_logs
from .scaling import footprint, scaling
from .solvers import solvers
from .updates import updates

NETWORKS = steps, tracing, start_up, eager
FEATURES = other_effects, updates, rare_logs, handlers, solvers
SECTIONS = {section.__name__: section for section in (*NETWORKS, *FEATURES, scaling, footprint)}


def chart(results, path):
    _, panels = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
    for panel, section, label, scale in zip(
        panels, ["steps", "tracing"], ["step, µs", "tracing, ms"], [1e6, 1e3], strict=True
    ):
        times = dict(sorted(results[section]["training"]["32 layers"].items(), key=lambda item: -item[1]))
        names = [f"jax-effects: {name}" if name in OURS else name for name in times]
        colours = ["tab:blue" if name in OURS else "silver" for name in times]
        panel.bar_label(panel.barh(names, [time * scale for time in times.values()], color=colours), fmt=" {:,.0f}")
        panel.set(title=f"Training, 32 layers: {label}", xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    plt.savefig(path, dpi=100)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=f"any of {', '.join(SECTIONS)}; default: all")
parser.add_argument("--chart", metavar="FILE", help="also draw the steps and tracing sections")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"no such section: {', '.join(sorted(unknown))}")
wanted = dict.fromkeys([*options.sections, *(["steps", "tracing"] if options.chart else [])])
print(
    f"JAX {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
)
results = {name: SECTIONS[name]() for name in wanted}
if options.chart:
    chart(results, options.chart)
