"""Programs with known answers, which an untested version of JAX, Equinox or Lineax must pass.

Each hook that exactness depends on has a program of its own name, which fails without it. `_first_use` decides when
they are run.
"""

import functools

from effects._first_use import self_checks

from .jax_programs import jax_programs
from .library_programs import equinox_programs, lineax_programs
from .running import first_failure

PROGRAMS = {"jax": jax_programs, "equinox": equinox_programs, "lineax": lineax_programs}
self_checks.update({library: functools.partial(first_failure, make) for library, make in PROGRAMS.items()})
