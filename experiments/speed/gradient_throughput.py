"""Compare jaxadv's PGD gradient throughput with eager PyTorch and `torch.compile`, offline.

The implementations are interleaved in one process, and PyTorch uses the memory format and batch
size with the highest throughput. Weights are random, which does not change the computation. If the
process is pinned to one core, as with `taskset -c 0`, it measures CPU time.
"""

import functools
import os
import time

import jax
import timm
import torch
from torch import nn

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.results import save_row
from experiments.common.timing import measure_medians
from experiments.common.torch_training import create_network
from jaxadv.benchmark.gradient_rate import create_jaxadv_timer
from jaxadv.benchmark.hardware import count_flops, measure_matmul_rate
from jaxadv.benchmark.torch_baseline import TorchBaseline, get_torch_equivalent

TIMM_NAMES = (
    "resnet50",
    "efficientnet_b0",
    "convnext_atto",
    "vit_tiny_patch16_224",
    "swin_tiny_patch4_window7_224",
    "mobilenetv3_large_100",
    "convnext_tiny",
)
IS_SINGLE_CORE = jax.default_backend() == "cpu" and len(os.sched_getaffinity(0)) == 1
CLOCK = time.process_time if IS_SINGLE_CORE else time.perf_counter
# The constructor and the image size of each network.
NETWORKS = {
    **{name: (functools.partial(timm.create_model, name), 224) for name in TIMM_NAMES},
    "wide_resnet_28_10": (functools.partial(create_network, "wrn-28-10"), 32),
    "cifar10-resnet18": (ja.load_model, 32),
}
EXTRAS = ("compiled", "bfloat16", "as-written")


class Autocast(nn.Module):
    """A wrapper that runs `network` under PyTorch's bfloat16 autocast."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.network(images)


def measure_network(network_name, extras, round_count, seconds):
    """Return each implementation's throughput, compile time and call overhead on `network_name`.

    The throughput, in gradient evaluations per second, is the median of `round_count` rounds.
    `extras` names the optional implementations to include.
    """
    constructor, image_size = NETWORKS[network_name]
    model, shape = ja.as_model(constructor()), (image_size, image_size, 3)
    start_time = CLOCK()
    flops_per_gradient = count_flops(
        model, shape, include_gradient=True
    )  # `count_flops` also triggers the export of a PyTorch module
    export_seconds = CLOCK() - start_time
    timers = {"jaxadv": create_jaxadv_timer(model, shape, clock=CLOCK)}
    baseline = TorchBaseline(get_torch_equivalent(model), shape, CLOCK)
    layout, batch_size = baseline.find_fastest_settings(timers["jaxadv"], seconds / 3)
    timers["pytorch"] = baseline.create_timer(layout, batch_size)
    if "compiled" in extras:
        torch.compiler.reset()
        timers["pytorch_compiled"] = baseline.create_timer(layout, batch_size, torch.compile)
    if "bfloat16" in extras:
        timers["jaxadv_bfloat16"] = create_jaxadv_timer(model, shape, "bfloat16", CLOCK)
        timers["pytorch_bfloat16"] = baseline.create_timer(layout, batch_size, Autocast)
    if "as-written" in extras:
        unoptimized_model = model.replace(rewrites=False)
        timers["jaxadv_as_written"] = create_jaxadv_timer(unoptimized_model, shape, clock=CLOCK)
    measurements = {
        name: functools.partial(timer.measure_rate, seconds) for name, timer in timers.items()
    }
    rates = measure_medians(measurements | {"matmul": measure_matmul_rate}, round_count)
    matmul_flops = rates.pop("matmul")
    return {
        "gradients_a_second": rates,
        "ratio": rates["jaxadv"] / rates["pytorch"],
        "matmul_flops": matmul_flops,
        "share_of_matmul_rate": rates["jaxadv"] * flops_per_gradient / matmul_flops,
        "export_seconds": export_seconds,
        "images": {name: timer.image_count for name, timer in timers.items()},
        "compile_seconds": {name: timer.compile_seconds for name, timer in timers.items()},
        "start_seconds": {name: timer.overhead_seconds for name, timer in timers.items()},
        "pytorch_layout": layout,
        "rounds": round_count,
    }


def main():
    """Update the selected rows of speed_<backend>_jax<version>.json."""
    parser = create_parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=list(NETWORKS), choices=NETWORKS)
    parser.add_argument("--extras", nargs="*", default=EXTRAS[:1], choices=EXTRAS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the duration of one measurement")
    args = parser.parse_args()
    # Flush denormals to zero, as XLA does: random weights produce them, which slows PyTorch down.
    torch.set_flush_denormal(True)
    results_name = f"speed_{jax.default_backend()}_jax{jax.__version__}"
    for network_name in args.rows:
        row = measure_network(network_name, args.extras, args.rounds, args.seconds)
        save_row(results_name, network_name, row, ["torch", "timm"])
        jax.clear_caches()


if __name__ == "__main__":
    main()
