"""Run pyautoattack's standard AutoAttack as a baseline."""

from pyautoattack import AutoAttack

from experiments.common.metrics import format_indices
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import PassCounter, to_torch_images, to_torch_labels

AUTOATTACK_PACKAGES = ("torch", "pyautoattack")
BATCH_SIZE = 250


def run_autoattack(network, dataset, norm, epsilon):
    """Attack `network` on `dataset`; return the robust indices, pass counts and CPU seconds."""
    pass_counter = PassCounter(network)
    images, labels = to_torch_images(dataset.images).contiguous(), to_torch_labels(dataset.labels)
    attack = AutoAttack(pass_counter, norm=norm, eps=epsilon, seed=0)
    (_, predictions), seconds = measure_cpu_time(
        lambda: attack.run_standard_evaluation(images, labels, batch_size=BATCH_SIZE)
    )
    return {
        "images": len(dataset),
        "survivors": format_indices(predictions == labels),
        **pass_counter.pass_counts,
        "seconds": seconds,
    }
