"""Record every ATen operation of a forward or backward pass, in eager mode or TorchScript."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Origin(NamedTuple):
    """The provenance of a tensor.

    Attributes:
        tensor_index: The index of the tensor in creation order.
        operation: The name of the operation that wrote it.
        weight_mask: A bit mask of the weights that it depends on.
    """

    tensor_index: int
    operation: str
    weight_mask: int


class OperationRecorder(TorchDispatchMode):
    """A mode that hashes operations, scalar arguments and constants, but not weight values."""

    def __init__(self, weights: Sequence[Tensor], images: Tensor) -> None:
        super().__init__()
        self.digest = hashlib.sha256(repr(len(weights)).encode())
        # Tensors are identified by storage address, so keep references to prevent address reuse.
        self._tensors: list[Tensor] = []
        self._origins: dict[int, Origin] = {}
        for index, tensor in enumerate(weights):
            self._register_tensor(tensor, "weight", 1 << index)
        self._register_tensor(images, "images", 0)

    def get_origin(self, tensor: Tensor) -> Origin:
        """Return the `Origin` of `tensor`'s storage, registering unknown storage as a constant."""
        if _get_storage_id(tensor) not in self._origins:
            self.digest.update(_to_bytes(tensor))
            self._register_tensor(tensor, "constant", 0)
        return self._origins[_get_storage_id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tokens, weight_mask = [str(func)], 0
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor):
                origin = self.get_origin(value)
                weight_mask |= origin.weight_mask
                tokens.append(f"{origin.tensor_index}{tuple(value.shape)}{value.dtype}")
            elif isinstance(value, int | float | str | torch.dtype | None):
                tokens.append(repr(value))
        self.digest.update(" ".join(tokens).encode())
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, Tensor) and not getattr(func, "is_view", False):
                self._register_tensor(
                    value, func.name().partition("::")[2].partition(".")[0], weight_mask
                )
        return result

    def _register_tensor(self, tensor: Tensor, operation: str, weight_mask: int) -> None:
        self._origins[_get_storage_id(tensor)] = Origin(len(self._tensors), operation, weight_mask)
        self._tensors.append(tensor)


def _to_bytes(tensor: Tensor) -> memoryview:
    """Return the values of `tensor` as bytes. `tensor` may be sparse, quantized or on a GPU."""
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().to_dense()
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data


def _get_storage_id(tensor: Tensor) -> int:
    has_storage = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)
