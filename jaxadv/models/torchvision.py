"""Load PyTorch weights from a safetensors file with torchvision's parameter names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
import safetensors.numpy

from jaxadv.core.model import Model
from jaxadv.errors import InputError
from jaxadv.models.config import ModelConfig

# The prefixes that DataParallel and torch.compile add to every parameter name.
WRAPPER_PREFIXES = ("module", "_orig_mod")
BATCH_NORM_NAMES = {"running_mean": "mean", "running_var": "var"}


def load_resnet(
    path: Path, mean: Sequence[float], std: Sequence[float], has_pool: bool | None
) -> Model:
    """Load the ResNet at `path`, inferring its options from the tensor names and shapes.

    The tensors do not determine whether a max-pool follows a 3 x 3 stem; `has_pool` specifies it.
    """
    weights = read_weights(path)
    options = infer_resnet_options(weights, path)
    if options["stem"] == "cifar" and has_pool is None:
        raise InputError(
            f"{path} has a 3 x 3 conv1, and does not record whether a max-pool layer follows it; "
            f"pass {path.name}:no-pool (the CIFAR convention) or {path.name}:pool."
        )
    if options["stem"] == "imagenet" and has_pool is False:
        raise InputError(
            f"{path} has torchvision's 7 x 7 stem, which includes a max-pool layer; omit the "
            ":no-pool suffix."
        )
    if options["stem"] == "cifar" and has_pool:
        options["stem"] = "cifar-pool"
    return ModelConfig("resnet", options, mean, std).build_model(weights, path)


def infer_resnet_options(weights: dict[str, np.ndarray], path: Path) -> dict[str, Any]:
    """Return the `ResNet` arguments that match `weights`. Error messages include `path`."""
    missing_names = [
        f"{name}.weight" for name in ("conv1", "fc") if f"{name}.kernel" not in weights
    ]
    if missing_names:
        raise InputError(
            f"{path} is missing conv1.weight or fc.weight (not found: {', '.join(missing_names)}); "
            "pass a ResNet with torchvision's parameter names."
        )
    stem_kernel = weights["conv1.kernel"]
    return {
        "classes": weights["fc.kernel"].shape[-1],
        "stem": "cifar" if len(stem_kernel) == 3 else "imagenet",
        "width": stem_kernel.shape[-1],
        "blocks": [_count_blocks(weights, f"layer{stage}") for stage in (1, 2, 3, 4)],
        "bottleneck": "layer1.0.conv3.kernel" in weights,
    }


def read_weights(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors in the file `path`, converted to Flax's names and layouts."""
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not a safetensors file ({error}); download or export it again."
        ) from None
    weights = {}
    for name, tensor in tensors.items():
        *layer_path, parameter_name = (
            component for component in name.split(".") if component not in WRAPPER_PREFIXES
        )
        if parameter_name == "num_batches_tracked":
            continue
        if parameter_name == "weight":
            parameter_name = "scale" if tensor.ndim == 1 else "kernel"
            tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        weights[".".join([*layer_path, BATCH_NORM_NAMES.get(parameter_name, parameter_name)])] = (
            tensor
        )
    return weights


def _count_blocks(weights: dict[str, np.ndarray], stage: str) -> int:
    return max(len({name.split(".")[1] for name in weights if name.startswith(f"{stage}.")}), 1)
