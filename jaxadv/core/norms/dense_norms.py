"""The Linf and L2 norms, whose optimal perturbations are dense."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, compute_l2_norm, normalize_l2
from jaxadv.core.norms.norm import Norm, Quantizer, rescale_for_grid, solve_capped_sum


class LinfNorm(Norm):
    """The Linf norm. Its ball is a box, so the per-value bounds define the feasible set."""

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        return jnp.max(jnp.abs(perturbation))

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        return jnp.sign(gradient)

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        return jnp.minimum(
            solve_capped_sum(slopes, slopes * headroom, gain, 4) * (slopes > 0), headroom
        )

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        return radius * is_unmasked * jax.random.uniform(key, is_unmasked.shape, jnp.float32, -1, 1)

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        return jnp.clip(perturbation, -radius, radius)

    def compute_safe_radius(self, radius: Scalar, rounding_error: Pixels) -> Scalar:
        return radius  # `Region.lower` and `Region.upper` are exact


class L2Norm(Norm):
    """The L2 norm."""

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        return compute_l2_norm(perturbation)

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        return normalize_l2(gradient)

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        return jnp.minimum(
            solve_capped_sum(slopes**2, slopes * headroom, gain, 4) * slopes, headroom
        )

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        direction_key, length_key = jax.random.split(key)
        direction = normalize_l2(
            is_unmasked * jax.random.normal(direction_key, is_unmasked.shape, jnp.float32)
        )
        volume_fraction = jax.random.uniform(length_key, dtype=jnp.float32)
        return (
            radius
            * direction
            * volume_fraction ** (1 / jnp.maximum(is_unmasked.sum(dtype=jnp.float32), 1))
        )

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        """Project `perturbation` jointly onto the ball of `radius` and the box of `headroom`.

        The projection is joint so that later clipping does not reduce the norm.
        """
        return perturbation * jnp.sqrt(
            jnp.minimum(solve_capped_sum(perturbation**2, headroom**2, radius**2), 1)
        )

    def fit_to_grid(self, perturbation: Pixels, to_grid: Quantizer, radius: Scalar) -> Pixels:
        return rescale_for_grid(self, perturbation, to_grid, radius)


LINF_NORM, L2_NORM = LinfNorm("linf"), L2Norm("l2")
