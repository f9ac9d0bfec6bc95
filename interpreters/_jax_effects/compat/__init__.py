"""Every private JAX name that the library uses, and every difference between JAX versions.

The rest of the library calls these as `compat.name`, so a change in JAX is mended in this package alone.
"""

from .versions import *

try:
    from .aliases import *
    from .avals import *
    from .constructs import *
    from .custom import *
    from .evaluation import *
    from .hijax import *
    from .jaxprs import *
    from .jit import *
    from .options import *
    from .patch_points import *
    from .primitives import *
    from .sources import *
    from .trace_purposes import *
    from .tracing import *
except (ImportError, AttributeError, KeyError) as error:
    raise unsupported_jax(error) from error
