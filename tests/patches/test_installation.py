"""Importing the library, in any order, on any version of JAX."""

import jax
import pytest

import effects as fx
from _jax_effects.patches import installation
from tests.helpers import F, python, refused, scanned, tick

PLAIN = """
import importlib, sys, jax, jax.numpy as jnp
from jax import lax
scale = jax.custom_vjp(lambda x: 2 * x)
scale.defvjp(lambda x: (scale(x), x), lambda x, g: (g * x,))
block = jax.jit(lambda x: lax.cond(x > 0, jax.checkpoint(scale), jax.nn.relu, x))
def f(x):
    shard = jax.shard_map(jnp.sin, mesh=jax.sharding.Mesh(jax.devices(), "d"), in_specs=jax.P(), out_specs=jax.P())
    x = lax.scan(lambda c, _: (jax.vmap(block)(c), None), shard(x), length=2)[0]
    return x.sum() + jax.jacfwd(jax.nn.softplus)(x).sum()
def jaxprs():
    return [str(jax.make_jaxpr(g)(jnp.ones(2))) for g in (f, jax.grad(f), jax.vmap(scale))]
before = jaxprs()
import effects as fx
assert jaxprs() == before
jax.clear_caches()
assert jaxprs() == before
importlib.reload(fx)
for name in [name for name in sys.modules if name.split(".")[0] in ("effects", "_jax_effects")]:
    del sys.modules[name]
import effects as fx
assert not hasattr(jax.custom_vjp.__call__.__wrapped__, "_without_effects")
assert jaxprs() == before
print(fx.with_state(jax.grad(lambda x: (jax.jit(fx.add_state, static_argnums=0)("n", 1), block(x))[1]))({"n": 0}, 3.0))
"""


def test_importing_late_or_twice_changes_no_plain_program():
    assert python("-c", PLAIN).startswith("(Array(3., ")


@pytest.mark.sweep
def test_a_missing_internal_is_a_clear_error_at_import():
    for missing in "jax._src.pjit._run_python_pjit", "jax._src.core.mapped_aval":
        script = f"import jax\ndel {missing}\ntry:\n import effects\nexcept ImportError as error:\n print(error)"
        assert f"does not work with JAX {jax.__version__}" in python("-c", script)


def test_uninstalling_the_hooks_gives_a_refusal_rather_than_a_wrong_count():
    installation.uninstall()
    try:
        with refused("'n'"):
            fx.with_state(jax.jit(scanned(tick)))({"n": 0}, F(1))
    finally:
        installation.install()


LINEAR_SOLVE = """
def matvec(x):
    return fx.get_state("params/a") * x

def loss():
    import lineax as lx
    return lx.linear_solve(lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((2,), "f4")), jnp.ones(2)).value.sum()

print(jax.jit(fx.with_state(fx.value_and_grad(loss)))({"params/a": 2.0})[0][1]["params/a"])
"""


@pytest.mark.parametrize("imports", ["import effects as fx", "import lineax, effects as fx"])
@pytest.mark.sweep
def test_a_gradient_does_not_depend_on_when_equinox_is_imported(imports):
    assert python("-c", f"import jax, jax.numpy as jnp\n{imports}\n{LINEAR_SOLVE}") == "-0.5\n"


BY_NAME = """
import inspect, jax
from jax import make_jaxpr
from jax.core import eval_context
from jax.lax import custom_root
before = [(inspect.signature(f), inspect.getsource(f)) for f in (make_jaxpr, custom_root, eval_context)]
import effects as fx
assert before == [(inspect.signature(f), inspect.getsource(f)) for f in (make_jaxpr, custom_root, eval_context)]

def root(c):
    f = lambda x: x * fx.get_state("a") - c
    return custom_root(f, 0.0, lambda f, x: x - f(x) / jax.grad(f)(x), lambda g, y: y / g(1.0))

def escape(carry, _):
    with eval_context():
        return carry, fx.add_state("a", 1)

print(fx.with_state(jax.grad(root))({"a": 4.0}, 2.0)[0])
print(*fx.with_state(make_jaxpr(lambda: fx.get_state("a")))({"a": 4.0})[0].consts)
try:
    fx.with_state(lambda: jax.lax.scan(escape, None, length=3))({"a": 0})
except fx.EffectError:
    print("refused")
"""


def test_names_imported_before_the_library_are_wrapped_too():
    assert python("-c", BY_NAME).split() == ["0.25", "4.0", "refused"]
