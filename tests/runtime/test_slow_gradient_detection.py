"""Detection of models whose gradient is too slow to compute without rewrites."""

import pytest
from flax import nnx

from jaxadv.models.adapters import as_ensemble
from jaxadv.runtime.model_inspection import is_slow_without_rewrites


@pytest.mark.parametrize(("stride", "expected"), [(2, False), (16, True)])
def test_is_slow_without_rewrites_detects_patch_embedding(stride, expected):
    layer = nnx.Conv(3, 2, (stride, stride), stride, rngs=nnx.Rngs(0))
    model = as_ensemble(lambda images: layer(images).mean(axis=(1, 2)))
    assert is_slow_without_rewrites(model, (1, 32, 32, 3)) == expected
