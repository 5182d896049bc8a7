"""The straight-through estimator that jaxadv applies to rounding in translated PyTorch models.

`inspection.py` recognizes this gradient rule by its source file, so define nothing else here.
"""

import jax
from jax import Array


# Stored model hashes include the function name `straight_through` and the JVP rule's `<lambda>`.
@jax.custom_jvp
def straight_through(surrogate: Array, exact: Array) -> Array:
    """Return the value of `exact` with the gradient of `surrogate`."""
    return exact


straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
