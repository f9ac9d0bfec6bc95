"""Three layers, enough for a small model. Their arithmetic is jitted, so repeated layers are traced once."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from interpreters.errors import refusal
from interpreters.hooks import context_free

from .keys import next_key
from .scopes import check_name
from .state import get_state, param, set_state

__all__ = ["batch_norm", "dropout", "linear"]


@functools.partial(jax.jit, static_argnums=1)
@context_free
def _lecun_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.nn.initializers.lecun_normal()(key, shape, jnp.float32)


def _zeros(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _ones(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.ones(shape, jnp.float32)


def _along(vector: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, [size if i == axis else 1 for i, size in enumerate(like.shape)], [axis])


def linear(x: Any, features: int, *, name: str) -> jax.Array:
    """`x @ w + b` over the last axis, with the params `w` (LeCun normal) and `b` (zeros) in the scope `name`."""
    name = check_name(name, "layer")
    if not np.ndim(x) or not isinstance(features, int | np.integer) or features < 0:
        raise refusal(f"The layer '{name}' needs an input with a feature axis and a whole number of features.")
    w = param(f"{name}/w", _lecun_normal, (np.shape(x)[-1], features))
    return _linear(x, w, param(f"{name}/b", _zeros, (features,)))


@jax.jit
@context_free
def _linear(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        y = x @ w
        return y + _along(b, y, y.ndim - 1)


def batch_norm(
    x: Any,
    *,
    name: str,
    training: bool,
    momentum: Any = 0.99,
    epsilon: Any = 1e-5,
    axis: int = -1,
    axis_name: Hashable = None,
) -> jax.Array:
    """Normalises each feature along `axis` over all other axes, and over the lanes of `axis_name`.

    It keeps the slots `mean` and `var` and the params `scale` and `bias` in the scope `name`, with Flax's numbers.
    """
    name, shape = check_name(name, "layer"), np.shape(x)
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise refusal(f"The layer '{name}' has axis={axis!r}, but its input has the shape {shape}.")
    axis, features = axis % len(shape), (shape[axis],)
    scale, bias = param(f"{name}/scale", _ones, features), param(f"{name}/bias", _zeros, features)
    mean = get_state(f"{name}/mean", lambda key: _zeros(key, features))
    var = get_state(f"{name}/var", lambda key: _ones(key, features))
    for slot, value in ("mean", mean), ("var", var):
        if getattr(value, "shape", None) != features:
            raise refusal(f"'{name}/{slot}' must have the shape {features} of the features. It has {np.shape(value)}.")
    if not _is_training(training, name):
        return _normalise(x, mean, var, scale, bias, epsilon, axis)
    numbers = (momentum, epsilon)
    y, mean, var = _train(x, mean, var, scale, bias, *numbers, axis, axis_name)
    set_state(f"{name}/mean", mean)
    set_state(f"{name}/var", var)
    return y


def _is_training(training: Any, name: str) -> bool:
    if isinstance(training, jax.core.Tracer) or not isinstance(training, int | np.bool_ | jax.Array):
        raise refusal(f"training= of '{name}' must be a Python bool. Under jit, make it static. Got {training!r}.")
    return bool(training)


def _normalised(x: jax.Array, mean: Any, var: Any, scale: Any, bias: Any, epsilon: Any, axis: int) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        factor = lax.rsqrt(var + epsilon) * scale
        y = (x - _along(mean, x, axis)) * _along(factor, x, axis) + _along(bias, x, axis)
        return y.astype(jnp.result_type(x, scale, bias))


_normalise = jax.jit(context_free(_normalised), static_argnums=6)


@functools.partial(jax.jit, static_argnums=(7, 8))
@context_free
def _train(
    x: jax.Array, mean: Any, var: Any, scale: Any, bias: Any, momentum: Any, epsilon: Any, axis: int, lanes: Hashable
) -> tuple[jax.Array, jax.Array, jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        others = [i for i in range(x.ndim) if i != axis]
        moments = wide.mean(others), lax.square(wide).mean(others)
        batch_mean, square = moments if lanes is None else lax.pmean(moments, lanes)
        batch_var = jnp.maximum(0.0, square - lax.square(batch_mean))

        def running(old: jax.Array, new: jax.Array) -> jax.Array:
            return (momentum * old + (1 - momentum) * new).astype(old.dtype)

        y = _normalised(x, batch_mean, batch_var, scale, bias, epsilon, axis)
        return y, running(mean, batch_mean), running(var, batch_var)


def dropout(x: Any, rate: Any, *, training: bool) -> Any:
    """Zeroes each element with probability `rate` and scales up the rest. Outside training it draws no key."""
    is_number = isinstance(rate, int | float | np.number)
    if is_number and not 0 <= rate <= 1:
        raise refusal(f"The rate of 'dropout' must be between 0 and 1. Got {rate}.")
    if not _is_training(training, "dropout") or (is_number and rate == 0):
        return x
    return _dropout(next_key(), x, rate)


@jax.jit
@context_free
def _dropout(key: jax.Array, x: jax.Array, rate: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        keep = 1.0 - rate
        scaled = x / jnp.where(keep > 0, keep, 1).astype(jnp.result_type(x, float))
        return jnp.where(jax.random.bernoulli(key, keep, x.shape), scaled, 0)
