"""Prints Markdown tables of timings taken side by side."""

import argparse
import importlib
import os
import platform

import jax
import matplotlib.pyplot as plt

#: For each file, its sections. A file is imported only if it is needed, since Flax NNX may not work on the newest JAX.
FILES = {
    "networks": ["steps", "tracing", "start_up", "eager"],
    "adapters": ["adapters", "compiled_steps", "resuming"],
    **{name: [name] for name in ("interfaces", "overheads", "decoding", "other_effects", "updates", "rare_logs")},
    **{name: [name] for name in ("handlers", "solvers")},
    "scaling": ["scaling", "footprint"],
}
SECTIONS = {section: file for file, sections in FILES.items() for section in sections}


def chart(results, path):
    from .contenders import OURS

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
results = {name: getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)() for name in wanted}
if options.chart:
    chart(results, options.chart)
