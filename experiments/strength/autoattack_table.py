"""Store pyautoattack's robust points, passes and time for `auto_table`. Takes minutes per row."""

import jaxadv as ja
from experiments.common.arguments import add_row_indices, create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES, run_autoattack
from experiments.common.cifar10_cases import CASES, IMAGE_COUNT
from experiments.common.pretrained_networks import load_torch_model
from experiments.common.results import save_row


def main():
    """Update the selected rows of autoattack_peer.json."""
    parser = create_parser(__doc__, "--data", "--models")
    add_row_indices(parser, len(CASES))
    args = parser.parse_args()
    dataset = ja.load_dataset(args.data)[:IMAGE_COUNT]
    for case in (CASES[index] for index in args.rows):
        network = load_torch_model(args.models, case.model_name)
        row = run_autoattack(network, dataset, case.norm, case.epsilon)
        save_row("autoattack_peer", case.name, row, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()
