"""The batches and losses of adversarial training."""

import jax
import numpy as np
import optax
import pytest
from problems import compute_perturbation_norms, make_linear_problem

import jaxadv as ja
from jaxadv.training.adversaries import adversarial_batch, adversarial_loss


@pytest.mark.parametrize("adversary", ["single-step", "pgd", "trades"])
def test_adversarial_batch_increases_loss_within_norm_bound(adversary):
    model, images, labels = make_linear_problem(classes=3)
    recipe = ja.Recipe(adversary=adversary, radius=0.02, label_smoothing=0)
    batch = np.asarray(adversarial_batch(recipe, model, images, labels, jax.random.key(0)))
    # N-FGSM adds noise of up to 2 * radius before its step, and does not project.
    max_norm = 0.02 * (3 if adversary == "single-step" else 1)
    norms = compute_perturbation_norms(ja.Linf, batch[-len(images) :], images)
    assert 0.9 * max_norm < norms.min() <= norms.max() <= max_norm + 1e-6
    clean_loss = optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()
    actual_loss = adversarial_loss(recipe, model(batch), labels)
    assert actual_loss > 3 * clean_loss
    if adversary == "trades":
        p, q = jax.nn.softmax(model(images)), jax.nn.softmax(model(batch[len(images) :]))
        kl_divergence = np.mean(np.sum(p * np.log(p / q), axis=1))
        assert actual_loss == pytest.approx(float(clean_loss + 6 * kl_divergence), rel=1e-4)
