"""Published defenses that mask gradients, as PyTorch functions of images, features or logits."""

import math

import torch
from torch import nn
from torch.nn import functional

RGB_TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
YCBCR_TO_RGB = RGB_TO_YCBCR.inverse()
FREQUENCIES = torch.arange(8.0)
# The orthonormal 8-point DCT-II, with one frequency per row.
DCT = (
    torch.cos(FREQUENCIES[:, None] * (FREQUENCIES + 0.5) * math.pi / 8)
    * torch.where(FREQUENCIES > 0, 0.5, 8**-0.5)[:, None]
)
# The sum u + v of each frequency pair. JPEG's quantization tables are approximated as linear in it.
FREQUENCY_SUMS = FREQUENCIES[:, None] + FREQUENCIES


class Lambda(nn.Module):
    """A layer that applies `function`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def apply_k_winners(features):
    """Apply k-winners-take-all (Xiao et al., arXiv 1905.10510).

    Keep the largest 20% of each image's `features`, and set the other values to zero.
    """
    flat_features = features.flatten(1)
    threshold = flat_features.topk(flat_features.shape[1] // 5).values[:, -1:]
    return (flat_features * (flat_features >= threshold)).view_as(features)


def reduce_bit_depth(images, bit_count):
    """Round `images` in [0, 1] to `bit_count` bits."""
    max_level = 2**bit_count - 1
    return torch.round(images * max_level) / max_level


def squeeze_features(images):
    """Round `images` to 4 bits, then apply a 2 x 2 median filter (Xu et al., arXiv 1704.01155)."""
    x = functional.pad(reduce_bit_depth(images, 4), (0, 1, 0, 1), "replicate")
    a, b, c, d = x[..., 1:, 1:], x[..., 1:, :-1], x[..., :-1, 1:], x[..., :-1, :-1]
    extremes = torch.maximum(a.maximum(b), c.maximum(d)) + torch.minimum(a.minimum(b), c.minimum(d))
    return (a + b + c + d - extremes) / 2


def compress_jpeg(images, smooth_gradient=False):
    """Apply JPEG at about quality 50 to 32 x 32 `images` (Guo et al., arXiv 1711.00117).

    With `smooth_gradient`, the output is the same, but rounding has the gradient of Shin and
    Song's r + (x - r)^3, where r = round(x).
    """
    step_sizes = (12 + torch.tensor([7.0, 14, 14]).view(3, 1, 1, 1, 1) * FREQUENCY_SUMS) / 255
    blocks = (images - 0.5).reshape(-1, 3, 4, 8, 4, 8)
    blocks = torch.einsum("dc,nchiwj->ndhwij", RGB_TO_YCBCR, blocks)
    levels = DCT @ blocks @ DCT.T / step_sizes
    rounded = levels.round()
    if smooth_gradient:
        rounded = rounded + ((levels - rounded) ** 3 - (levels - rounded).detach() ** 3)
    blocks = torch.einsum("cd,ndhwij->nchiwj", YCBCR_TO_RGB, DCT.T @ (rounded * step_sizes) @ DCT)
    return (blocks.reshape(images.shape) + 0.5).clamp(0, 1)


class DifferentiableJpeg(nn.Module):
    """JPEG on each RGB channel, with Shin and Song's r + (x - r)^3 in place of r = round(x)."""

    def __init__(self):
        super().__init__()
        # Filter 8 * u + v is the 2-D DCT basis function of the frequencies (u, v).
        self.filters = torch.einsum("ui,vj->uvij", DCT, DCT).reshape(64, 1, 8, 8)
        self.step_sizes = (6 + 3 * FREQUENCY_SUMS).reshape(64, 1, 1) / 255

    def forward(self, images):
        planes = images.reshape(-1, 1, *images.shape[2:]) - 0.5
        levels = functional.conv2d(planes, self.filters, stride=8) / self.step_sizes
        rounded = levels.round()
        coefficients = (rounded + (levels - rounded) ** 3) * self.step_sizes
        planes = functional.conv_transpose2d(coefficients, self.filters, stride=8)
        return (planes.reshape(images.shape) + 0.5).clamp(0, 1)


def apply_aaa_sine(logits, period=2.0):
    """Add a sine to the margin of `logits`, so that its slope is negative in part of each `period`.

    This is the sine variant of AAA (Chen et al., arXiv 2205.12134).
    """
    top_class, runner_up_logit, margin = _compute_top_margin(logits)
    new_margin = margin + 0.6 * period * torch.sin(2 * math.pi * margin / period)
    return logits.scatter(1, top_class, runner_up_logit + new_margin)


def apply_aaa_linear(logits, period=6.0, slope=0.7):
    """Reflect the margin of `logits` about the midpoint of its `period`, scaled by `slope`.

    This is the linear variant of AAA, in closed form and without its calibration. The margin stays
    positive, so the predicted class does not change.
    """
    top_class, runner_up_logit, margin = _compute_top_margin(logits)
    midpoint = period * (torch.floor(margin.detach() / period) + 0.5)
    return logits.scatter(1, top_class, runner_up_logit + midpoint - slope * (margin - midpoint))


def _compute_top_margin(logits):
    """Return the top class, second-highest logit and top-2 margin of `logits`, each as a column."""
    top_logits, top_classes = logits.topk(2, dim=1)
    return top_classes[:, :1], top_logits[:, 1:], top_logits[:, :1] - top_logits[:, 1:]
