"""The learning-rate schedule, the built-in optimizers and weight averaging."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxadv as ja
from jaxadv.training.optimizers import (
    create_one_cycle_schedule,
    create_optimizer,
    update_moving_average,
)


@pytest.mark.parametrize("step_count", [1, 3, 1000])
def test_one_cycle_schedule_warms_up_to_peak_and_decays_to_zero(step_count):
    schedule = create_one_cycle_schedule(0.1, step_count)
    learning_rates = np.asarray(jax.vmap(schedule)(np.arange(max(step_count, 4) + 1)))
    assert learning_rates[0] == pytest.approx(0.1 / 25, rel=1e-4)
    assert learning_rates.max() == pytest.approx(0.1)
    assert learning_rates[-1] < 1e-6


def test_sgd_uses_nesterov_momentum_and_decays_only_kernels():
    optimizer = create_optimizer(ja.Recipe(optimizer="sgd", weight_decay=0.01), 100)
    params = {"kernel": jnp.full((1, 1), 3.0), "bias": jnp.full(1, 3.0)}
    updates = jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p)[0])(params)
    gradient_scale = -0.2 / 25 * 1.9  # The initial learning rate times (1 + momentum), negated.
    assert updates["kernel"].item() == pytest.approx(gradient_scale * 3.03, rel=1e-4)
    assert updates["bias"].item() == pytest.approx(gradient_scale * 3, rel=1e-4)


def test_muon_orthogonalizes_kernel_update_and_decays_only_kernels():
    optimizer = create_optimizer(
        ja.Recipe(optimizer="muon", learning_rate=25, weight_decay=0.5), 100
    )

    @jax.jit
    def compute_updates(gradients, params):
        return optimizer.update(gradients, optimizer.init(params), params)[0]

    ones = {"kernel": np.ones((3, 3, 4, 3), np.float32), "bias": np.ones(3), "gain": np.ones(())}
    zeros = jax.tree.map(np.zeros_like, ones)
    ill_conditioned_gradient = np.random.default_rng(0).normal(size=(3, 3, 4, 3)) * [1, 5, 25]
    updates = compute_updates(ones | {"kernel": ill_conditioned_gradient}, zeros)
    singular_values = np.linalg.svd(updates["kernel"].reshape(36, 3))[1]
    # Expect an RMS of 0.2 over 36 rows; rtol covers the error of five Newton-Schulz iterations.
    np.testing.assert_allclose(singular_values, 0.2 * 36**0.5, rtol=0.35)
    decay_updates = compute_updates(zeros, ones)
    np.testing.assert_allclose(decay_updates["kernel"], -0.5, rtol=1e-4)
    assert not np.any([*decay_updates["bias"], decay_updates["gain"]])


@pytest.mark.parametrize(("step", "expected"), [(0, 0.9), (10_000, 0.01)])
def test_moving_average_warms_up_decay_and_copies_integers(step, expected):
    weight, count = update_moving_average(
        (np.float32(0), 0), (np.float32(1), np.int32(7)), 0.99, step
    )
    assert (weight, count) == (pytest.approx(expected, rel=1e-4), 7)
