"""The versions that the test suite has passed on. A patch release may change internals too, so it counts as another."""

import jax

TESTED_VERSIONS = {"jax": ("0.10.2", "0.11.2", "0.12.2"), "equinox": ("0.13.8",), "lineax": ("0.1.1",)}


def is_tested(library: str, version: str) -> bool:
    return version in TESTED_VERSIONS[library]


def tested_versions(library: str) -> str:
    return f"{library} {' or '.join(TESTED_VERSIONS[library])}"


def unsupported_jax(reason: object) -> ImportError:
    return ImportError(
        f"jax-effects does not work with JAX {jax.__version__}: {reason}. Install {tested_versions('jax')}."
    )
