import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Most tests compile one tiny program and run it once.
jax.config.update("jax_disable_most_optimizations", True)

if os.environ.get("STRICT"):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("rejected_with"):
        if getattr(jax.config, mark.args[0], False):
            pytest.skip(f"JAX rejects it with {mark.args[0]}")


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """run(f, state, *args) is with_state(f)(state, *args), once bare and once under jax.jit."""
    import effects as fx

    def call(f, state, *args):
        g = fx.with_state(f)
        return (jax.jit(g) if request.param == "jit" else g)(state, *args)

    return call


@pytest.fixture
def optimised():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def standard_promotion():
    """For libraries that mix dtypes themselves."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def default_types(standard_promotion):
    """For code that is written for JAX's default settings."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def failing_callbacks():
    """JAX remembers a callback that has raised, and would report it again at the next `effects_barrier`."""
    yield
    jax._src.dispatch.runtime_tokens.clear()
