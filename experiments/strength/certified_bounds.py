"""Compare `auto` with certified lower bounds on the number of robust points, at Linf 2/255.

A count below the bound would mean that an adversarial example violates the threat model.
"""

import numpy as np

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.certified_subsets import (
    CNN_A_INDICES,
    MIP_ONLY_INDICES,
    RESNET2B_CERTIFIED_INDICES,
)
from experiments.common.metrics import count_robust_points, parse_indices
from experiments.common.pretrained_networks import load_jax_model
from experiments.common.results import save_results

SUBSETS = {
    "cnn_a_subset": CNN_A_INDICES,
    "cnn_a_adv_broken_only_by_mip": MIP_ONLY_INDICES,
    "resnet2b_proved_robust": RESNET2B_CERTIFIED_INDICES,
}
# Each case is (model name, subset name, certified lower bound, lowest published upper bound), where
# both bounds are on the number of robust points.
CASES = [
    ("cnn_a_adv", "cnn_a_subset", 97, 100),
    ("cnn_a_adv4", "cnn_a_subset", 97, 99),
    ("cnn_a_adv", "cnn_a_adv_broken_only_by_mip", 0, 0),
    ("resnet2b", "resnet2b_proved_robust", 41, 41),
]


def main():
    """Count the robust points of each case, and write proved_bounds.json."""
    args = create_parser(__doc__, "--data", "--models").parse_args()
    test_set, results = ja.load_dataset(args.data), {}
    for model_name, subset_name, certified_count, published_count in CASES:
        subset = test_set[np.array(parse_indices(SUBSETS[subset_name]))]
        model = load_jax_model(args.models, model_name)
        (run,) = ja.evaluate(model, subset, ja.Linf(2 / 255)).runs
        robust_count = count_robust_points(run)
        assert robust_count >= certified_count
        results[f"{model_name} on {subset_name}"] = {
            "images": len(subset),
            "proved": certified_count,
            "best_published": published_count,
            "auto": robust_count,
        }
    save_results("proved_bounds", results)


if __name__ == "__main__":
    main()
