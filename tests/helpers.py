import contextlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import effects as fx

ROOT = Path(__file__).parent.parent
get, put, add = fx.get_state, fx.set_state, fx.add_state
F = jnp.float32
XS = np.array([1, 2, 3, 4], "f4")


def tick(x=None, name="n"):
    put(name, get(name, init=0) + 1)
    return x


def draw(shared=False):
    return jax.random.uniform(fx.next_key(shared=shared), dtype=F)


def seeded(seed=0):
    return {"rng": jax.random.key(seed)}


def scanned(f, length=3):
    return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=length)[0]


def repeat(f, length):
    return lax.scan(lambda c, _: (c, f()), (), length=length)[1]


def make_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"d": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def sharded(f, in_specs=jax.P("d"), out_specs=jax.P("d"), **options):
    return jax.shard_map(f, mesh=make_mesh(), in_specs=in_specs, out_specs=out_specs, **options)


def with_backward(f, backward):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), None), lambda _, g: (backward(g),))
    return custom


def tap(effect):
    """The identity, with effect(cotangent) in its backward rule."""
    return with_backward(lambda x: x, lambda g: (effect(g), g)[1])


@contextlib.contextmanager
def refused(*words):
    """Expects an EffectError that has the words in its explanation, not just in the line that it quotes."""
    with pytest.raises(fx.EffectError) as caught:
        yield
    explanation = re.split(r'\n  File "', str(caught.value))[0]
    assert all(word in explanation for word in words), explanation


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    """The same structure, shapes and dtypes, and close values. A Python number fixes only the kind of the dtype."""

    def check(path, a, b):
        has, wanted = jax.typeof(a), jax.typeof(b)
        dtypes = [np.dtype(aval.dtype).kind if wanted.weak_type else aval.dtype for aval in (has, wanted)]
        assert (has.shape, dtypes[0]) == (wanted.shape, dtypes[1]), (
            f"at {jax.tree_util.keystr(path)}: {has}, not {wanted}"
        )
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(check, got, want)


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


@contextlib.contextmanager
def compilations():
    """Gives a list that gets an item for each program that XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def is_on(option):
    return getattr(jax.config, option, False)


@contextlib.contextmanager
def switched_on(*options):
    before = {option: getattr(jax.config, option) for option in options}
    try:
        for option in options:
            jax.config.update(option, True)
        yield
    finally:
        for option, value in before.items():
            jax.config.update(option, value)


def import_nnx():
    """Flax NNX uses private names of JAX, so it may not import on the newest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def python(*args, cwd=ROOT):
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
