"""Model handles for traced engine functions: placeholder network calls, or an inlined model.

A trace with placeholders contains no model code or weights, so all models with the same
`MemberSignature` values share the trace.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from jaxadv.core.model import Ensemble, ModelTraits, derive_member_key
from jaxadv.runtime.host_program import network_call_p
from jaxadv.runtime.model_inspection import get_output_shape, get_traits
from jaxadv.runtime.network import (
    Context,
    Network,
    NetworkMode,
    create_network,
    get_context_types,
)

# Maps (images, key, active mask, aux) to the `Network` outputs of each member.
EnsembleNetwork = Callable[[Array, PRNGKeyArray, ArrayLike, PyTree], list[list[Array]]]


class MemberSignature(NamedTuple):
    """The properties of one ensemble member on which a caller's trace depends."""

    traits: ModelTraits
    output_shape: tuple[int, ...]
    takes_aux: bool


@dataclasses.dataclass(frozen=True)
class ModelHandle:
    """Represents an ensemble's forward and backward passes as `network_call_p` placeholders."""

    signatures: tuple[MemberSignature, ...]

    def create_network(self, mode: NetworkMode) -> EnsembleNetwork:
        """Return the ensemble's network for `mode`. Create it outside any loop that calls it."""
        networks = [
            self._create_member_network(index, simplify_mode(mode, signature.traits))
            for index, signature in enumerate(self.signatures)
        ]

        def apply_members(images: Array, key: PRNGKeyArray, active: Any, aux: PyTree) -> Any:
            contexts = (
                Context(
                    active,
                    derive_member_key(key, index) if traits.is_random else None,
                    aux if takes_aux else None,
                )
                for index, (traits, _, takes_aux) in enumerate(self.signatures)
            )
            return [network(images, each) for network, each in zip(networks, contexts, strict=True)]

        return apply_members

    def _create_member_network(self, index: int, mode: NetworkMode) -> Network:
        shape = (mode.input_shape[0], *self.signatures[index].output_shape)
        output_types = (jax.core.ShapedArray(shape, jnp.float32),) * (1 + mode.has_loss_logits)
        gradient_type = jax.core.ShapedArray(mode.input_shape, jnp.float32)

        def bind_forward(kind: str, images: Array, context: Context) -> tuple[list[Array], Array]:
            # The last result is a scalar placeholder for the residuals.
            *outputs, residuals = network_call_p.bind(
                images,
                *jax.tree.leaves(context),
                request=NetworkRequest(kind, index, mode),
                output_types=(*output_types, jax.core.ShapedArray((), jnp.float32)),
            )
            return outputs, residuals

        def bind_backward(residuals: Array, cotangents: list[Array]) -> tuple[Array, None]:
            request = NetworkRequest("backward", index, mode)
            operands = residuals, cotangents[-1]
            return network_call_p.bind(*operands, request=request, output_types=(gradient_type,))[
                0
            ], None

        network = jax.custom_vjp(lambda images, context: bind_forward("primal", images, context)[0])
        network.defvjp(functools.partial(bind_forward, "forward"), bind_backward)
        return network


@dataclasses.dataclass(frozen=True)
class InlineModel(ModelHandle):
    """A handle that traces the ensemble's forward and backward passes directly into the caller."""

    model: Ensemble
    networks: dict[NetworkMode, EnsembleNetwork]

    def create_network(self, mode: NetworkMode) -> EnsembleNetwork:
        return self.networks.get(mode) or super().create_network(mode)

    def _create_member_network(self, index: int, mode: NetworkMode) -> Network:
        member, is_random = self.model.members[index], self.signatures[index].traits.is_random
        context_types = get_context_types(member, mode.input_shape[0], is_random)
        return create_network(member, apply_rewrite_setting(mode, self.model), context_types)


class NetworkRequest(NamedTuple):
    """A request for one forward or backward pass of the ensemble member at `member_index`.

    `kind` is "primal" for a forward pass without a gradient, and "forward" or "backward" otherwise.
    """

    kind: str
    member_index: int
    mode: NetworkMode


def get_signatures(model: Ensemble, image_shape: tuple[int, ...]) -> tuple[MemberSignature, ...]:
    """Return the `MemberSignature` of each member of the ensemble `model`."""
    shape = (1, *image_shape)
    return tuple(
        MemberSignature(
            get_traits(Ensemble([m]), shape), get_output_shape(m, shape), m.aux is not None
        )
        for m in model.members
    )


def simplify_mode(mode: NetworkMode, traits: ModelTraits) -> NetworkMode:
    """Return `mode` without BPDA if BPDA has no effect, so that more callers share a network."""
    if mode.bpda == "all" or (mode.bpda != "none" and masks_gradient(traits)):
        return mode
    return mode._replace(bpda="none", has_loss_logits=False)


def masks_gradient(traits: ModelTraits) -> bool:
    """Return whether `traits` records an operation whose gradient BPDA would replace."""
    return traits.has_rounding or traits.has_output_transform or traits.has_nondifferentiable_op


def apply_rewrite_setting(mode: NetworkMode, model: Ensemble) -> NetworkMode:
    """Return `mode`, without rewrites if any member of `model` has `rewrites=False`."""
    return mode._replace(rewrites=mode.rewrites and all(m.rewrites for m in model.members))
