"""Linear classifiers, whose minimum adversarial perturbation has a closed form."""

from typing import NamedTuple

import numpy as np

import jaxadv as ja

SHAPE = (6, 6, 3)
ATTACKS = {"fgsm": ja.fgsm(), "pgd": ja.pgd(30), "momentum_pgd": ja.momentum_pgd(30)}
DUAL_NORM_ORDERS = {ja.Linf: 1, ja.L2: 2}
NORM_ORDERS = {ja.Linf: np.inf, ja.L2: 2, ja.L1: 1, ja.L0: 0}


def compute_affine_logits(params, images):
    return images.reshape(len(images), -1) @ params["weights"] + params["bias"]


class LinearProblem(NamedTuple):
    model: ja.Model
    images: np.ndarray
    labels: np.ndarray

    def compute_distances(self, threat, weights=1.0):
        """Return each image's distance to the decision boundary, without clipping.

        `threat` is the type `Linf` or `L2`, and `weights` scales the radius per image element.
        """
        matrix, rows = self.model.params["weights"].astype(float), np.arange(len(self.images))
        logits = compute_affine_logits(self.model.params, self.images.astype(float))
        margins = logits[rows, self.labels, None] - logits
        scale = np.broadcast_to(weights, SHAPE).reshape(-1, 1)
        normals = (matrix.T[self.labels, :, None] - matrix) * scale
        margins[rows, self.labels] = np.inf
        dual_norms = np.linalg.norm(normals, DUAL_NORM_ORDERS[threat], axis=1)
        return np.min(margins / (dual_norms + 1e-300), axis=1)

    def compute_sparse_distances(self, threat):
        """Return each image's `threat` (L1 or L0) distance, by greedily moving values to 0 or 1."""
        matrix = self.model.params["weights"].astype(float)
        values = self.images.reshape(-1, np.prod(SHAPE))
        distances = np.full((len(values), matrix.shape[1]), np.inf)
        for row, target_class in np.ndindex(distances.shape):
            logits = compute_affine_logits(self.model.params, values[row, None].astype(float))[0]
            label = self.labels[row]
            slopes = matrix[:, target_class] - matrix[:, label]
            margin = logits[label] - logits[target_class]
            max_changes = np.where(slopes > 0, 1 - values[row], values[row])
            order = np.argsort(-np.abs(slopes) * (max_changes if threat is ja.L0 else 1))
            gains = np.cumsum((np.abs(slopes) * max_changes)[order])
            if target_class != label:
                l1_norm = np.interp(margin, [0, *gains], [0, *np.cumsum(max_changes[order])])
                distances[row, target_class] = (
                    np.searchsorted(gains, margin) + 1 if threat is ja.L0 else l1_norm
                )
        return distances.min(axis=1)

    def run_attack(self, method, threat, **options):
        return ja.attack(method, self.model, self.images, self.labels, threat, **options)

    def to_dataset(self):
        return ja.Dataset(self.images, self.labels)


def make_linear_problem(count=37, classes=2, seed=0):
    """Return `count` images and a linear model that classifies all of them correctly.

    The pixel values are in [100, 155] / 255.
    """
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((np.prod(SHAPE), classes), np.float32)
    params = {"weights": weights, "bias": -0.5 * weights.sum(axis=0)}
    images = rng.integers(100, 156, (count, *SHAPE)) / np.float32(255)
    images = images.astype(np.float32)
    labels = (images.reshape(count, len(weights)) @ weights + params["bias"]).argmax(axis=1)
    return LinearProblem(ja.Model(compute_affine_logits, params), images, labels)


def compute_perturbation_norms(threat, images, clean_images):
    perturbations = (np.asarray(images, float) - clean_images).reshape(len(clean_images), -1)
    return np.linalg.norm(perturbations, NORM_ORDERS[threat], axis=1)
