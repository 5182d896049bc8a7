"""Classifiers as pytrees: a static function, and weights that can change without recompilation."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, PRNGKeyArray, PyTree


class Crop(NamedTuple):
    """The preprocessing that a model's authors specify for photos: a resize, then a center crop.

    Attributes:
        filter: The name of the PIL resampling filter.
        share: The crop fraction: the model's input size divided by the size after resizing.
        mode: "center" resizes the shorter side to that size, and "squash" resizes both sides.
            "border" resizes the longer side, and pads the shorter one with `fill`.
        fill: The padding value of each channel, from 0 to 255.
        library: The library whose arithmetic to reproduce. timm resizes with PIL, and rounds the
            crop offset to even. transformers resizes with PyTorch, whose filter weights have 16
            bits, and rounds the offset down.

    Example:
        >>> crop = ja.Crop("bicubic", share=224 / 256)
        >>> print(ja.Dataset(images, labels).resized((7, 7, 3), crop).images.shape)
        (2, 7, 7, 3)
    """

    filter: str = "bilinear"
    share: float = 1.0
    mode: Literal["center", "squash", "border"] = "center"
    fill: tuple[int, ...] = ()
    library: Literal["timm", "transformers"] = "timm"


class ModelTraits(NamedTuple):
    """The static properties of a model, found by tracing it.

    Attributes:
        class_count: The number of logits, or the size of any other output.
        is_random: Whether the output depends on the PRNG key.
        has_rounding: Whether the model rounds to integers or to a low-precision float.
        overrides_gradient: Whether the model has a stop-gradient or a custom gradient rule.
        has_output_transform: Whether the last operation is a softmax, one-hot encoding or similar.
        has_nondifferentiable_op: Whether the model has an operation that JAX cannot differentiate.
        has_host_callback: Whether the model calls Python, as an untranslated PyTorch module does.
        has_thresholds: Whether the model thresholds its input, as in thermometer encoding.
        counts_queries: Whether each input image counts against a query budget.
    """

    class_count: int
    is_random: bool = False
    has_rounding: bool = False
    overrides_gradient: bool = False
    has_output_transform: bool = False
    has_nondifferentiable_op: bool = False
    has_host_callback: bool = False
    has_thresholds: bool = False
    counts_queries: bool = False


class Model(struct.PyTreeNode):
    """An image classifier: a pure function and its weights. `as_model` creates one from a network.

    Attributes:
        fn: `fn(params, images)` returns the logits of a batch of channels-last images in [0, 1].
            It must include any normalization, and must treat each image independently.
        params: Any pytree of arrays.
        class_names: The class name of each logit, if known.
        input_shape: The (height, width, channels) that the model expects, if it is fixed.
        crop: The preprocessing that converts a photo to `input_shape`, if known.
        random: Whether `fn` takes a JAX PRNG key as its third argument.
        rewrites: Whether to replace layers by faster equivalents. False runs `fn` unmodified.

    Example:
        >>> linear = ja.Model(lambda w, x: x.mean(axis=(1, 2)) @ w, np.eye(3, dtype=np.float32))
        >>> print(linear(images).argmax(axis=1))
        [0 2]
    """

    # Stored model hashes include the field names, so renaming a field invalidates existing runs.
    fn: Callable[..., Array] = struct.field(pytree_node=False)
    params: PyTree = None
    class_names: tuple[str, ...] | None = struct.field(pytree_node=False, default=None)
    input_shape: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)
    crop: Crop | None = struct.field(pytree_node=False, default=None)
    random: bool = struct.field(pytree_node=False, default=False)
    rewrites: bool = struct.field(pytree_node=False, default=True)
    # The `aux` argument of `fn`, if it takes one: one row per image, or one row to broadcast.
    aux: PyTree = struct.field(default=None, repr=False)
    # True for a black-box model, whose `fn` counts queries and takes a mask of the active rows as
    # its third argument.
    metered: bool = struct.field(pytree_node=False, default=False, repr=False)

    def __call__(
        self, images: Float[Array, "n h w c"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "n classes"]:
        """Run the unmodified `fn` on `images`. For compiled inference, use `jaxadv.predict`."""
        keys = [jax.random.key(0) if key is None else key] if self.random else []
        if self.aux is None:
            return self.fn(self.params, images, *keys)
        aux = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (len(images), *leaf.shape[1:])), self.aux
        )
        return self.fn(self.params, images, *keys, aux=aux)


class Ensemble(struct.PyTreeNode):
    """Classifiers with the same inputs and classes. An attack must succeed on every member.

    Attributes:
        members: The models. Each includes its resizing and normalization; see `for_photos`.
        weights: The weight of each member in the weighted sum of logits; equal by default.

    Example:
        >>> max_pool_model = ja.as_model(lambda x: x.max(axis=(1, 2)))
        >>> print(ja.Ensemble([model, max_pool_model], weights=[2, 1])(images).shape)
        (2, 2, 3)
    """

    members: Sequence[Model]
    weights: Any = None

    def __call__(
        self, images: Float[Array, "n h w c"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "n members classes"]:
        """Return the logits of each unmodified member for `images`."""
        # Loop over the members, because stacked weights would turn each convolution into a slower
        # grouped convolution.
        member_logits = [
            member(images, derive_member_key(key, index))
            for index, member in enumerate(self.members)
        ]
        return jnp.stack([logits.astype(jnp.float32) for logits in member_logits], axis=1)


def derive_member_key(key: PRNGKeyArray | None, index: int) -> PRNGKeyArray | None:
    """Return an independent PRNG key for the ensemble member at `index`."""
    return key if key is None or index == 0 else jax.random.fold_in(key, index)


class ForeignNetwork(struct.PyTreeNode):
    """A non-JAX network. It is stored in `params`, so that it can be found in a wrapped model."""

    def refresh_state(self) -> "ForeignNetwork":
        """Return this network, updated with the current state of the user's source network."""
        raise NotImplementedError

    def describe_execution(self, image_shape: tuple[int, ...]) -> str:
        """Describe the execution mode of this network for `image_shape`, and the reason for it."""
        raise NotImplementedError


def refresh_foreign_networks(model: PyTree) -> PyTree:
    """Return `model` with each `ForeignNetwork` synchronized with the user's source network."""
    if not list_foreign_networks(model):
        return model
    return jax.tree.map(
        lambda node: node.refresh_state() if _is_foreign(node) else node, model, is_leaf=_is_foreign
    )


def describe_foreign_networks(model: PyTree, image_shape: tuple[int, ...]) -> list[str]:
    """Return report notes on how the foreign networks of an already traced `model` are executed."""
    return list(
        dict.fromkeys(
            network.describe_execution(tuple(image_shape))
            for network in list_foreign_networks(model)
        )
    )


def list_foreign_networks(model: PyTree) -> list[ForeignNetwork]:
    """Return the foreign networks in `model`, which may be an ensemble."""
    return list(filter(_is_foreign, jax.tree.leaves(model, is_leaf=_is_foreign)))


def _is_foreign(node: Any) -> bool:
    return isinstance(node, ForeignNetwork)
