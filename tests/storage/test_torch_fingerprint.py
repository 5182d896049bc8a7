"""The model fingerprint of a PyTorch module that runs through a host callback."""

import pytest
from problems import SHAPE

pytest.importorskip("torch", reason="requires the torch extra")

from torch_problems import LinearModule

import jaxadv as ja
from jaxadv.storage.model_fingerprint import compute_model_fingerprint


def test_fingerprint_detects_attribute_change_in_untranslated_module():
    # The data-dependent branch makes torch.export fail.
    module = LinearModule(lambda body, x: body(x) if x.max() > 0 else body(-x)).eval()
    module.threshold = 0.5
    stored_fingerprint = compute_model_fingerprint(ja.as_model(module), SHAPE)
    module.threshold = 0.7
    current_fingerprint = compute_model_fingerprint(ja.as_model(module), SHAPE)
    assert list(current_fingerprint.iter_differences("model", stored_fingerprint))
