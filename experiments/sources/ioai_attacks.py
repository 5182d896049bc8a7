"""Run `auto` on IOAI tasks 1 to 3, and compare it with the attacks of the IOAI blog post."""

import numpy as np
from matplotlib.figure import Figure

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.metrics import compute_accuracy, predict_classes
from experiments.common.results import RESULTS_DIRECTORY, save_results

L2_EPSILONS = (0.25, 1.0, 1.5)
# The per-channel standard deviation in the IOAI blog post, which differs from that of CIFAR-10.
POST_STD = np.array([0.2023, 0.1994, 0.2010])
BATCH_SIZE = 250


def create_task3_epsilons():
    """Return per-pixel epsilons: 2/255 in the central 16 x 16 pixels, and 8/255 elsewhere."""
    epsilons = np.full((32, 32, 1), 8 / 255)
    epsilons[8:24, 8:24] = 2 / 255
    return epsilons


def run_post_attack(model, dataset, normalized_epsilons):
    """Evaluate the IOAI blog post's attack: one unclipped FGSM step of `normalized_epsilons`.

    The step size is in normalized units, and accuracy is measured on the unclipped images.
    """
    threat = ja.Linf(normalized_epsilons * POST_STD, bounds=(-np.inf, np.inf))
    method = ja.fgsm(loss=ja.losses.cross_entropy)
    batches = (dataset[start : start + BATCH_SIZE] for start in range(0, len(dataset), BATCH_SIZE))
    images = np.concatenate(
        [ja.perturb(method, model, batch.images, batch.labels, threat) for batch in batches]
    )
    perturbations = (images - dataset.images / np.float32(255)).reshape(len(images), -1)
    return {
        "accuracy": compute_accuracy(model, images, dataset.labels),
        "largest_change_in_grey_levels": np.abs(perturbations).max() * 255,
        "median_l2": np.median(np.linalg.norm(perturbations, axis=1)),
    }


def plot_examples(model, output_path):
    """Plot three bundled images and their 8-bit PGD perturbations on `model` to `output_path`.

    The threat models are those of IOAI tasks 2 and 3.
    """
    sample = ja.load_dataset("cifar10-sample")[:3]
    threats = {f"task 2: L2 {epsilon}": ja.L2(epsilon, grid=True) for epsilon in L2_EPSILONS}
    threats["task 3: masked Linf"] = ja.Linf(create_task3_epsilons(), grid=True)
    clean_images = sample.images / np.float32(255)
    images_by_title = {"clean": clean_images}
    for title, threat in threats.items():
        images_by_title[title] = ja.perturb(ja.pgd(), model, sample.images, sample.labels, threat)

    figure = Figure(figsize=(12, 4.9), layout="constrained")
    axes_grid = figure.subplots(3, 2 * len(images_by_title) - 1)
    for group_index, (title, images) in enumerate(images_by_title.items()):
        for row_index, prediction in enumerate(predict_classes(model, images)):
            heading = f"{title}\n" if row_index == 0 else ""
            axes = axes_grid[row_index, max(2 * group_index - 1, 0)]
            axes.imshow(images[row_index])
            axes.set_title(heading + sample.class_names[prediction], fontsize=9)
            if group_index:
                perturbation = images[row_index] - clean_images[row_index]
                axes = axes_grid[row_index, 2 * group_index]
                axes.imshow(np.clip(0.5 + 10 * perturbation, 0, 1))
                axes.set_title("change x 10", fontsize=9)
    for axes in axes_grid.flat:
        axes.axis("off")
    figure.savefig(output_path, dpi=90)


def main():
    """Run the three tasks, and write ioai.json and ioai.png."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--model", default="cifar10-resnet18")
    parser.add_argument("--limit", type=int, help="the number of images to attack (default: all)")
    args = parser.parse_args()
    model, dataset = ja.load_model(args.model), ja.load_dataset(args.data)

    accuracy = compute_accuracy(model, dataset.images, dataset.labels)
    dataset = dataset.some(args.limit)
    task2_runs = ja.evaluate(model, dataset, [ja.L2(epsilon) for epsilon in L2_EPSILONS]).runs
    (task3_run,) = ja.evaluate(model, dataset, ja.Linf(create_task3_epsilons())).runs
    plot_examples(model, RESULTS_DIRECTORY / "ioai.png")
    results = {
        "images": len(dataset),
        "task1_accuracy": accuracy,
        "task2": [run.summary() for run in task2_runs],
        "task3": task3_run.summary(),
        "post_task2": {
            epsilon: run_post_attack(model, dataset, np.full((1, 1, 1), epsilon))
            for epsilon in L2_EPSILONS
        },
        "post_task3": run_post_attack(model, dataset, create_task3_epsilons()),
    }
    save_results("ioai", results)


if __name__ == "__main__":
    main()
