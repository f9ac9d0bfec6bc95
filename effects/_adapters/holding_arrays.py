"""The layer for a module that holds its own arrays, as those of NNX and Equinox do."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .layer import Layer
from .module import Arrays, Module, is_library_module, shapes_of
from .tracing import program_of


def layer_of(name: str, source: Any, split: Callable[[Any], Any]) -> Layer:
    """For a library whose modules hold their arrays. `source` is such a module, or a function from a key to one.

    `split` takes a module apart into a `Module`, its arrays, and the function that `unwrap` calls on such arrays.
    """
    if not callable(source) or isinstance(source, type) or is_library_module(source):
        module, arrays, rebuild = split(source)
        return Layer(name, module, rebuild, arrays, shapes_of(arrays))
    maker = program_of(_Maker(source, split))
    arrays = maker.trace_create(jax.random.key(0), None).outputs
    module, rebuild = maker.module.found  # type: ignore
    return Layer(name, module, rebuild, {}, shapes_of(arrays), maker)


@dataclasses.dataclass(frozen=True)
class _Maker(Module):
    """A function from a key to a module."""

    function: Callable[[jax.Array], Any]
    split: Callable[[Any], Any]
    #: Filled in by the first trace: what `split` gives besides the arrays.
    found: list[Any] = dataclasses.field(default_factory=list, compare=False)

    def create(self, key: jax.Array, call: None) -> Arrays:
        module, arrays, rebuild = self.split(self.function(key))
        self.found[:] = module, rebuild
        return arrays
