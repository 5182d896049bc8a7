"""Compare the default black-box attacks with torchattacks' Square and Foolbox's HopSkipJump.

A baseline attacks one image at a time, and is stopped at its first misclassified query within
epsilon, so that later queries are not counted. jaxadv's query count includes the queries for the
clean image and for verification.
"""

import contextlib

import foolbox
import numpy as np
import torch
import torchattacks

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.metrics import predict_classes
from experiments.common.pretrained_networks import load_jax_model, load_torch_model
from experiments.common.results import save_row
from experiments.common.torch_conversion import to_torch_images

# The image count and the query budget per image, for each network.
WORKLOADS = {"resnet2b": (50, 1000), "resnet20": (20, 500)}
EPSILONS = {"Linf": 8 / 255, "L2": 1.0}
REPORTED_BUDGETS = (100, 250, 500, 1000)
PACKAGES = ("torch", "torchattacks", "foolbox")


class StopAttackError(Exception):
    """Raised when the baseline has succeeded or exhausted its query budget."""


class QueryCounter(torch.nn.Module):
    """A wrapper that counts queries to `network` and stops the attack on `image`.

    Attributes:
        queries_to_success: The query count at the first success; infinite until then.
    """

    def __init__(self, network, image, label, norm, query_budget):
        super().__init__()
        self.network, self.image, self.label, self.norm = network, image, label, norm
        self.query_budget, self.query_count, self.queries_to_success = query_budget, 0, np.inf
        # torchattacks reads the device from the first parameter.
        self.dummy_parameter = torch.nn.Parameter(torch.zeros(()))

    def forward(self, images):
        (logits,) = batch_logits = self.network(images)
        self.query_count += 1
        distance = (images - self.image).norm(np.inf if self.norm == "Linf" else 2)
        if logits.argmax() != self.label and distance <= EPSILONS[self.norm] * 1.0001:
            self.queries_to_success = self.query_count
        if self.query_count in (self.queries_to_success, self.query_budget):
            raise StopAttackError
        return batch_logits


def run_square(counter, labels):
    """Run torchattacks' Square on `counter`, with its default schedule scaled to the budget."""
    attack = torchattacks.Square(
        counter, counter.norm, EPSILONS[counter.norm], counter.query_budget
    )
    attack.seed = int(counter.image.sum())  # seed per image, so that the sampled squares differ
    attack(counter.image, labels)


def run_hop_skip_jump(counter, labels):
    """Run Foolbox's HopSkipJump on `counter`, with its default settings."""
    attack = foolbox.attacks.HopSkipJumpAttack(constraint=counter.norm.lower())
    # HopSkipJump raises ValueError if it finds no adversarial starting point.
    with contextlib.suppress(ValueError):
        attack.run(foolbox.PyTorchModel(counter, (0, 1), "cpu"), counter.image, labels)


# The result key and the function of the baseline attack, for each value of `access`.
BASELINES = {"scores": ("square", run_square), "labels": ("hop_skip_jump", run_hop_skip_jump)}


def count_baseline_queries(run_baseline, network, dataset, norm, query_budget):
    """Return the query count of `run_baseline` for each image, or infinity if the attack fails."""
    torch.manual_seed(0)
    query_counts = []
    for image, label in zip(to_torch_images(dataset.images), dataset.labels, strict=True):
        counter = QueryCounter(network, image[None].contiguous(), int(label), norm, query_budget)
        with contextlib.suppress(StopAttackError), torch.no_grad():
            run_baseline(counter.eval(), torch.tensor([int(label)]))
        query_counts.append(counter.queries_to_success)
    return np.array(query_counts, float)


def summarize_queries(query_counts, query_budget):
    """Return the success count per budget, and the median and mean of `query_counts`.

    A failed attack counts as infinity in the median, and as `query_budget` in the mean.
    """
    median = np.median(query_counts)
    budgets = [budget for budget in REPORTED_BUDGETS if budget <= query_budget]
    return {
        "broken": {budget: np.sum(query_counts <= budget) for budget in budgets},
        "median_queries": median if np.isfinite(median) else None,
        "mean_queries": np.minimum(query_counts, query_budget).mean(),
    }


def compare_attacks(model, network, dataset, norm, access, query_budget):
    """Return the query statistics of jaxadv on `model` and of the baseline on `network`."""
    method, threat = ja.black_box(access, query_budget), getattr(ja, norm)(EPSILONS[norm])
    options = {"access": access, "queries": query_budget, "batch_size": 4}
    result = ja.attack(method, model, dataset.images, dataset.labels, threat, **options)
    jaxadv_counts = np.where(result.success, result.forward_passes, np.inf)
    baseline_name, run_baseline = BASELINES[access]
    baseline_counts = count_baseline_queries(run_baseline, network, dataset, norm, query_budget)
    return {
        "images": len(dataset),
        "radius": EPSILONS[norm],
        "queries": query_budget,
        "jaxadv": summarize_queries(jaxadv_counts, query_budget),
        baseline_name: summarize_queries(baseline_counts, query_budget),
    }


def main():
    """Update black_boxes.json: one row per network, norm and access level."""
    parser = create_parser(__doc__, "--data", "--models")
    parser.add_argument("--networks", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    args = parser.parse_args()
    test_set = ja.load_dataset(args.data)[:128]
    for name in args.networks:
        model, network = load_jax_model(args.models, name), load_torch_model(args.models, name)
        image_count, query_budget = WORKLOADS[name]
        is_correct = predict_classes(model, test_set.images) == test_set.labels
        dataset = test_set[np.flatnonzero(is_correct)[:image_count]]
        for norm in EPSILONS:
            for access in BASELINES:
                row = compare_attacks(model, network, dataset, norm, access, query_budget)
                save_row("black_boxes", f"{name} {norm} {access}", row, PACKAGES)


if __name__ == "__main__":
    main()
