"""Three layers, enough for a small model.

Their arithmetic is jitted, so that repeated layers are traced once, and uses `lax`, which traces faster than `jnp`.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.core.errors import refusal
from _jax_effects.core.traces import is_traced
from effects._keys import next_key
from effects._names.scopes import check_name
from effects._operations import operation
from effects._state.calls import get_state, param, set_state
from effects._state.declarations import is_initializing
from effects._state.locating import locate


@functools.partial(jax.jit, static_argnums=1)
@context_free
def _lecun_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.nn.initializers.lecun_normal()(key, shape, jnp.float32)


def _zeros(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    return jnp.zeros(shape, dtype)


def _ones(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.ones(shape, jnp.float32)


def _along(vector: Any, like: jax.Array, axis: int) -> jax.Array:
    shape = [size if index == axis else 1 for index, size in enumerate(like.shape)]
    return lax.broadcast_in_dim(_as(vector, like.dtype), shape, [axis])


def _as(value: Any, dtype: Any) -> jax.Array:
    return value if hasattr(value, "dtype") and value.dtype == dtype else lax.convert_element_type(value, dtype)


def _common_dtype(*arrays: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


@operation
def linear(x: Any, features: int, *, name: str) -> jax.Array:
    """A dense layer: `x @ w + b` over the last axis.

    Args:
        x: The input, with its features last.
        features: The number of features of the output.
        name: The scope of the parameters `w`, which starts as LeCun normal, and `b`, which starts at zero.

    Returns:
        The output, with the other axes of `x`.

    Raises:
        EffectError: If `x` has no axes, or the stored parameters have other shapes.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> layer = fx.with_state(lambda x: fx.nn.linear(x, 4, name="dense"))
        >>> layer.init(jax.random.key(0), jnp.ones(3))["params/dense/w"].shape
        (3, 4)
    """
    name = check_name(name, "layer")
    if not np.ndim(x) or not isinstance(features, int | np.integer) or features < 0:
        raise refusal(f"The layer '{name}' needs an input with a feature axis and a whole number of features.")
    w = param(f"{name}/w", _lecun_normal, (np.shape(x)[-1], features))
    return _linear(x, w, param(f"{name}/b", _zeros, (features,)))


@jax.jit
@context_free
def _linear(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    dtype = _common_dtype(x, w, b)
    y = lax.dot_general(_as(x, dtype), _as(w, dtype), (([x.ndim - 1], [0]), ([], [])))
    return lax.add(y, _along(b, y, y.ndim - 1))


@operation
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
    """Normalises each feature over the batch, and keeps running statistics. The defaults are Flax's.

    Args:
        x: The input.
        name: The scope of the parameters `scale` and `bias`, and of the slots `mean` and `var`.
        training: If True, uses and records the batch's statistics. If False, uses the recorded ones.
        momentum: The share of the old statistics that is kept at each update.
        epsilon: Is added to the variance.
        axis: The axis of the features. All other axes belong to the batch.
        axis_name: The name of a `vmap` or `shard_map` axis, or several, whose lanes also belong to the batch.

    Returns:
        The normalised input.

    Raises:
        EffectError: If `training` is traced, or an axis does not exist. Also in training under lanes that `axis_name`
            does not name, since they would write different statistics.

    Example:
        >>> import jax.numpy as jnp, effects as fx
        >>> norm = fx.with_state(lambda x: fx.nn.batch_norm(x, name="norm", training=True, momentum=0.5))
        >>> x = jnp.array([[2.0], [6.0]])
        >>> norm(norm.init(None, x), x)[1]["norm/mean"].tolist()
        [2.0]
    """
    name, shape = check_name(name, "layer"), np.shape(x)
    if not isinstance(axis, int | np.integer) or not -len(shape) <= axis < len(shape):
        raise refusal(f"The layer '{name}' has axis={axis!r}, but its input has the shape {shape}.")
    axis, features = axis % len(shape), (shape[axis],)
    scale, bias = param(f"{name}/scale", _ones, features), param(f"{name}/bias", _zeros, features)
    is_complex = jnp.iscomplexobj(x)
    mean = get_state(f"{name}/mean", lambda key: _zeros(key, features, jnp.complex64 if is_complex else jnp.float32))
    var = get_state(f"{name}/var", lambda key: _ones(key, features))
    for slot, value in ("mean", mean), ("var", var):
        if getattr(value, "shape", None) != features:
            raise refusal(f"'{name}/{slot}' must have the shape {features} of the features. It has {np.shape(value)}.")
    if is_complex != jnp.iscomplexobj(mean):
        raise refusal(f"'{name}/mean' must be complex exactly if the input is. It has the dtype {mean.dtype}.")
    if not _is_training(training, name):
        return _normalise(x, mean, var, scale, bias, epsilon, axis)
    y, mean, var = _train(x, mean, var, scale, bias, momentum, epsilon, axis, _bound_axes(axis_name, name))
    set_state(f"{name}/mean", mean)
    set_state(f"{name}/var", var)
    return y


def _bound_axes(axis_name: Any, name: str) -> tuple[Hashable, ...]:
    """`.init` may be called on one example, outside the lanes."""
    axes = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    bound = tuple(filter(compat.axis_is_bound, axes))
    if bound != axes and not is_initializing(locate(f"{name}/mean")):
        raise refusal(f"The layer '{name}' has axis_name={axis_name!r}, but no vmap or shard_map has that axis.")
    return bound


def _is_training(training: Any, name: str) -> bool:
    if is_traced(training) or not isinstance(training, int | np.bool_ | jax.Array):
        raise refusal(f"training= of '{name}' must be a Python bool. Under jit, make it static. Got {training!r}.")
    return bool(training)


def _widened(x: jax.Array) -> jax.Array:
    return _as(x, _common_dtype(x, np.float32(0)))


def _scaled(deviation: jax.Array, var: Any, scale: Any, bias: Any, epsilon: Any, axis: int) -> jax.Array:
    dtype = deviation.dtype
    factor = lax.mul(lax.rsqrt(lax.add(_as(var, dtype), _as(epsilon, dtype))), _as(scale, dtype))
    return lax.add(lax.mul(deviation, _along(factor, deviation, axis)), _along(bias, deviation, axis))


@functools.partial(jax.jit, static_argnums=6)
@context_free
def _normalise(x: jax.Array, mean: Any, var: Any, scale: Any, bias: Any, epsilon: Any, axis: int) -> jax.Array:
    wide = _widened(x)
    y = _scaled(lax.sub(wide, _along(mean, wide, axis)), var, scale, bias, epsilon, axis)
    return _as(y, _common_dtype(x, scale, bias))


@functools.partial(jax.jit, static_argnums=(7, 8))
@context_free
def _train(
    x: jax.Array, mean: Any, var: Any, scale: Any, bias: Any, momentum: Any, epsilon: Any, axis: int, lanes: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    wide, others = _widened(x), tuple(index for index in range(x.ndim) if index != axis)
    count = math.prod(x.shape[index] for index in others)

    def average(values: jax.Array) -> jax.Array:
        own = lax.div(lax.reduce_sum(values, others), _as(count, values.dtype))
        return lax.pmean(own, lanes) if lanes else own

    # In two passes: the mean of the squares less the square of the mean loses the variance when the mean is large.
    batch_mean = average(wide)
    deviation = lax.sub(wide, _along(batch_mean, wide, axis))
    batch_var = average(lax.square(lax.abs(deviation) if jnp.iscomplexobj(x) else deviation))

    def running(old: jax.Array, new: jax.Array) -> jax.Array:
        kept, one = _as(momentum, new.dtype), _as(1, new.dtype)
        return _as(lax.add(lax.mul(kept, _as(old, new.dtype)), lax.mul(lax.sub(one, kept), new)), old.dtype)

    y = _as(_scaled(deviation, batch_var, scale, bias, epsilon, axis), _common_dtype(x, scale, bias))
    return y, running(mean, batch_mean), running(var, batch_var)


@operation
def dropout(x: Any, rate: Any, *, training: bool, stream: str | None = None) -> Any:
    """Zeroes elements at random, and scales up the rest to keep their mean.

    Args:
        x: The input.
        rate: The probability that an element is zeroed.
        training: If False, gives `x` and draws no key.
        stream: The stream to draw from, as for `next_key`.

    Returns:
        An array like `x`. The mask differs at each call, loop step, lane and shard.

    Raises:
        EffectError: If `rate` is not between 0 and 1, or `training` is traced.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> drop = fx.with_state(lambda x: fx.nn.dropout(x, 0.5, training=True))
        >>> sorted(set(drop({"rng": jax.random.key(0)}, jnp.ones(100))[0].tolist()))
        [0.0, 2.0]
    """
    is_number = isinstance(rate, int | float | np.number)
    if is_number and not 0 <= rate <= 1:
        raise refusal(f"The rate of 'dropout' must be between 0 and 1. Got {rate}.")
    if not _is_training(training, "dropout") or (is_number and rate == 0):
        return x
    return _dropout(next_key() if stream is None else next_key(stream=stream), x, rate)


@jax.jit
@context_free
def _dropout(key: jax.Array, x: jax.Array, rate: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        keep = 1.0 - rate
        scaled = x / jnp.where(keep > 0, keep, 1).astype(jnp.result_type(x, float))
        return jnp.where(jax.random.bernoulli(key, keep, x.shape), scaled, 0)
