"""Input and gradient transformations for a `Descent`, used by transfer attacks."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray, PyTree

from jaxadv.core.array_ops import Pixels, Scalar, divide_or_zero
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region
from jaxadv.core.tree import TypedPyTreeNode


class Transform(TypedPyTreeNode):
    """An input or gradient transformation. Override `view`, or `init` and `update` as in Optax.

    Attributes:
        views: The number of transformed copies that `view` produces; 0 if it is the identity.

    Example:
        >>> class OnlyGreen(ja.transforms.Transform):
        ...     def update(self, gradient, state, region):
        ...         return gradient * np.float32([0, 1, 0]), state
        >>> x = ja.perturb(ja.transfer.recipe(OnlyGreen()), model, images, labels, ja.Linf(0.1))
        >>> print(np.asarray(x)[0, 0, 0].round(2))
        [0.6 0.5 0.2]
    """

    views: ClassVar[int] = 0

    def init(self, region: Region) -> PyTree:
        """Return the initial state for an attempt in the feasible set `region`."""
        return ()

    def view(
        self, image: Pixels, state: PyTree, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        """Return transformed copy `index` of `image`. `step` is the next step size per value."""
        return image

    def update(self, gradient: Pixels, state: PyTree, region: Region) -> tuple[Pixels, PyTree]:
        """Return the transformed `gradient` and the next `state`."""
        return gradient, state


class Momentum(Transform):
    """Momentum (Dong et al., arXiv 1710.06081).

    The velocity v = decay * v + g / mean |g| replaces the gradient g.

    Example:
        >>> gradient, v = np.float32([1, -3]), np.float32([2, 2])
        >>> print(ja.transforms.Momentum(decay=0.5).update(gradient, v, region=None)[0])
        [ 1.5 -0.5]
    """

    decay: float = 1.0

    def init(self, region: Region) -> Pixels:
        return jnp.zeros_like(region.image)

    def update(self, gradient: Pixels, state: Pixels, region: Region) -> tuple[Pixels, Pixels]:
        velocity = self.decay * state + divide_or_zero(gradient, jnp.abs(gradient).mean())
        return velocity, velocity


class Nesterov(Momentum):
    """Nesterov momentum (Lin et al., arXiv 1908.06281).

    The gradient is evaluated at `image - decay * step_size * velocity`.

    Example:
        >>> print(ja.transforms.Nesterov().view(0.5, state=2.0, step=0.125, index=0, key=None))
        0.25
    """

    views = 1

    def view(
        self, image: Pixels, state: Pixels, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        return image - self.decay * step * state


class Warp(Transform):
    """The base class of geometric transformations.

    Attributes:
        filled: The unpadded fractions of the height and the width, from the top left.
            `attack_photos` sets this attribute, because it pads photos to reuse compiled code.

    Example:
        >>> print(ja.transforms.Warp(filled=(0.5, 1.0)).size(images[0]))
        [2. 4.]
    """

    filled: tuple[float, float] = struct.field(default=(1.0, 1.0), kw_only=True)

    def size(self, image: Pixels) -> Float[Array, " 2"]:
        """Return the height and the width of `image` without its padding."""
        return jnp.round(jnp.array(self.filled) * jnp.array(image.shape[:2]))


class InputDiversity(Warp):
    """Input diversity (Xie et al., arXiv 1803.06978): random downscaling and zero padding.

    Attributes:
        probability: The probability of applying the transformation.
        smallest: The minimum scale factor. The factor is uniform between `smallest` and 1.

    Example:
        >>> view = jax.jit(ja.transforms.InputDiversity(probability=1.0, smallest=0.5).view)
        >>> print(np.sum(view(images[0], (), 0.0, 0, jax.random.key(0))) < images[0].sum())
        True
    """

    probability: float = 0.5
    smallest: float = 0.9

    views = 1

    def view(
        self, image: Pixels, state: PyTree, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        apply_sample, scale_sample, *offset_samples = sample_uniform(key, (4,))
        scale = jnp.where(
            apply_sample < self.probability, 1 - scale_sample * (1 - self.smallest), 1
        )
        shift = jnp.floor(jnp.stack(offset_samples) * (1 - scale) * self.size(image))
        return jax.image.scale_and_translate(
            image, image.shape, (0, 1), jnp.stack([scale, scale]), shift, "linear", antialias=False
        )


class BlockShuffle(Warp):
    """Block shuffle and rotation (Wang et al., arXiv 2308.10299).

    The image is split into strips and each strip into blocks, at random positions. The strips are
    shuffled, as are the blocks of each strip. Each block is rotated about its center, with zero
    padding.

    Attributes:
        copies: The number of transformed copies per step; each costs one gradient evaluation.
        blocks: The number of strips, and of blocks per strip.
        degrees: The maximum absolute rotation angle, in degrees.
        zoom: The maximum factor by which a block is scaled up or down along each axis.

    Example:
        >>> view = jax.jit(ja.transforms.BlockShuffle(degrees=0.0).view)
        >>> image = np.arange(4.0).reshape(2, 2, 1)
        >>> print(np.sort(view(image, (), 0.0, 0, jax.random.key(0)), axis=None))
        [0. 1. 2. 3.]
    """

    copies: int = struct.field(pytree_node=False, default=20)
    blocks: int = struct.field(pytree_node=False, default=2)
    degrees: float = 24.0
    zoom: float = 1.0

    @property
    def views(self) -> int:  # type: ignore[override]
        return self.copies

    def view(
        self, image: Pixels, state: PyTree, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        # The transform is a single gather, so that no array shape depends on the random samples.
        samples, (height, width) = (
            sample_uniform(key, (7, self.blocks, self.blocks)),
            self.size(image),
        )
        strip_indices, y_offsets, y_centers, block_heights = _shuffle_segments(
            len(image), height, samples[0, 0], samples[1, 0]
        )
        column_layout = jax.vmap(functools.partial(_shuffle_segments, image.shape[1], width))(
            samples[2], samples[3]
        )
        angles = jnp.deg2rad(self.degrees) * (2 * samples[4] - 1)
        block_parameters = jnp.cos(angles), jnp.sin(angles), *self.zoom ** (2 * samples[5:] - 1)
        column_parameters = (
            jnp.take_along_axis(values, column_layout[0], axis=1) for values in block_parameters
        )
        # The optimization barrier prevents XLA from recomputing the sines and powers for each
        # pixel.
        strip_parameters = lax.optimization_barrier((*column_layout[1:], *column_parameters))
        x_offsets, x_centers, block_widths, cos, sin, *scales = (
            values[strip_indices] for values in strip_parameters
        )
        y_offsets, x_offsets = y_offsets[:, None] * scales[0], x_offsets * scales[1]
        y_offsets, x_offsets = cos * y_offsets + sin * x_offsets, cos * x_offsets - sin * y_offsets
        is_in_block = (2 * jnp.abs(y_offsets) < block_heights[:, None]) & (
            2 * jnp.abs(x_offsets) < block_widths
        )
        # Use nearest-neighbor sampling, because interpolation is three times slower on a CPU.
        rows, columns = (
            jnp.round(coordinates).astype(int)
            for coordinates in (y_centers[:, None] + y_offsets, x_centers + x_offsets)
        )
        pixels = image.reshape(-1, image.shape[2]).at[rows * image.shape[1] + columns]
        return pixels.get(mode="clip", wrap_negative_indices=False) * is_in_block[..., None]


def _shuffle_segments(
    axis_size: int,
    unpadded_size: Scalar,
    length_samples: Float[Array, " segments"],
    ranks: Float[Array, " segments"],
) -> tuple[
    Int[Array, " side"], Float[Array, " side"], Float[Array, " side"], Float[Array, " side"]
]:
    """Split an axis of length `unpadded_size` into segments, and permute them by `ranks`.

    Segment lengths are proportional to `1 + length_samples`, so their ratio is at most 2.

    Returns:
        For each of the `axis_size` coordinates: its segment index, its offset from the segment's
        center, the source coordinate of that center, and the segment's length.
    """
    ends = jnp.round(jnp.cumsum(1 + length_samples) / jnp.sum(1 + length_samples) * unpadded_size)
    lengths, coordinates = jnp.diff(ends, prepend=0), jnp.arange(axis_size)
    source_centers = jnp.sum(lengths * (ranks < ranks[:, None]), axis=1) + (lengths - 1) / 2
    segment_indices = jnp.sum(coordinates[:, None] >= ends[:-1], axis=1)
    return (
        segment_indices,
        coordinates - (ends - (lengths + 1) / 2)[segment_indices],
        source_centers[segment_indices],
        lengths[segment_indices],
    )


class Flatness(Transform):
    """Maximin expected flatness (Qiu et al., arXiv 2405.16181).

    The gradient g is averaged over points near the iterate x:

        copy = x + eps * (noise * uniform(-1, 1) - reach * u),  u = g / mean |g| - decay * u

    Attributes:
        copies: The number of sampled points per step; each costs one gradient evaluation.
        noise: The sampling radius, as a multiple of epsilon. In norms other than Linf, epsilon is
            distributed evenly over all values.
        reach: The weight of u, the worst-case direction estimated from earlier gradients.
        decay: The coefficient with which the previous u is subtracted.

    Example:
        >>> state = np.float32(0.1), np.float32([2, 2])  # epsilon, and u
        >>> print(ja.transforms.Flatness(decay=0.5).update(np.float32([1, -3]), state, None)[1][1])
        [-0.5 -2.5]
    """

    copies: int = struct.field(pytree_node=False, default=20)
    noise: float = 2.0
    reach: float = 0.15
    decay: float = 0.9

    @property
    def views(self) -> int:  # type: ignore[override]
        return self.copies

    def init(self, region: Region) -> tuple[Pixels, Pixels]:
        elementwise_radius = region.radius / region.norm.compute_norm(jnp.ones_like(region.image))
        return elementwise_radius * region.weights, jnp.zeros_like(region.image)

    def view(
        self, image: Pixels, state: PyTree, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        (radius, worst_case_direction), samples = state, 2 * sample_uniform(key, image.shape) - 1
        return image + radius * (self.noise * samples - self.reach * worst_case_direction)

    def update(self, gradient: Pixels, state: PyTree, region: Region) -> tuple[Pixels, PyTree]:
        radius, worst_case_direction = state
        return gradient, (
            radius,
            divide_or_zero(gradient, jnp.abs(gradient).mean()) - self.decay * worst_case_direction,
        )


class ScaleCopies(Transform):
    """Scale invariance (Lin et al., arXiv 1908.06281): average the loss over x, x / 2, x / 4, ...

    Example:
        >>> print(ja.transforms.ScaleCopies(copies=3).view(1.0, (), 0.0, jnp.arange(3), key=None))
        [1.   0.5  0.25]
    """

    copies: int = struct.field(pytree_node=False, default=5)

    @property
    def views(self) -> int:  # type: ignore[override]
        return self.copies

    def view(
        self, image: Pixels, state: PyTree, step: Scalar, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Pixels:
        return image * 0.5 ** index.astype(jnp.float32)


class TranslationSmoothing(Transform):
    """Translation invariance (Dong et al., arXiv 1904.02884): Gaussian-blur the gradient.

    This approximates the mean gradient over translated copies of the image.

    Attributes:
        reach: The kernel radius in pixels, which is three standard deviations of the Gaussian.

    Example:
        >>> update = jax.jit(ja.transforms.TranslationSmoothing(reach=3.0).update)
        >>> print(np.asarray(update(np.float32([[[0], [1], [0]]]), (), None)[0]).ravel().round(2))
        [0.61 1.   0.61]
    """

    reach: float = struct.field(pytree_node=False, default=7.0)

    def update(self, gradient: Pixels, state: PyTree, region: Region) -> tuple[Pixels, PyTree]:
        for axis, axis_size in enumerate(gradient.shape[:2]):
            max_shift = min(int(self.reach), axis_size - 1)
            padded = jnp.pad(
                gradient, [(max_shift * (pad_axis == axis),) * 2 for pad_axis in range(3)]
            )
            weighted_terms = (
                math.exp(-((3 * shift / self.reach) ** 2) / 2)
                * lax.slice_in_dim(
                    padded, max_shift + shift, max_shift + shift + axis_size, axis=axis
                )
                for shift in range(-max_shift, max_shift + 1)
            )
            # The optimization barrier prevents XLA from recomputing the axis-0 sums for each shift
            # along axis 1.
            gradient = lax.optimization_barrier(sum(weighted_terms, jnp.zeros_like(gradient)))
        return gradient, state
