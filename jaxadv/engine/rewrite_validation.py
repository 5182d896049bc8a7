"""Compare the rewritten network with the slower unmodified model on a subset of images."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxadv.runtime.dual_mode import get_namespace, run_while, set_rows, take_rows

Logits = Float[Array, "n members classes"]

# The maximum rounding error of a logit, relative to the largest magnitude of the top-2 logits.
LOGIT_TOLERANCE = 1e-3
# The minimum ratio of a row's top-2 logit gap to the maximum logit error. Below this ratio, the row
# is unsafe: the error could change its predicted class.
SAFETY_FACTOR = 4


class _Comparison(NamedTuple):
    batch_index: Any
    logits: Logits
    max_error: Any


def compute_top_two_gaps(logits: Logits) -> Float[Array, " n"]:
    """Return each image's top-2 gap in `logits`, minimized over members; 0 if a logit is NaN."""
    xp, top_two = get_namespace(), _get_top_two(logits)
    with np.errstate(invalid="ignore"):
        gaps = (top_two[..., 1] - top_two[..., 0]).min(axis=1)
    return xp.where(xp.isnan(gaps) | xp.isnan(logits).any(axis=(1, 2)), 0, gaps)


def compare_logits(
    logits: Logits,
    run_reference: Callable[[Array], tuple[Array, Logits]],
    batch_gaps: Float[Array, " batches"],
    batch_count: Int[Array, ""],
    class_count: int,
) -> tuple[Logits, Bool[Array, ""]]:
    """Return `logits` with unsafe rows replaced, and whether the error exceeds the tolerance.

    The first batch is always compared. A row is unsafe if its top-2 logit gap is below
    `SAFETY_FACTOR` times the maximum error, and later batches are compared while they contain such
    a row. If the error exceeds `LOGIT_TOLERANCE`, all batches are compared.

    Args:
        logits: The logits of the rewritten network.
        run_reference: Maps a batch index to its rows, padded with n, and their reference logits.
        batch_gaps: The smallest top-2 logit gap in each batch.
        batch_count: The maximum number of batches to compare.
        class_count: The number of logit columns; any further columns are a custom goal's metrics.
    """
    xp, top_two = get_namespace(), _get_top_two(logits[..., :class_count])
    tolerance = LOGIT_TOLERANCE * xp.where(xp.isfinite(top_two), xp.abs(top_two), 0).max()

    def has_next_batch(state: _Comparison) -> Bool[Array, ""]:
        is_unsafe = take_rows(batch_gaps, state.batch_index) < SAFETY_FACTOR * state.max_error
        is_needed = (state.batch_index == 0) | is_unsafe | (state.max_error > tolerance)
        return (state.batch_index < batch_count) & is_needed

    def compare_batch(state: _Comparison) -> _Comparison:
        rows, reference = run_reference(state.batch_index)
        pair = (values[..., :class_count] for values in (take_rows(state.logits, rows), reference))
        errors = xp.where(rows < len(logits), _compute_errors(*pair), 0)
        max_error = xp.maximum(state.max_error, errors.max())
        # Replace only the `is_unsafe` rows, so that the logits of the other rows do not depend on
        # which batches are compared.
        is_unsafe = compute_top_two_gaps(reference[..., :class_count]) < SAFETY_FACTOR * max_error
        rows = xp.where(is_unsafe | (max_error > tolerance), rows, len(logits))
        return _Comparison(
            state.batch_index + 1, set_rows(state.logits, rows, reference), max_error
        )

    with np.errstate(all="ignore"):
        last = run_while(
            has_next_batch, compare_batch, _Comparison(np.int32(0), logits, np.float32(0))
        )
    return last.logits, last.max_error > tolerance


def _get_top_two(logits: Logits) -> Float[Array, "n members 2"]:
    """Return the two largest logits, in ascending order."""
    xp = get_namespace()
    is_largest = xp.arange(logits.shape[-1]) == logits.argmax(axis=-1, keepdims=True)
    return xp.stack([xp.where(is_largest, -np.inf, logits).max(axis=-1), logits.max(axis=-1)], -1)


def _compute_errors(logits: Logits, reference: Logits) -> Float[Array, " n"]:
    xp = get_namespace()
    is_equal = (logits == reference) | (xp.isnan(logits) & xp.isnan(reference))
    # Down-weight logits masked with -1e9: their large rounding error cannot change the prediction.
    scale = xp.abs(_get_top_two(reference)).max(axis=2, keepdims=True)
    weights = xp.where(xp.abs(reference) > 100 * scale, scale / xp.abs(reference), 1)
    errors = xp.nan_to_num(xp.abs(logits - reference) * weights, nan=np.inf, posinf=np.inf)
    return xp.where(is_equal, 0, errors).max(axis=(1, 2))
