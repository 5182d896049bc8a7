"""Accuracies, their confidence intervals, and a paired test of their difference."""

import math
from statistics import NormalDist

import numpy as np
from jaxtyping import Float

# The quantile of the standard normal distribution for a two-sided 95% interval.
Z_SCORE = NormalDist().inv_cdf(0.975)
MAX_CURVE_POINTS = 200


def compute_wilson_interval(fraction: float, image_count: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a `fraction` of `image_count` images."""
    center = fraction + Z_SCORE**2 / (2 * image_count)
    half_width = Z_SCORE * math.sqrt(
        fraction * (1 - fraction) / image_count + (Z_SCORE / (2 * image_count)) ** 2
    )
    lower, upper = (
        (center + offset) / (1 + Z_SCORE**2 / image_count) for offset in (-half_width, half_width)
    )
    return min(max(lower, 0.0), fraction), max(min(upper, 1.0), fraction)


def compute_accuracy_at_radius(
    distances: Float[np.ndarray, " n"], radius: float, attacked_count: int
) -> float:
    """Return the fraction of `attacked_count` images whose minimum distance exceeds `radius`."""
    return (attacked_count - int(np.sum(distances <= radius))) / attacked_count


def compute_mcnemar_p_value(only_first: int, only_second: int) -> float:
    """Return the exact two-sided p-value of McNemar's test.

    `only_first` and `only_second` are the two counts of discordant images.
    """
    discordant_count, binomial, tail_sum = only_first + only_second, 1, 0
    for count in range(min(only_first, only_second) + 1):
        tail_sum += binomial
        binomial = binomial * (discordant_count - count) // (count + 1)
    return min(1.0, 2 * tail_sum / 2**discordant_count)


def subsample_curve(x: np.ndarray) -> np.ndarray:
    """Return up to `MAX_CURVE_POINTS` evenly spaced entries of sorted `x`, including both ends."""
    return x[np.unique(np.linspace(0, len(x) - 1, MAX_CURVE_POINTS).round().astype(int))]
