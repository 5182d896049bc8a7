"""Random search directions for attacks that estimate a gradient from queries."""

import jax.numpy as jnp
from jax.scipy.fft import idctn
from jaxtyping import PRNGKeyArray

from jaxadv.core.array_ops import IntScalar, Pixels, divide_or_zero, normalize_l2
from jaxadv.core.random import sample_rademacher
from jaxadv.core.region import Region

# The fraction of the DCT frequencies per axis that the noise contains at step 0.
INITIAL_BANDWIDTH = 1 / 8
# The number of 2-D frequencies that each query adds to the noise spectrum.
FREQUENCIES_PER_QUERY = 0.25


def sample_low_frequency_noise(region: Region, step_index: IntScalar, key: PRNGKeyArray) -> Pixels:
    """Return noise with random signs in the lowest DCT frequencies, and 0 outside the mask.

    A small query budget can search only a low-dimensional subspace. The bandwidth increases with
    `step_index` and with the fraction of the values that the mask excludes.
    """
    mask = get_perturbable_mask(region)
    height, width, _ = mask.shape
    frequency_fraction = INITIAL_BANDWIDTH**2 + FREQUENCIES_PER_QUERY * step_index.astype(
        jnp.float32
    ) / (height * width)
    bandwidth = jnp.sqrt(divide_or_zero(frequency_fraction, mask.mean()))
    row_mask, column_mask = (jnp.arange(size) < bandwidth * size for size in (height, width))
    spectrum = sample_rademacher(key, mask.shape) * (row_mask[:, None] & column_mask)[..., None]
    return mask * idctn(spectrum, axes=(0, 1), norm="ortho")


def orthonormalize_direction(direction: Pixels, unit_vector: Pixels) -> Pixels:
    """Return the component of `direction` orthogonal to `unit_vector`, with an L2 norm of 1."""
    return normalize_l2(direction - unit_vector * jnp.sum(unit_vector * direction))


def get_perturbable_mask(region: Region) -> Pixels:
    """Return 1 for each value that `region` allows to change, and 0 for the others."""
    return jnp.broadcast_to(region.weights > 0, region.image.shape).astype(jnp.float32)
