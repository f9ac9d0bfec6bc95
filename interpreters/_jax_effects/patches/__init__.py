"""The wrappers that make JAX call this library.

JAX has no extension point for a new kind of effect, so importing the library wraps some of its functions for the whole
process. `installation` is the table of these hooks. Each wrapper takes the original function as its first argument, and
calls it unchanged when there is no handler or context.
"""
