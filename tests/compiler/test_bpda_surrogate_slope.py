"""The surrogate gradient of rounding in the BPDA mode "edges"."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxadv.compiler.bpda import run_with_bpda

ROUNDING_FUNCTIONS = {
    "round": lambda x: jnp.round(x - 0.5),
    "floor": jnp.floor,
    "cast": lambda x: x.astype(jnp.int32).astype(jnp.float32),
    "remainder": lambda x: x - x % 1,
    "straight-through": lambda x: x + jax.lax.stop_gradient(jnp.floor(x) - x),
}


@pytest.mark.parametrize("name", ROUNDING_FUNCTIONS)
def test_surrogate_slope_has_unit_mean_and_peaks_at_bin_edges(name):
    def compute_logits(values, key):
        return ROUNDING_FUNCTIONS[name](values).sum(axis=1, keepdims=True) * np.float32([1, 0])

    def compute_rounded_sum(values):
        return run_with_bpda(compute_logits, values, jax.random.key(0), "edges")[1][0, 0]

    values = 3 + np.float32([np.arange(0.5, 200)]) / 200
    rounded_sum, slopes = jax.value_and_grad(compute_rounded_sum)(values)
    assert rounded_sum == 600
    np.testing.assert_allclose(slopes.mean(), 1, atol=1e-3)
    assert min(slopes[0, 0], slopes[0, -1]) > 100 * slopes[0, 100] > 0
