"""The interface that each norm implements, and the solvers that the norms share."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, divide_or_zero

# The maximum rounding error of adding a perturbation to a pixel: half the float32 ULP in [0.5, 1).
PIXEL_ROUNDING_ERROR = 2.0**-25

Quantizer = Callable[[Pixels], Pixels]


@dataclasses.dataclass(frozen=True)
class Norm:
    """A norm with box constraints.

    In every method, `headroom` is each value's distance to its bound in the direction of the step.
    """

    name: str

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        """Return the norm of `perturbation`."""
        raise NotImplementedError

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        """Return the steepest-ascent step of norm `radius` for `gradient`, divided by `radius`."""
        raise NotImplementedError

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        """Return the per-value magnitudes of the minimum-norm step with a linear gain of `gain`.

        The linear gain is the dot product of the magnitudes with the nonnegative `slopes`.
        """
        raise NotImplementedError

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        """Return a random perturbation of the `is_unmasked` values for a ball of `radius`.

        The caller must project the perturbation.
        """
        raise NotImplementedError

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        """Return the nearest perturbation that is within `radius` after clipping to `headroom`."""
        raise NotImplementedError

    def fit_to_grid(self, perturbation: Pixels, to_grid: Quantizer, radius: Scalar) -> Pixels:
        """Adjust `perturbation` so that it is within `radius` after `to_grid` quantizes it."""
        return perturbation

    def get_max_delta(self, radius: Array) -> Array:
        """Return the maximum change of a single value within a ball of `radius`."""
        return radius

    def compute_safe_radius(self, radius: Scalar, rounding_error: Pixels) -> Scalar:
        """Return `radius` minus a bound on float32 summation error and on `rounding_error`."""
        return jnp.maximum(radius * (1 - 1e-5) - self.compute_norm(rounding_error), 0)


def rescale_for_grid(
    norm: Norm, perturbation: Pixels, to_grid: Quantizer, radius: Scalar
) -> Pixels:
    """Rescale `perturbation` so that its norm after `to_grid` equals its current norm.

    Without rescaling, quantization would round a perturbation below half a gray level to zero, and
    could increase the norm of a larger perturbation beyond `radius`.
    """
    max_norm = jnp.minimum(norm.compute_norm(perturbation) * 1.001, radius * (1 - 1e-6))
    # Break ties: equal values would all cross a rounding threshold at the same scale.
    perturbation *= jnp.linspace(1, 1.01, perturbation.size, dtype=jnp.float32).reshape(
        perturbation.shape
    )

    def bisect_scale(step: Array, scale: Scalar) -> Scalar:
        candidate = jnp.maximum(scale, 2.0**-4) * 2 ** (6 / 2.0**step)
        return jnp.where(
            norm.compute_norm(to_grid(candidate * perturbation)) <= max_norm, candidate, scale
        )

    return perturbation * lax.fori_loop(0, 16, bisect_scale, jnp.float32(0))


def solve_capped_sum(rates: Pixels, caps: Pixels, total: Scalar, step_count: int = 6) -> Scalar:
    """Solve `sum(min(t * rates, caps)) == total` for t, converging to the root from below.

    The sum is concave and piecewise linear in t, so Newton's method never overshoots.
    """
    # `min_slope` prevents the rounding error of `capped_sum` from causing a large Newton step.
    min_slope = 1e-6 * jnp.sum(rates)

    def apply_newton_step(_: Array, scale: Scalar) -> Scalar:
        capped_sum = jnp.sum(jnp.minimum(scale * rates, caps))
        slope = jnp.sum(jnp.where(scale * rates < caps, rates, 0))
        return jnp.clip(
            scale + divide_or_zero(total - capped_sum, jnp.maximum(slope, min_slope)), 0, 1e30
        )

    return lax.fori_loop(0, step_count, apply_newton_step, jnp.float32(0))
