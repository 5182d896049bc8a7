"""Measure the time and peak memory of `jaxadv evaluate` processes with an empty compile cache.

If --baseline is set, each command runs first in that checkout and then in the current checkout.
Paths in --data and --mnist must be absolute.
"""

import os
import tempfile
import time
from pathlib import Path

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.commands import REPOSITORY_ROOT, format_options, start_command
from experiments.common.metrics import count_passes, count_robust_points
from experiments.common.results import save_row
from experiments.common.weights import MODELS_VARIABLE

VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
# Refer to panel.py by path: importing it loads PyTorch, which inflates each subprocess's ru_maxrss.
MNIST_FAST = f"{REPOSITORY_ROOT / 'experiments/common/panel.py'}:build_mnist_fast"


def list_commands(args):
    """Return each row's `jaxadv evaluate` options, with the dataset paths from `args`.

    The epsilons for photos yield about 50% robust accuracy.
    """
    cifar10 = {"data": args.data}
    photos = {"data": args.photos / "images.csv", "first-label": 1, "limit": 16}
    mnist = {"model": MNIST_FAST, "data": args.mnist, "limit": 100}
    return {
        "cifar10-robust, 200 images": cifar10 | {"model": "cifar10-robust", "limit": 200},
        "cifar10-robust, 1,000 images": cifar10 | {"model": "cifar10-robust", "limit": 1000},
        "cifar10-resnet18, 500 images": cifar10 | {"eps": "2/255", "limit": 500},
        "ResNet-50, 16 photos": photos | {"model": "timm/resnet50.a1_in1k", "eps": "0.09/255"},
        "ViT-Ti, 16 photos": photos | {"model": VIT, "eps": "0.06/255"},
        "mnist_fast in L0, 100 images": mnist | {"norm": "l0", "eps": 10},
    }


def measure_command(checkout, options, models_directory):
    """Run `jaxadv evaluate` with `options` from the directory `checkout`, in a new process."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = format_options(options | {"out": f"{directory}/run"})
        import_paths = os.environ.get("PYTHONPATH"), str(REPOSITORY_ROOT)
        environment = {
            "JAX_COMPILATION_CACHE_DIR": directory,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            MODELS_VARIABLE: str(models_directory),
            # panel.py imports `experiments`, which an older checkout lacks. jaxadv is still
            # imported from `checkout`, because `python -m` prepends the working directory to
            # `sys.path`.
            "PYTHONPATH": os.pathsep.join(filter(None, import_paths)),
        }
        start_time = time.perf_counter()
        process = start_command("evaluate", *arguments, cwd=checkout, **environment)
        _, wait_status, usage = os.wait4(process.pid, 0)
        if exit_code := os.waitstatus_to_exitcode(wait_status):
            raise RuntimeError(
                f"`jaxadv evaluate` exited with code {exit_code} for checkout={checkout} and "
                f"{arguments=}; expected exit code 0."
            )
        wall_seconds = time.perf_counter() - start_time
        (run,) = ja.load_report(f"{directory}/run").runs
        return {
            "processor_seconds": usage.ru_utime + usage.ru_stime,
            "wall_seconds": wall_seconds,
            "peak_mb": usage.ru_maxrss / 1024,
            "robust_points": count_robust_points(run),
            "passes": count_passes(run),
        }


def main():
    """Update the selected rows of whole_command.json."""
    parser = create_parser(__doc__, "photos", "--data", "--mnist", "--models")
    parser.add_argument("--baseline", type=Path, help="the directory of another checkout")
    parser.add_argument("--rows", type=int, nargs="+", help="the row indices (default: all)")
    args = parser.parse_args()
    commands = list(list_commands(args).items())
    for name, options in (commands[index] for index in args.rows or range(len(commands))):
        baseline = args.baseline and measure_command(args.baseline, options, args.models)
        row = measure_command(REPOSITORY_ROOT, options, args.models)
        save_row("whole_command", name, row, ["torch", "timm", "ml-dtypes"])
        if baseline:
            ratio = row["processor_seconds"] / baseline["processor_seconds"]
            print(f"  {ratio:.2f} of the CPU time of the baseline: {baseline}", flush=True)


if __name__ == "__main__":
    main()
