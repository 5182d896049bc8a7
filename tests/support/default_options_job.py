"""Subprocess script of `test_pinned_results.py`: check results under the default XLA flags."""

import pinned_runs

import jaxadv as ja

expected_results = pinned_runs.load_results()
for name in ("convolutional", "random_model", "minimum_norm"):
    assert pinned_runs.compute_result(name)["success"] == expected_results[name]["success"], name

model, dataset = ja.load_model(), ja.load_dataset("cifar10-sample")
(run,) = ja.evaluate(model, dataset, ja.Linf(8 / 255)).runs
assert (round(run.clean_accuracy, 2), run.robust_accuracy) == (0.95, 0)
