"""Initializers for a `Descent`. Each returns the first iterate of an attempt."""

from jaxtyping import PRNGKeyArray

from jaxadv.core.array_ops import Pixels
from jaxadv.core.region import Region


def clean(region: Region, key: PRNGKeyArray) -> Pixels:
    """Return `region.start`, the deterministic initialization.

    Returns:
        The clean image, the caller's `start`, or the output of a cascade's warm-up stage.

    Example:
        >>> region = ja.Linf(0.1).checked(images.shape).around(images[0], 0)
        >>> print(np.array_equal(ja.starts.clean(region, jax.random.key(0)), images[0]))
        True
    """
    return region.start


def uniform(region: Region, key: PRNGKeyArray) -> Pixels:
    """Sample the random initialization of PGD (Madry et al., arXiv 1706.06083).

    Returns:
        A random point of the feasible set; see `Region.sample`.

    Example:
        >>> region = ja.Linf(0.1).checked(images.shape).around(images[0], 0)
        >>> point = jax.jit(ja.starts.uniform)(region, jax.random.key(0))
        >>> print(0.05 < np.abs(point - images[0]).max() <= 0.1)
        True
    """
    return region.sample(key)
