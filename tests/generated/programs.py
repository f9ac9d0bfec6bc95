"""A small language of nested programs, and a Hypothesis strategy for it.

A program is a tuple of statements `(kind, *fields)`. Each maps a float `x` to a float, and can see an integer `lane`.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.helpers import is_on

SCOPES = ("", "p/", "q/", "p/p/", "p/q/", "q/p/", "q/q/")
#: The slots that are updated at an index. Short and long ones leave a loop by different rules.
ROWS = {"sums": 3, "counts": 40, "lows": 40, "cells": 3}
LANE_FACTORS = (1.0, -0.5)
THROW_FREQUENCY = 23.0  # a throw happens where sin(THROW_FREQUENCY * x) > 0.5
CUSTOM_SLOPE = 0.7  # what custom rules claim, so that a dropped rule shows


def initial_state():
    state = {"seen": 0.0, "forward": 0}
    for index, scope in enumerate(SCOPES):
        state |= {
            scope + "a": 0.3 + index / 16,
            scope + "b": -0.2,
            scope + "sum": 0.1,
            scope + "n": index,
            scope + "k": 0,
            scope + "high": -2.0,
            **{scope + name: np.full(ROWS[name], 0.25) for name in ROWS},
        }
    return state


class Where(NamedTuple):
    """What encloses a statement. A program that is not `risky` gives the library no reason to refuse it."""

    risky: bool
    depth: int
    scopes: int = 0
    lanes: int = 0
    sharded: bool = False
    per_lane_control: bool = False
    derivatives: str = ""  # "f" or "r" for each, forward or reverse
    derivative_in_lanes: bool = False
    custom: bool = False
    checks_vma: bool = False
    equinox_while: bool = False
    loop_in_lanes: bool = False
    catches: str = ""  # the names that a throw may have
    uncaught: str = ""  # those among them that the library may refuse here
    across_shards: str = ""  # those whose catch is outside a shard_map


def _leaves(at):
    kinds = ["read", "add", "count", "log", "draw", "count once", "add at", "count at", "max", "min at"]
    if at.risky or not (at.loop_in_lanes or at.custom):
        kinds += ["set at"]
    if at.risky or not (at.lanes or at.custom):
        kinds += ["read rows", "read extremes"]
    if at.risky:
        kinds += ["add to lows", "log once"]
    if at.per_lane_control and not at.risky:
        kinds.remove("count once")
    if at.risky or not (at.per_lane_control or at.custom):
        kinds += ["tick", "decay"]
    if at.risky or not (at.lanes or at.custom):
        kinds += ["write", "write", "read sum"]
    # JAX 0.10 cannot take a pmean over a vmap's axis inside a shard_map.
    if at.lanes and not (at.per_lane_control or at.derivative_in_lanes or at.custom or (at.sharded and at.lanes > 1)):
        kinds += ["write mean"]
    rule_is_masked = at.per_lane_control or (at.equinox_while and at.lanes)
    if "f" not in at.derivatives and (at.risky or not (rule_is_masked or at.custom or at.sharded)):
        kinds += ["tap"]
    if at.derivatives and at.risky:
        kinds += ["rule only"]
    if at.custom and not at.risky and at.derivatives:
        kinds = [kind for kind in kinds if kind not in ("add", "log", "add at", "count at", "max", "min at")]
    return kinds


def _throws(at):
    return [("throw", name + source) for name in at.catches if at.risky or name not in at.uncaught for source in "xxn"]


def _blocks(at):
    kinds = ["jit", "checkpoint", "scan", "fori", "cond"]
    kinds += ["catch"] * 3
    kinds += ["scope", "reuse"] * (at.scopes < 2)
    kinds += ["while"] * ("r" not in at.derivatives)
    kinds += ["vmap", "vmap"] * (at.lanes < 2)
    kinds += ["shard_map"] * (at.lanes < 2 and not at.sharded)
    kinds += ["grad", "grad", "jvp", "jacfwd"] * (len(at.derivatives) < 2)
    kinds += ["custom_jvp"] + ["custom_vjp"] * ("f" not in at.derivatives)
    if not at.checks_vma:  # Equinox's own loops fail that check
        kinds += ["bounded while"] + ["lax while"] * ("r" not in at.derivatives)
        # Equinox itself can take one reverse derivative of these, and none across a shard_map.
        # Nor can it under vmap(grad(cond)), if the lanes differ, or in any body with that option on.
        is_masked = at.derivative_in_lanes and at.per_lane_control
        has_derivative = at.derivatives == "r" and not (at.sharded or is_masked or is_on("jax_custom_jvp3"))
        kinds += ["checkpointed while", "checkpointed scan"] * (not at.derivatives or has_derivative)
    return kinds


@st.composite
def _statement(draw, at):
    if at.depth == 0 or draw(st.integers(0, 9)) < 4:
        if _throws(at) and draw(st.booleans()):
            return draw(st.sampled_from(_throws(at)))
        return draw(st.sampled_from(_leaves(at))), draw(st.sampled_from("ab"))
    kind, inner, option = draw(st.sampled_from(_blocks(at))), at._replace(depth=at.depth - 1), None
    if at.lanes and kind.endswith(("scan", "fori", "while")):
        inner = inner._replace(loop_in_lanes=True)
    if kind in ("scan", "fori"):
        option = draw(st.sampled_from([2, 3, 1, 0]))
    elif kind == "checkpointed scan":
        option = draw(st.sampled_from([2, 3, 1]))
    elif kind == "cond" or kind.endswith("while"):
        # Plain JAX puts a collective into the transpose of a branch, and shards that skip it would hang.
        by_lane = at.lanes and not (at.sharded and ("r" in at.derivatives or at.derivative_in_lanes))
        option = draw(st.sampled_from(["lane", "slot"] if by_lane else ["slot"]))
        inner = inner._replace(per_lane_control=at.per_lane_control or option == "lane")
        inner = inner._replace(uncaught=at.uncaught + at.across_shards * (option == "lane"))
        inner = inner._replace(equinox_while=at.equinox_while or kind.endswith(" while"))
    elif kind == "catch":
        option, per_lane = draw(st.sampled_from("ab")), at.per_lane_control or at.lanes > 0
        clause = inner._replace(per_lane_control=per_lane, uncaught=at.uncaught + at.across_shards)
        others = {
            field: getattr(clause, field).replace(option, "") for field in ("catches", "uncaught", "across_shards")
        }
        body = clause._replace(depth=max(inner.depth, 1), **others | {"catches": others["catches"] + option})
        return kind, option, draw(_body(body)), draw(_body(clause._replace(depth=min(inner.depth, 1))))
    elif kind in ("scope", "reuse"):
        option, inner = draw(st.sampled_from("pq")), inner._replace(scopes=at.scopes + 1)
    elif kind in ("vmap", "shard_map"):
        option = draw(st.booleans())
        inner = inner._replace(lanes=at.lanes + 1, sharded=at.sharded or kind == "shard_map")
        inner = inner._replace(across_shards=at.catches if kind == "shard_map" else at.across_shards)
        inner = inner._replace(checks_vma=at.checks_vma or (kind == "shard_map" and option))
    elif kind in ("grad", "jvp", "jacfwd"):
        derivatives = at.derivatives + ("r" if kind == "grad" else "f")
        inner = inner._replace(derivatives=derivatives, derivative_in_lanes=at.derivative_in_lanes or at.lanes > 0)
    elif kind.startswith("custom"):
        option, inner = at.risky and draw(st.booleans()), inner._replace(custom=True, uncaught=at.catches)
    return kind, option, *(draw(_body(inner)) for _ in range(2 if kind == "cond" else 1))


def _body(at):
    return st.lists(_statement(at), min_size=1, max_size=3 if at.depth < 2 else 2).map(tuple)


def programs(risky, throws=False):
    """With `throws`, all of a program is under a `catch`, which may be under lanes or a derivative."""
    anything = _body(Where(risky, depth=4))
    return _under_catch(risky).filter(lambda program: contains(program, "throw")) if throws else anything


@st.composite
def _under_catch(draw, risky):
    around = draw(st.sampled_from([(), (), ("vmap",), ("grad",), ("grad", "vmap"), ("vmap", "grad"), ("jvp",)]))
    at = Where(risky, depth=3, lanes=around.count("vmap"), per_lane_control="vmap" in around)
    at = at._replace(derivatives="r" * ("grad" in around) + "f" * ("jvp" in around))
    at = at._replace(derivative_in_lanes=around == ("vmap", "grad"))
    program = (("catch", "a", draw(_body(at._replace(catches="a"))), draw(_body(at._replace(depth=0)))),)
    for kind in reversed(around):
        program = ((kind, None, program),)
    return program


def contains(program, *kinds):
    return any(kind in kinds or any(contains(body, *kinds) for body in rest[1:]) for kind, *rest in program)
