"""Accumulate the best result for each image over attack runs on subsets of the images."""

import numpy as np
from jaxtyping import Bool

from jaxadv.engine.result import Result
from jaxadv.engine.selection import VerifiedCandidate, is_better
from jaxadv.storage.chunks import RowIndices

# The fields of `Result`, grouped by how `ResultAccumulator.add_result` merges them.
CANDIDATE_FIELDS = (
    "success",
    "distance",
    "prediction",
    "accuracy",
    "success_rate",
    "parameters",
    "score",
    "counts",
    "output_margin",
)
CLEAN_FIELDS = (
    "clean_prediction",
    "clean_accuracy",
    "clean_score",
    "clean_counts",
    "clean_output_margin",
)
COUNTER_FIELDS = (
    "forward_passes",
    "backward_passes",
    "nonfinite_gradients",
    "zero_gradients",
    "rejected",
)
OTHER_FIELDS = ("clean_margin", "margin", "doubt", "symptoms")

# The minimum `success_rate` increase that counts as an improvement in a follow-up attack; on a
# stochastic model, a smaller increase may be sampling noise.
MIN_FOLLOW_UP_GAIN = 0.3


class ResultAccumulator:
    """Merges results into `arrays`: the `Result` fields except `images`, `stage` and `steps`."""

    def __init__(self, row_count: int) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._is_seen, self._has_candidate = np.zeros((2, row_count), bool)

    def add_result(
        self, rows: RowIndices, result: Result, is_follow_up: bool
    ) -> Bool[np.ndarray, " rows"]:
        """Merge `result` into `rows`, and return a mask of the rows whose candidate is accepted.

        With `is_follow_up` (another attack on the same threat), earlier masking flags are kept.
        """
        names = *CANDIDATE_FIELDS, *CLEAN_FIELDS, *COUNTER_FIELDS, *OTHER_FIELDS
        new = {name: values for name in names if (values := getattr(result, name)) is not None}
        for name in new.keys() - self.arrays.keys():
            dtype = np.int64 if name in COUNTER_FIELDS else new[name].dtype
            self.arrays[name] = np.zeros((len(self._is_seen), *new[name].shape[1:]), dtype)
        current, is_first, has_custom_goal = self.arrays, ~self._is_seen[rows], "score" in new

        incumbent = VerifiedCandidate(
            np.where(self._has_candidate[rows], current["success_rate"][rows], -np.inf),
            current["distance"][rows],
            np.where(is_first, np.inf, current["margin"][rows]),
        )
        candidate = VerifiedCandidate(new["success_rate"], new["distance"], new["margin"])
        is_accepted = (result.stage >= 0) & is_better(
            candidate, incumbent, has_custom_goal, is_follow_up * MIN_FOLLOW_UP_GAIN
        )
        # For a row without a candidate, `output_margin` is the minimum over all searches.
        previous = current["output_margin"][rows]
        current["output_margin"][rows] = np.where(
            self._has_candidate[rows], previous, np.minimum(previous, new["output_margin"])
        )
        for fields, mask in ((CANDIDATE_FIELDS, is_first | is_accepted), (CLEAN_FIELDS, is_first)):
            for name in new.keys() & fields:
                current[name][rows[mask]] = new[name][mask]
        for name in COUNTER_FIELDS:
            current[name][rows] += new[name]
        current["clean_margin"][rows] = new["clean_margin"]
        current["margin"][rows] = np.minimum(
            new["margin"], incumbent.margin if has_custom_goal else np.inf
        )
        current["symptoms"][rows] |= new["symptoms"]
        flags = new["doubt"] | (current["doubt"][rows] if is_follow_up else 0)
        current["doubt"][rows] = np.where(current["success"][rows], 0, flags)
        self._is_seen[rows] = True
        self._has_candidate[rows] |= is_accepted
        return is_accepted

    def reset_counters(self) -> None:
        """Reset `COUNTER_FIELDS` and the `symptoms` flags to 0 before running another threat."""
        for name in self.arrays.keys() & {*COUNTER_FIELDS, "symptoms"}:
            self.arrays[name][:] = 0
