"""Command-line arguments that several scripts share."""

import argparse
from pathlib import Path

from experiments.common.weights import DEFAULT_MODELS_DIRECTORY


def resolve_path(path):
    """Return `path` as an absolute `Path`, which stays valid in another working directory."""
    return Path(path).resolve()


PHOTOS_HELP = "the NIPS 2017 directory, with images/ and images.csv"
SHARED_ARGUMENTS = {
    "--data": {"default": "cifar10", "help": "the name or path of CIFAR-10"},
    "--mnist": {"default": "mnist", "help": "the name or path of MNIST's test set"},
    "--models": {
        "type": resolve_path,
        "default": DEFAULT_MODELS_DIRECTORY,
        "metavar": "DIRECTORY",
        "help": "the downloaded weights; see experiments/README.md (default: %(default)s)",
    },
    "photos": {"type": resolve_path, "help": PHOTOS_HELP},
    "--photos": {"type": resolve_path, "help": PHOTOS_HELP},
}


def create_parser(description, *argument_names):
    """Return a parser with `description` and the `SHARED_ARGUMENTS` named in `argument_names`."""
    parser = argparse.ArgumentParser(description=description)
    for name in argument_names:
        parser.add_argument(name, **SHARED_ARGUMENTS[name])
    return parser


def add_row_indices(parser, row_count):
    """Add the option --rows to `parser`; it defaults to all indices below `row_count`."""
    indices = range(row_count)
    parser.add_argument(
        "--rows",
        type=int,
        nargs="+",
        choices=indices,
        default=indices,
        help="the rows to run; stored results of the others are kept",
    )
