"""Errors point at the user's line."""

import traceback

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import F, get, put, scanned, tick


def lines_of(error):
    text = ""
    while error:
        text, error = (
            text + "".join(traceback.format_exception(error, chain=False)),
            error.__cause__ or error.__context__,
        )
    return text


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_points_at_the_users_line(run, wrap):
    def f(x):
        put("h", jnp.log(x - get("h")))  # makes the NaN
        return x

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        run(wrap(f), {"h": F(2)}, F(1))
    assert "makes the NaN" in lines_of(caught.value)


def test_a_users_exception_comes_through_with_its_line(run):
    def f(x):
        return tick(x) @ x  # scalars have no matrix product

    with pytest.raises(ValueError, match="matmul") as caught:
        run(jax.jit(scanned(f)), {"n": 0}, F(1))
    assert "no matrix product" in lines_of(caught.value)
