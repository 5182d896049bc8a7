"""Validation of uint8 images against a threat's pixel bounds."""

import numpy as np
import pytest
from problems import make_linear_problem

import jaxadv as ja


def test_perturb_rejects_uint8_images_with_negative_lower_bound():
    model, images, labels = make_linear_problem(classes=3)
    uint8_images = np.zeros(images.shape, np.uint8)
    with pytest.raises(ja.InputError, match=r"uint8 images are scaled to \[0, 1\], but bounds="):
        ja.perturb(ja.fgsm(), model, uint8_images, labels, ja.Linf(0.1, bounds=(-1, 1)))
