"""Subprocess script of `test_devices.py`. Arguments: OUTPUT_DIRECTORY [PROCESS_INDEX PORT]."""

import sys
from pathlib import Path

import jax
import numpy as np
from problems import compute_affine_logits, make_linear_problem

import jaxadv as ja

output_directory = Path(sys.argv[1])
if cluster_arguments := sys.argv[2:]:
    process_index, port = cluster_arguments
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(process_index))
# Use a small block size, so that each chunk and file is transferred in several blocks.
ja.hosts.MAX_BLOCK_BYTES = 1000

problem = make_linear_problem(101, classes=2)
radii = problem.compute_distances(ja.Linf) * np.where(np.arange(101) % 3, 1.5, 0.95)
arguments = problem.model, problem.to_dataset(), ja.Linf(radii)
run_directory = output_directory / "run"
for _ in range(2):  # the second call loads the finished run
    (run,) = ja.evaluate(*arguments, attack=ja.pgd(20), batch_size=4, out=run_directory).runs

# These parameters are committed to the last device, and are preprocessed before the forward pass.
params = jax.device_put(problem.model.params, jax.local_devices()[-1])
scaled_model = ja.Model(
    lambda p, x: compute_affine_logits(jax.tree.map(lambda w: 2 * w, p), x), params
)
assert np.array_equal(np.argmax(ja.predict(scaled_model, problem.images), axis=1), problem.labels)

rng = np.random.default_rng(0)
dataset = ja.Dataset(rng.integers(0, 256, (16, 4, 4, 3), np.uint8), np.arange(16) % 2)
losses = []
ja.train(
    dataset,
    output_directory / "training",
    ja.Recipe(epochs=1, batch_size=16, width=1, augmentation="none"),
    progress=lambda step, step_count, loss: losses.append(loss),
)
np.savez(
    output_directory / f"results{jax.process_index()}",
    images=run.images,
    success=run.success,
    backward_passes=run.backward_passes,
    losses=losses,
)
