"""The PyTorch implementation of the PGD benchmark. Importing this module requires PyTorch."""

import contextlib
import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import torch
from flax import nnx
from torch import Tensor, nn

from jaxadv.benchmark.gradient_rate import EPSILON, GradientTimer
from jaxadv.core.model import Model
from jaxadv.models.inception import InceptionV3
from jaxadv.models.resnet import Bottleneck, ResNet
from jaxadv.models.torch.module_inspection import inspect_module
from jaxadv.models.torch.module_state import call_module, get_device_and_dtype
from jaxadv.models.torch.torch_model import Network
from jaxadv.models.vgg import VGG16

LAYOUTS = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}
TIMM_NAMES: dict[type, str] = {VGG16: "vgg16", InceptionV3: "inception_v3"}
# The speedup factor that each doubling or halving must exceed to continue the batch size search.
MIN_SPEEDUP = 1.02


def get_torch_equivalent(model: Model) -> nn.Module | None:
    """Return a PyTorch module with the architecture of `model`, or None if none is available.

    For a PyTorch model, return the original module. For a built-in architecture, return the timm
    implementation with random weights.
    """
    if isinstance(model.params, Network):
        return model.params.architecture.module
    if not hasattr(model.fn, "graph") or not importlib.util.find_spec("timm"):
        return None
    import timm

    network = getattr(nnx.merge(model.fn.graph, model.params), "network", None)
    if type(network) is not ResNet:
        timm_name = TIMM_NAMES.get(type(network))
        return timm.create_model(timm_name) if timm_name else None
    stages = network.layer1, network.layer2, network.layer3, network.layer4
    channel_count, width = network.conv1.kernel.shape[2:]
    timm_resnet: Any = timm.models.resnet
    module = timm_resnet.ResNet(
        timm_resnet.Bottleneck if isinstance(stages[0][0], Bottleneck) else timm_resnet.BasicBlock,
        tuple(map(len, stages)),
        network.fc.kernel.shape[1],
        channel_count,
        act_layer=nn.SiLU if network.activate is nnx.silu else nn.ReLU,
    )
    if network.stem != "imagenet":
        module.conv1 = nn.Conv2d(channel_count, width, 3, padding=1, bias=False)
        module.maxpool = nn.Identity() if network.stem == "cifar" else module.maxpool
    return module if width == module.conv1.out_channels else None


def get_torch_device() -> str | None:
    """Return PyTorch's name for JAX's first device, or None if PyTorch cannot use that device."""
    if jax.default_backend() == "cpu":
        return "cpu"
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else None


class TorchBaseline:
    """The PGD benchmark of `module`, with one copy of `module` per supported memory format.

    `shape` is the (height, width, channels) shape of one image.
    """

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], clock: Callable[[], float] | None = None
    ) -> None:
        self._shape, self._clock, self._head = shape, clock, inspect_module(module, shape).head
        self._dtype = get_device_and_dtype(module)[1]
        self.networks: dict[str, Any] = {}
        for layout, memory_format in LAYOUTS.items():
            network: Any = copy.deepcopy(module).eval().requires_grad_(False).to(get_torch_device())
            # Skip a memory format that raises: `Tensor.view` rejects `channels_last` feature maps,
            # and some modules are not differentiable.
            with contextlib.suppress(RuntimeError):
                self._run_pgd(network.to(memory_format=memory_format), layout, 2, 1)
                self.networks[layout] = network

    def find_fastest_settings(self, jaxadv_timer: GradientTimer, seconds: float) -> tuple[str, int]:
        """Return the fastest memory format and batch size, timing each candidate for `seconds`.

        The search doubles or halves the batch size. The initial batch size is the throughput of
        `jaxadv_timer` in gradients per second, capped at `jaxadv_timer.image_count`.
        """
        initial_size = max(
            min(int(jaxadv_timer.measure_rate(seconds)), jaxadv_timer.image_count), 1
        )

        def measure_rate(layout: str, batch_size: int) -> float:
            return self.create_timer(layout, batch_size).measure_rate(seconds)

        best_rate, layout = max(
            (measure_rate(layout, initial_size), layout) for layout in self.networks
        )
        for factor in (2, 0.5):
            batch_size = initial_size
            with contextlib.suppress(torch.OutOfMemoryError):
                while (candidate_size := int(batch_size * factor)) and (
                    candidate_rate := measure_rate(layout, candidate_size)
                ) > MIN_SPEEDUP * best_rate:
                    best_rate, batch_size = candidate_rate, candidate_size
            if batch_size != initial_size:
                return layout, batch_size
        return layout, initial_size

    def create_timer(
        self, layout: str, batch_size: int, wrapper: Callable[[Any], Any] = lambda network: network
    ) -> GradientTimer:
        """Return a PGD timer for the network in `layout`, after applying `wrapper` to it.

        An example of `wrapper` is `torch.compile`.
        """
        network = wrapper(self.networks[layout])
        return GradientTimer(
            lambda step_count: self._run_pgd(network, layout, batch_size, step_count),
            batch_size,
            self._clock,
        )

    def _run_pgd(self, network: nn.Module, layout: str, batch_size: int, step_count: int) -> None:
        height, width, channel_count = self._shape
        clean_images = torch.rand(
            batch_size, channel_count, height, width, device=get_torch_device(), dtype=self._dtype
        )
        clean_images = clean_images.contiguous(memory_format=LAYOUTS[layout])
        lower, upper = (clean_images - EPSILON).clamp(min=0), (clean_images + EPSILON).clamp(max=1)
        images: Tensor = clean_images
        labels = torch.zeros(batch_size, dtype=torch.long, device=get_torch_device())
        # Use the same settings as JAX: disable TF32 and enable convolution autotuning.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            for _ in range(step_count):
                logits = self._head.extract_scores(
                    call_module(network, images.requires_grad_().clone())
                )
                (gradient,) = torch.autograd.grad(
                    nn.functional.cross_entropy(logits, labels), images
                )
                images = (images.detach() + EPSILON / 4 * gradient.sign()).clamp(lower, upper)
        images.sum().item()  # `item` blocks until the GPU has finished.
