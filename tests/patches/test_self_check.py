"""The self-check passes, fails without any one hook, and guards the versions that have not been tested."""

import contextlib
import operator

import equinox
import lineax
import pytest

import effects as fx
from _jax_effects import compat
from _jax_effects.core.requests import vetoes
from _jax_effects.patches import installation
from _jax_effects.patches.wrapping import wrap
from effects import _first_use
from effects._self_check import PROGRAMS
from effects._self_check.running import outcome_of
from tests.helpers import F, is_on, python, refused, scanned, tick

HOOKS = {("jax", name): hook for name, hook in installation.HOOKS.items() if hook[0] is not None}
HOOKS |= {
    (library.__name__, name): (operator.attrgetter(path)(library), wrapper)
    for library in (equinox, lineax)
    for name, (path, wrapper) in installation.LIBRARY_HOOKS[library.__name__].items()
}
#: The hooks of the implementations that these options replace.
REPLACED = {
    "jax_remat3": ["tracing of checkpoint"],
    "jax_custom_jvp3": ["bind of custom_jvp"],
    "jax_custom_vjp3": ["bind of custom_vjp"],
}


@contextlib.contextmanager
def without(library, name):
    target, wrapper = HOOKS[library, name]
    wrap(target, None)
    try:
        yield
    finally:
        wrap(target, wrapper)


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setitem(compat.TESTED_VERSIONS, "equinox", ("0.0",))
    monkeypatch.setitem(compat.TESTED_VERSIONS, "jax", ("0.0",))
    yield
    _first_use._first_failure.cache_clear()
    vetoes.clear()


@pytest.mark.parametrize("library", PROGRAMS)
def test_the_self_check_passes(library):
    assert _first_use.self_checks[library]() is None


@pytest.mark.parametrize(("library", "name"), HOOKS)
def test_it_fails_without_any_one_hook(library, name):
    if any(is_on(option) and name in names for option, names in REPLACED.items()):
        pytest.skip("JAX does not call what this hook wraps")
    program, expected = PROGRAMS[library]()[name]
    with without(library, name):
        assert outcome_of(program) != expected


def test_an_untested_jax_that_fails_is_refused_and_checked_only_once(untested):
    with without("jax", "bind of shard_map"), refused("does not work with JAX", "shard_map"):
        fx.with_state(tick)({"n": 0})
    with refused("does not work with JAX"):
        fx.with_logs(tick)()


def test_an_untested_equinox_that_fails_refuses_only_the_effects_inside_it(untested, monkeypatch):
    monkeypatch.setitem(_first_use.self_checks, "jax", lambda: None)
    loop = lambda body: equinox.internal.while_loop(lambda x: x < 3, lambda x: body(x + 1), F(0), kind="lax")
    _first_use._watch_if_untested("equinox")
    with without("equinox", "scan"):
        assert fx.with_state(lambda: scanned(tick)(loop(abs)))({"n": 0}) == (3, {"n": 3})
        with refused("'n'", "equinox", equinox.__version__, "scan"):
            fx.with_state(loop)({"n": 0}, tick)
    _first_use._first_failure.cache_clear()
    assert fx.with_state(loop)({"n": 0}, tick) == (3, {"n": 3}) and not vetoes


STRICT_USER = """
import jax, jax.numpy as jnp
jax.__version__ = "9.9.9"
import effects as fx
x = jnp.ones((), "float32")
for name in "enable_x64", "debug_nans", "check_tracer_leaks", "disable_jit", "scan3", "no_tracing", "no_execution":
    jax.config.update(f"jax_{name}", True)
for name, value in dict(transfer_guard="disallow_explicit", numpy_dtype_promotion="strict").items():
    jax.config.update(f"jax_{name}", value)
fx.with_state(lambda: fx.get_state("x"))({"x": x})
print(fx._first_use._first_failure.cache_info().misses)
"""


def test_the_self_check_ignores_the_users_options():
    assert python("-W", "error", "-c", STRICT_USER) == "1\n"


def test_an_equinox_that_has_moved_a_function_still_imports(monkeypatch):
    monkeypatch.delattr(equinox.internal, "scan")
    installation.install()
    assert "scan" in _first_use.self_checks["equinox"]()
