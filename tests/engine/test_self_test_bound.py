"""The self-test's confidence bound on the number of attackable images outside its sample."""

import math

from jaxadv.engine.self_test import bound_missed_count


def test_bound_missed_count_matches_hypergeometric_distribution():
    for untested_count, sample_size in [(0, 5), (10, 0), (50, 8), (3000, 100)]:
        total_count = untested_count + sample_size
        bound = bound_missed_count(untested_count, sample_size)
        miss_probabilities = [
            math.comb(total_count - missed_count, sample_size) / math.comb(total_count, sample_size)
            for missed_count in (bound, bound + 1)
            if missed_count <= total_count
        ]
        assert miss_probabilities[0] > 0.05
        assert bound == untested_count or miss_probabilities[1] <= 0.05
