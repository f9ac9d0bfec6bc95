"""Three layers, enough for a small model."""

from ._layers import batch_norm, dropout, linear

__all__ = ["batch_norm", "dropout", "linear"]


def __dir__() -> list[str]:
    return __all__
