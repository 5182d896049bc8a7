"""Fast hash-based random numbers, for attacks that sample at every step."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

# Odd multipliers that decorrelate consecutive counters.
GOLDEN_RATIO_MULTIPLIER = np.uint32(0x9E3779B9)
MURMUR3_MULTIPLIER = np.uint32(0x85EBCA6B)


def sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Return uniform samples in [0, 1) of `shape`, computed by an integer hash of `key`.

    JAX's generator can take longer to run than a small model, and much longer to compile.
    """

    def mix_bits(bits: Array) -> Array:  # the MurmurHash3 finalizer
        bits = (bits ^ (bits >> 16)) * MURMUR3_MULTIPLIER
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        return bits ^ (bits >> 16)

    first_word, second_word = jax.random.key_data(key)[:2]
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = mix_bits(
        counters * GOLDEN_RATIO_MULTIPLIER + mix_bits(first_word + mix_bits(second_word))
    )
    return (bits >> 8).astype(jnp.float32) * 2.0**-24


def sample_rademacher(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Return Rademacher samples of `shape`: -1 or 1 with equal probability."""
    return jnp.where(sample_uniform(key, shape) < 0.5, jnp.float32(-1), jnp.float32(1))
