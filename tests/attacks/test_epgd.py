"""EPGD against the algorithms and parameters of its paper (Wu et al., arXiv 1906.03333)."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from channel_models import compute_channel_logits, create_channel_model
from problems import SHAPE, compute_affine_logits, make_linear_problem

import jaxadv as ja


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize("is_targeted", [True, False])
def test_epgd_matches_a_reference_implementation_of_algorithm_1(is_targeted):
    members = [make_linear_problem(classes=3, seed=seed).model for seed in (1, 2, 3)]
    image = make_linear_problem(1).images.astype(float)
    label = int(np.mean([member(image) for member in members], axis=0).argmax())
    loss_class = (label + 1) % 3 if is_targeted else label
    sign = 1 if is_targeted else -1
    is_success_class = (np.arange(3) == loss_class) == is_targeted

    iterate, step_count = image, 0
    while True:
        logits = np.concatenate([compute_affine_logits(m.params, iterate) for m in members])
        is_member_success = is_success_class[logits.argmax(axis=1)]
        if is_member_success.all():
            break
        weights = ~is_member_success / np.sum(~is_member_success)
        matrix = sum(w * m.params["weights"] for w, m in zip(weights, members, strict=True))
        gradient = sign * matrix @ (compute_softmax(weights @ logits) - np.eye(3)[loss_class])
        probability = weights @ [compute_softmax(row)[is_success_class].max() for row in logits]
        step_size = 10 - (10 - 1) * min(probability, 0.5) / 0.5
        iterate = iterate - step_size / 255 * gradient.reshape(SHAPE) / np.linalg.norm(gradient)
        step_count += 1

    target = loss_class if is_targeted else None
    method = ja.epgd(200, longest=10)
    result = ja.attack(method, ja.Ensemble(members), image, [label], ja.L2(math.inf), target=target)
    assert result.backward_passes[0] == step_count + 1 > 3
    np.testing.assert_allclose(result.images, iterate, atol=1e-5)


def test_untargeted_epgd_succeeds_on_a_low_confidence_model():
    def compute_low_confidence_logits(params, images):
        return jnp.pad(compute_channel_logits(params, images), ((0, 0), (0, 3)), constant_values=-1)

    model = create_channel_model(0).replace(fn=compute_low_confidence_logits)
    images = np.full((1, 40, 40, 3), 150, np.uint8)
    assert ja.attack(ja.epgd(), model, images, [0], ja.L2(math.inf, grid=True)).success.all()


def test_epgd_cascade_uses_the_masks_and_table_2_values_of_the_paper():
    cascade = ja.epgd_cascade(proxy=create_channel_model(0))
    rows = [
        (s.attack.shortest, s.attack.longest, (299 - s.mask[150].sum()) / 2, s.attack.steps)
        for s in (cascade.warm_up, *cascade.stages)
    ]
    assert rows == [(50, 100, 50, 50), (1, 100, 30, 40), (1, 300, 0, 40), (1, 600, 0, 40)]
    assert ja.masks.grid((299, 299))[0, :21].tolist() == [True] * 7 + [False] * 7 + [True] * 7
