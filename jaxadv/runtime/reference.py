"""The unmodified reference network, used to validate rewrites and to fingerprint the model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from jaxadv.compiler.verification_mode import verification_mode
from jaxadv.core.model import Ensemble
from jaxadv.runtime.devices import Layout
from jaxadv.runtime.dual_mode import take_rows
from jaxadv.runtime.executor import Executor
from jaxadv.runtime.model_handle import ModelHandle
from jaxadv.runtime.model_inspection import has_translated_module
from jaxadv.runtime.network import NetworkMode

REFERENCE_BATCH_SIZE = 2


def get_reference_mode(image_shape: tuple[int, ...]) -> NetworkMode:
    """Return the mode of the single-device reference network for images of `image_shape`."""
    return NetworkMode((REFERENCE_BATCH_SIZE, *image_shape), rewrites=False)


def run_reference(
    model: Ensemble, images: Float[np.ndarray, "n h w c"]
) -> Float[np.ndarray, "n values"]:
    """Return the flattened outputs of the reference network of a deterministic `model`.

    For a model translated from PyTorch, run the original module.
    """
    executor = Executor(model, images.shape[1:], Layout(1, REFERENCE_BATCH_SIZE))
    aux = next((member.aux for member in model.members if member.aux is not None), None)
    with verification_mode(has_translated_module(model, images.shape)):
        batches = np.arange(len(images) + -len(images) % REFERENCE_BATCH_SIZE).reshape(
            -1, REFERENCE_BATCH_SIZE
        )
        calls = [
            executor.bind_function(
                _run_members, None, take_rows((images, aux), rows), effort="least"
            )
            for rows in batches
        ]
        outputs = [
            np.hstack([np.reshape(x, (len(x), -1)) for x in map(np.asarray, call())])
            for call in calls
        ]
    return np.concatenate(outputs)[: len(images)]


def _run_members(
    handle: ModelHandle, _: None, batch: tuple[Array, PyTree], __: None
) -> list[Array]:
    images, aux = batch
    network = handle.create_network(get_reference_mode(images.shape[1:]))
    return [
        outputs[0]
        for outputs in network(images, jax.random.key(0), jnp.ones(len(images), bool), aux)
    ]
