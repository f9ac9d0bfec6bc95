"""What importing the library does."""

from interpreters import compat, hooks


def install() -> None:
    compat.hide_from_tracebacks(__file__)
    compat.hide_from_tracebacks(hooks.__file__)
    hooks.install()
