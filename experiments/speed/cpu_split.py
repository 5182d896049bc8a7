"""Measure the speedup of `ja.split_cpu`: wall time with one CPU device, and with one per core."""

import json
import os
import subprocess
import sys

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.results import save_results
from experiments.common.timing import measure_median_seconds


def measure_workloads(dataset_name):
    """Return each workload's wall time on the first 500 images of the dataset `dataset_name`.

    The time is the median of three calls, which excludes compilation.
    """
    model, dataset = ja.load_model("cifar10-resnet18-robust"), ja.load_dataset(dataset_name)[:500]
    threat = ja.Linf(8 / 255)
    workloads = {
        "perturb": lambda: ja.perturb(ja.pgd(10), model, dataset.images, dataset.labels, threat),
        "evaluate": lambda: ja.evaluate(model, dataset, threat).runs[0].success,
    }
    return {
        name: measure_median_seconds({name: workload}, 3)[name]
        for name, workload in workloads.items()
    }


def main():
    """Start one worker per device count, because JAX fixes that count at initialization."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--worker", action="store_true", help="measure in this process; print JSON")
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure_workloads(args.data)))
        return
    command, results = [sys.executable, "-m", __spec__.name, "--worker", "--data", args.data], {}
    # With JAX_NUM_CPU_DEVICES=-1, the default, `ja.split_cpu` chooses the device count.
    for name, device_count in (("one_device", "1"), ("split", "-1")):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": device_count}
        results[name] = json.loads(subprocess.check_output(command, env=environment))
    save_results("cpu_split", results)


if __name__ == "__main__":
    main()
