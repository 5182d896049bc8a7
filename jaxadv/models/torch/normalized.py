"""Prepend input normalization to a PyTorch network, so that it takes images in [0, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from jaxadv.core.model import Model
from jaxadv.models.torch.torch_model import from_torch

PerChannel = Float[np.ndarray, " c"]


def build_normalized_model(
    network: nn.Module, scale: PerChannel, shift: PerChannel, channels: Sequence[int] | None = None
) -> Model:
    """Return a `Model` that computes `network(images[:, channels] * scale + shift)`."""
    return from_torch(_Normalized(network, scale, shift, channels).eval(), is_private=True)


class _Normalized(nn.Module):
    def __init__(
        self,
        network: nn.Module,
        scale: PerChannel,
        shift: PerChannel,
        channels: Sequence[int] | None,
    ) -> None:
        super().__init__()
        self.network, self.channels = network, channels
        self.scale, self.shift = (
            nn.Buffer(torch.tensor(values, dtype=torch.float32)[:, None, None])
            for values in (scale, shift)
        )

    def forward(self, images: Float[Tensor, "n c h w"]) -> Any:
        images = images if self.channels is None else images[:, self.channels]
        return self.network(images * self.scale + self.shift)
