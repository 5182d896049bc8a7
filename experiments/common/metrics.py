"""Metrics of a jaxadv run, and its comparison with a baseline's robust points."""

import numpy as np

import jaxadv as ja


def count_passes(run: ja.Run | ja.Result):
    """Return the forward plus backward pass count of `run`; per image if `run` is a `Result`."""
    return run.forward_passes + run.backward_passes


def count_robust_points(run: ja.Run | ja.Result):
    """Return the number of images for which `run` found no adversarial example."""
    return int(np.sum(~run.success))


def summarize_stages(run: ja.Run):
    """Return `run.inconclusive`, the pass count per image and each stage's success count."""
    return {
        "inconclusive": run.inconclusive,
        "passes_per_image": count_passes(run) / len(run.success),
        "stages": {stage["name"]: stage["broken"] for stage in run.stages},
    }


def format_indices(mask):
    """Return the indices where `mask` is true, separated by spaces, as result files store them."""
    return " ".join(map(str, np.flatnonzero(mask)))


def parse_indices(text):
    """Return the list of integers in the whitespace-separated `text`."""
    return [int(index) for index in text.split()]


def compare_robust_points(run: ja.Run, baseline_indices):
    """Count the images that only the baseline, or only `run`, attacks successfully.

    `baseline_indices` lists the baseline's robust points.
    """
    jaxadv_robust, baseline_robust = set(np.flatnonzero(~run.success)), set(baseline_indices)
    return {
        "only_the_peer_breaks": len(jaxadv_robust - baseline_robust),
        "only_jaxadv_breaks": len(baseline_robust - jaxadv_robust),
    }


def predict_classes(model, images, **options):
    """Return `model`'s predicted class for each of `images`; pass `options` to `ja.predict`."""
    return np.argmax(ja.predict(model, images, **options), axis=1)


def compute_accuracy(model, images, labels):
    """Return the fraction of `images` for which `model` predicts `labels`."""
    return np.mean(predict_classes(model, images) == labels)
