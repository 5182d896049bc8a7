"""Time the input gradients of a user's model in jaxadv and in PyTorch, on the same device."""

import importlib.util
import statistics
from typing import Any

import jax

from jaxadv.benchmark.gradient_rate import GradientTimer, create_jaxadv_timer
from jaxadv.benchmark.hardware import count_flops, count_independent_devices
from jaxadv.core.model import Model

# The approximate duration of one throughput measurement, in seconds.
MEASUREMENT_SECONDS = 2.0


def time_model(
    model: Model, shape: tuple[int, ...], round_count: int
) -> tuple[list[dict[str, Any]], str]:
    """Return one result row per implementation, and the reason for skipping PyTorch.

    The reason is "" if PyTorch was benchmarked. The measurements of the implementations are
    interleaved, and each throughput is the median of `round_count` rounds.
    """
    timers = {
        "jaxadv": create_jaxadv_timer(model, shape),
        "jaxadv in bfloat16": create_jaxadv_timer(model, shape, "bfloat16"),
    }
    torch_timers, skip_reason = _create_torch_timers(model, shape, timers["jaxadv"])
    timers |= torch_timers
    rates_by_round = [
        {name: timer.measure_rate(MEASUREMENT_SECONDS) for name, timer in timers.items()}
        for _ in range(round_count)
    ]
    flops_per_gradient = count_flops(model, shape, include_gradient=True)
    rows = [
        {
            "work": name,
            "images": timer.image_count,
            "compile_seconds": timer.compile_seconds,
            "gradients_per_second": (
                median_rate := statistics.median(rates[name] for rates in rates_by_round)
            ),
            "flops_per_second": median_rate * flops_per_gradient,
        }
        for name, timer in timers.items()
    ]
    return rows, skip_reason


def _create_torch_timers(
    model: Model, shape: tuple[int, ...], jaxadv_timer: GradientTimer
) -> tuple[dict[str, GradientTimer], str]:
    """Return `({row_name: timer}, "")` for the PyTorch equivalent of `model` on images of `shape`.

    Return `({}, reason)` if PyTorch cannot be benchmarked.
    """
    if not importlib.util.find_spec("torch"):
        return {}, "the package torch is not installed"
    from jaxadv.benchmark import torch_baseline

    if not torch_baseline.get_torch_device():
        return {}, f"torch cannot use the device of JAX's {jax.default_backend()} backend"
    if (module := torch_baseline.get_torch_equivalent(model)) is None:
        return (
            {},
            "--model is neither a PyTorch module nor an architecture that timm can build here",
        )
    try:
        baseline = torch_baseline.TorchBaseline(module, shape)
    except (RuntimeError, TypeError):  # `copy.deepcopy(module)` can raise these exceptions.
        return {}, "copy.deepcopy failed on the module of --model"
    if not baseline.networks:
        return {}, "torch.autograd computes no input gradient for the module of --model"
    # On an accelerator, PyTorch uses only the first device.
    device_count = count_independent_devices(jax.local_device_count())
    layout, batch_size = baseline.find_fastest_settings(jaxadv_timer, MEASUREMENT_SECONDS / 2)
    name = f"PyTorch, {layout.replace('_', ' ')}" + ", one device" * (device_count > 1)
    return {name: baseline.create_timer(layout, batch_size)}, ""
