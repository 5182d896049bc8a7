"""Attacks on ensembles: the success criterion, member reweighting and validation."""

import math

import numpy as np
import pytest
from channel_models import GRAY_IMAGES, GRAY_LABELS, create_channel_model
from problems import make_linear_problem

import jaxadv as ja

UNBALANCED_ENSEMBLE = ja.Ensemble([create_channel_model(0, 100.0), create_channel_model(1)])


def test_success_requires_misclassification_by_every_member():
    red_threat = ja.Linf(0.2, mask=np.eye(3)[0][None, None])
    result = ja.attack(ja.pgd(), UNBALANCED_ENSEMBLE, GRAY_IMAGES, GRAY_LABELS, red_threat)
    assert not result.success.any()
    dataset = ja.Dataset(GRAY_IMAGES, GRAY_LABELS)
    (run,) = ja.evaluate(UNBALANCED_ENSEMBLE, dataset, ja.Linf(0.2)).runs
    np.testing.assert_array_equal(run.prediction, np.ones((2, 2)))
    assert (run.clean_accuracy, run.robust_accuracy) == (1, 0)


def test_reweighting_succeeds_where_fixed_weights_fail():
    # The minimum L2 distance is 0.85. With fixed weights, the gradient of the member with the
    # larger logit scale determines the whole perturbation.
    arguments = UNBALANCED_ENSEMBLE, GRAY_IMAGES, GRAY_LABELS, ja.L2(1.0)
    assert ja.attack(ja.pgd(), *arguments).success.all()
    assert not ja.attack(ja.pgd().replace(reweight=False), *arguments).success.any()


@pytest.mark.parametrize("method", [ja.momentum_pgd(), ja.ddn(), ja.carlini_wagner(), ja.sparse()])
def test_targeted_attack_succeeds_on_an_ensemble(method):
    ensemble = ja.Ensemble([create_channel_model(0, 30.0), create_channel_model(1, 10.0)])
    result = ja.attack(method, ensemble, GRAY_IMAGES, GRAY_LABELS, ja.L2(3.0), target=1)
    assert result.success.all()
    assert (ensemble(result.images).argmax(axis=2) == 1).all()


@pytest.mark.parametrize(
    ("ensemble", "message"),
    [
        (
            ja.Ensemble([create_channel_model(0), make_linear_problem(classes=3).model]),
            r"\[2, 3\] classes",
        ),
        (ja.Ensemble([create_channel_model(0)], [1, 2]), "pass one weight above 0 for each"),
        (ja.Ensemble([]), "pass at least one member"),
    ],
)
def test_attack_rejects_an_invalid_ensemble(ensemble, message):
    with pytest.raises(ja.InputError, match=message):
        ja.attack(ja.pgd(), ensemble, GRAY_IMAGES, GRAY_LABELS, ja.L2(math.inf))
