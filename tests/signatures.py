"""Wrapped functions keep their signatures. `.ci/run` checks this file with pyright; it is never run.

Each `pyright: ignore` marks a call that must be rejected: pyright also fails on a marker that hides nothing.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true
from typing import Any, assert_type

import effects as fx


def model(x: int, *, training: bool) -> str:
    return f"{x} {training}"


step, mapped = fx.Store().jit(model), fx.vmap(model, state_axes={})
scoped, handled = fx.scope("a")(model), fx.handle({})(model)

assert_type(step(1, training=True), str)
assert_type(mapped(1, training=True), str)
assert_type(scoped(1, training=True), str)
assert_type(handled(1, training=True), str)
assert_type(fx.with_state(model)({}, 1, training=True), tuple[str, dict[str, Any]])
assert_type(fx.with_logs(model)(1, training=True), tuple[str, dict[str, Any]])
assert_type(fx.value_and_grad(model)(1, training=True), tuple[str, dict[str, Any]])

step("one", training=True)  # pyright: ignore[reportArgumentType]
mapped("one", training=True)  # pyright: ignore[reportArgumentType]
scoped(1)  # pyright: ignore[reportCallIssue]
handled(1)  # pyright: ignore[reportCallIssue]
step.lower(1, training=True).compile()
