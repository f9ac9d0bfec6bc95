"""The versions of JAX that the test suite has passed on."""

import jax

TESTED_VERSIONS = ((0, 10), (0, 11), (0, 12))


def unsupported_jax(reason: object) -> ImportError:
    tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED_VERSIONS)
    return ImportError(f"jax-effects does not work with JAX {jax.__version__}: {reason}. Install JAX {tested}.")
