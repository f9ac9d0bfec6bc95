"""Every JAX primitive that has a body is either handled or refused."""

import contextlib
import gc
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning

import effects as fx
from _jax_effects.constructs.table import RULES
from tests.helpers import XS, F, get, refused, tick

HOOKED = {"shard_map", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
# A name belongs here once someone has checked that its bodies are jaxpr parameters, which are refused as they are
# bound, or that they are Python that runs while it is bound or lowered.
REFUSED = {
    *("reduce", "reduce_window", "select_and_scatter", "scatter", "scatter-add", "scatter-sub", "scatter-mul"),
    *("scatter-min", "scatter-max", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"),
    "program_order",
    *("run_state", "run_scoped", "jaxpr_call", "core_map", "mpmd_map", "pallas_call", "custom_partitioning"),
    *("call", "closed_call", "remat_opt", "cudnn_fusion", "call_hi_primitive", "call_hi_primitive_linearized"),
}


def parameter_names(function):
    closure = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    for candidate in [function, getattr(function, "func", None), *getattr(function, "args", ()), *closure]:
        with contextlib.suppress(TypeError, ValueError):
            yield from inspect.signature(candidate).parameters
        if candidate is not function and hasattr(candidate, "func"):
            yield from parameter_names(candidate)


def has_a_body(primitive):
    names = [*parameter_names(primitive.abstract_eval), *parameter_names(primitive.impl)]
    takes_functions = type(primitive).get_bind_params is not jax.extend.core.Primitive.get_bind_params
    return takes_functions or any(re.search("jaxpr|^branches$|^call$|^_prim$", name) for name in names)


def test_no_primitive_with_a_body_is_overlooked():
    for module in "checkify", "compute_on", "fused", "hijax", "xla_metadata":
        importlib.import_module(f"jax.experimental.{module}")
    primitives = [item for item in gc.get_objects() if issubclass(type(item), jax.extend.core.Primitive)]
    found = {primitive.name for primitive in primitives if has_a_body(primitive)}
    assert found >= {"scan", "reduce", "shard_map", "scatter", "custom_vjp_call"}
    assert found - {*RULES, *HOOKED, *REFUSED} == set()


def kernel(f):
    def body(source, target):
        target[...] = f(source[...])

    return pallas.pallas_call(body, jax.ShapeDtypeStruct((4,), F), interpret=True)


def partitioned(f):
    g = custom_partitioning(f)
    g.def_partition(lambda mesh, args, result: (mesh, f, result.sharding, (args[0].sharding,)), sharding_rule="i->i")
    return g


def foreign(f):
    primitive = jax.extend.core.Primitive("theirs")
    primitive.def_impl(f)
    primitive.def_abstract_eval(lambda aval: aval)
    jax.interpreters.mlir.register_lowering(primitive, jax.interpreters.mlir.lower_fun(f, multiple_results=False))
    return primitive.bind


OPAQUE = {
    "reduce": lambda f: lambda x: lax.reduce(x, F(0), lambda a, b: f(a + b), (0,)),
    "reduce_window": lambda f: lambda x: lax.reduce_window(x, F(0), lambda a, b: f(a + b), (2,), (1,), "VALID"),
    "scatter": lambda f: lambda x: x.at[0].apply(f),
    "pallas_call": kernel,
    "custom_partitioning": partitioned,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_body_that_cannot_take_state_is_refused_even_if_its_result_is_unused(run, name):
    with refused("'n'", name):
        run(lambda x: (OPAQUE[name](lambda x: tick(x))(x), None)[1], {"n": 0}, jnp.asarray(XS))


def test_another_librarys_primitive_is_refused(run):
    with refused("'w'"):
        run(fx.value_and_grad(lambda: foreign(lambda x: x * get("w"))(F(1)), wrt="w"), {"w": F(2)})


ANNOTATIONS = {
    "composite": lambda f: lax.composite(f, "my.function"),
    "platform_dependent": lambda f: lambda x: lax.platform_dependent(x, cpu=f, cuda=f, default=lambda x: f(f(x))),
}


@pytest.mark.parametrize("name", ANNOTATIONS)
def test_annotated_calls(run, name):
    assert run(ANNOTATIONS[name](lambda x: tick(x * get("w"))), {"n": 0, "w": F(3)}, F(2)) == (6, {"n": 1, "w": 3})


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_optimize_remat(run, wrap):
    f = jax.custom_vjp(lambda x: tick(x * get("w")))
    f.defvjp(lambda x: (tick(x * get("w")), get("w")), lambda w, g: (w * g,), optimize_remat=True)
    state = {"n": 0, "w": F(3)}
    assert run(jax.grad(wrap(f)), state, F(1)) == (3, {"n": 1, "w": 3})
    with refused("'w'", "pass it in"):
        run(jax.grad(lambda x: (fx.set_state("w", x), wrap(f)(x))[1]), state, F(1))


def test_an_effect_cannot_step_out_of_a_loop(run):
    def body(carry, _):
        with jax.core.eval_context():
            assert fx.with_state(tick)({"n": 0})[1] == {"n": 1}
            return tick(carry), None

    with refused("'n'", "eval_context"):
        run(lambda: lax.scan(body, None, length=3), {"n": 0})
