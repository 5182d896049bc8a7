"""PyTorch function modes that control the gradient at rounding and stop-gradient operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROUNDING_FUNCTIONS = {
    getattr(namespace, name)
    for namespace in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc")
}


@torch.library.custom_op("jaxadv::straight_through", mutates_args=())
def straight_through(smooth: Tensor, exact: Tensor) -> Tensor:
    """Return `exact` with the gradient of `smooth`. Stored model hashes include the op name."""
    return exact.clone()


straight_through.register_fake(lambda smooth, exact: torch.empty_like(exact))
straight_through.register_autograd(lambda context, cotangents: (cotangents, None))


class StraightThroughMode(TorchFunctionMode):
    """A mode that uses the straight-through estimator for rounding, whose true gradient is zero."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in ROUNDING_FUNCTIONS and args and result.is_floating_point():
            return straight_through(args[0], result.detach() if result.requires_grad else result)
        return result


class ExportMode(TorchFunctionMode):
    """A mode that rewrites the operations that `torch.export` would remove or reject.

    Attributes:
        last_sigmoid: The input and output of the last sigmoid, for a module that ends in one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last_sigmoid: tuple[Tensor, Tensor] | None = None
        # Track `no_grad` here: `torch.is_grad_enabled()` is also false in an `autograd.Function`.
        self._is_grad_disabled = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._C._set_grad_enabled:
            self._is_grad_disabled = not args[0]
        result = EXPORT_REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
        if func in (torch.sigmoid, Tensor.sigmoid) and args:
            self.last_sigmoid = args[0], result
        is_new_tensor = isinstance(result, Tensor) and not any(result is value for value in args)
        return result.detach() if self._is_grad_disabled and is_new_tensor else result


def _fake_quantize_per_tensor(
    x: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    levels = x * (1 / scale)
    levels = straight_through(levels, levels.round()) + zero_point
    return (levels.clamp(quant_min, quant_max) - zero_point) * scale


def _fake_quantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    return _fake_quantize_per_tensor(
        x.movedim(axis, -1), scale, zero_point, quant_min, quant_max
    ).movedim(-1, axis)


EXPORT_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {
    Tensor.data.__get__: Tensor.detach,
    torch.fake_quantize_per_tensor_affine: _fake_quantize_per_tensor,
    torch.fake_quantize_per_channel_affine: _fake_quantize_per_channel,
}
