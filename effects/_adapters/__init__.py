"""Other libraries' modules, with their parameters, state and keys in slots.

Each adapter (`nnx`, `equinox`, `linen`, `haiku`) turns a module into a `module.Module`: a pure function of a flat dict
of arrays, with no arrays of its own. A `layer.Layer` reads those arrays from slots, calls that function and writes back
what has changed. `tracing` jits the function, so that it is known what a call needs before the call is made, and
layers that look alike are traced once. `initial_values` serves `.init`.

An adapter imports its library only when it is called.
"""
