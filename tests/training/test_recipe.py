"""Validation of the hyperparameters in `Recipe`."""

import numpy as np
import optax
import pytest

import jaxadv as ja


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 0},
        {"learning_rate": np.nan},
        {"stem": "big"},
        {"architecture": "wrn-27-10"},
        {"width": 8, "architecture": "wrn-16-4"},
        {"weight_decay": 0.2, "optimizer": "sgd"},
        {"learning_rate": 0.1, "optimizer": optax.sgd(0.1)},
        {"validation": 0.1},
        {"stride": 2},
        {"stride": 3, "architecture": "wrn-16-4"},
    ],
)
def test_recipe_rejects_invalid_field(options):
    invalid_field = next(iter(options))
    with pytest.raises(ja.InputError, match=invalid_field):
        ja.Recipe(**options)
