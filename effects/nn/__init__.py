"""Three layers, enough for a small model."""

from ._layers import batch_norm, dropout, linear

__all__ = ["batch_norm", "dropout", "linear"]

# As in `effects`, so that a pickle names no private module.
batch_norm.__module__ = dropout.__module__ = linear.__module__ = __name__


def __dir__() -> list[str]:
    return __all__
