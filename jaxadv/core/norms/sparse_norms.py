"""The L1 and L0 norms, whose optimal perturbations are sparse."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, allocate_budget, divide_or_zero
from jaxadv.core.norms.norm import Norm, Quantizer, rescale_for_grid
from jaxadv.core.tree import compute_tree_if

BISECTION_STEPS = 18


class L1Norm(Norm):
    """The L1 norm."""

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        return jnp.sum(jnp.abs(perturbation))

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        return divide_or_zero(
            jnp.sign(gradient) * headroom * allocate_budget(jnp.abs(gradient), headroom, radius),
            radius,
        )

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        return headroom * allocate_budget(slopes, slopes * headroom, gain)

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        samples = is_unmasked * jax.random.laplace(key, is_unmasked.shape, jnp.float32)
        return radius * divide_or_zero(samples, self.compute_norm(samples) + 1)

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        """Soft-threshold `perturbation`, then clip it to `headroom` (arXiv 2103.01208)."""

        def apply_threshold(threshold: Scalar) -> Pixels:
            return jnp.clip(jnp.abs(perturbation) - threshold, 0, headroom)

        def bisect_interval(_: Array, interval: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            midpoint = (interval[0] + interval[1]) / 2
            exceeds_radius = apply_threshold(midpoint).sum() > radius
            return (
                jnp.where(exceeds_radius, midpoint, interval[0]),
                jnp.where(exceeds_radius, interval[1], midpoint),
            )

        zero = jnp.float32(0)
        interval = compute_tree_if(
            apply_threshold(zero).sum() > radius,
            lambda: lax.fori_loop(
                0, BISECTION_STEPS, bisect_interval, (zero, jnp.abs(perturbation).max())
            ),
            (zero, zero),
        )
        # The L1 norm is linear between `outer` and `inner`, so interpolate to a norm of exactly
        # `radius`.
        outer, inner = map(apply_threshold, interval)
        fraction = jnp.clip(divide_or_zero(outer.sum() - radius, outer.sum() - inner.sum()), 0, 1)
        return jnp.sign(perturbation) * (outer + fraction * (inner - outer))

    def fit_to_grid(self, perturbation: Pixels, to_grid: Quantizer, radius: Scalar) -> Pixels:
        return rescale_for_grid(self, perturbation, to_grid, radius)


class L0Norm(Norm):
    """The L0 norm: the number of perturbed values. An RGB pixel has three values."""

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        return jnp.sum(perturbation != 0, dtype=jnp.float32)

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        return divide_or_zero(
            jnp.sign(gradient) * headroom * _select_top_k(jnp.abs(gradient) * headroom, radius),
            radius,
        )

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        return headroom * jnp.ceil(allocate_budget(slopes * headroom, slopes * headroom, gain))

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        samples = is_unmasked * jax.random.uniform(key, is_unmasked.shape, jnp.float32, -1, 1)
        return samples * _select_top_k(jnp.abs(samples), radius)

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        """Zero all but `radius` values of `perturbation`, minimizing the L2 projection error.

        The error is computed after clipping to `headroom`.
        """
        clipped = jnp.minimum(jnp.abs(perturbation), headroom)
        scores = clipped * (2 * jnp.abs(perturbation) - clipped)
        # The loop runs at most once, and is skipped if every image of the batch is already within
        # `radius`.
        return perturbation * lax.while_loop(
            lambda support: support.sum() > radius,
            lambda support: _select_top_k(scores * support, radius),
            (scores > 0).astype(jnp.float32),
        )

    def get_max_delta(self, radius: Array) -> Array:
        return jnp.where(radius >= 1, jnp.inf, 0)

    def compute_safe_radius(self, radius: Scalar, rounding_error: Pixels) -> Scalar:
        return radius  # the L0 norm is an integer count, so it has no rounding error


def _select_top_k(scores: Pixels, k: Scalar) -> Pixels:
    """Return a 0/1 mask of the `k` highest positive `scores`."""
    return allocate_budget(scores, jnp.float32(1), jnp.floor(k))


L1_NORM, L0_NORM = L1Norm("l1"), L0Norm("l0")
