"""The configuration that, together with its weights, defines a built-in classifier."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from flax import nnx

from jaxadv.core.model import Model
from jaxadv.models.adapters import as_model
from jaxadv.models.inception import InceptionV3
from jaxadv.models.preactivation import PreActResNet, WideResNet
from jaxadv.models.resnet import ResNet
from jaxadv.models.variables import Normalized, Weights, load_network_weights
from jaxadv.models.vgg import VGG16

# The network class for each architecture name. Checkpoints store the names, so do not change them.
ARCHITECTURES: dict[str, Any] = {
    "resnet": ResNet,
    "preact_resnet": PreActResNet,
    "wide_resnet": WideResNet,
    "vgg16": VGG16,
    "inception_v3": InceptionV3,
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """An architecture, its options, and its input and class metadata.

    Checkpoints store the fields by name.
    """

    architecture: str
    options: dict[str, Any]
    mean: Sequence[float]
    std: Sequence[float]
    class_names: Sequence[str] | None = None
    input_shape: Sequence[int] | None = None

    def init_network(self, seed: int) -> Normalized:
        """Return a network in training mode, with random weights generated from `seed`."""
        network = ARCHITECTURES[self.architecture](**self.options, rngs=nnx.Rngs(seed))
        return Normalized(network, self.mean, self.std)

    def build_abstract_network(self) -> Normalized:
        """Return the network with abstract weights (shapes and dtypes), allocating no arrays."""
        return Normalized(nnx.eval_shape(lambda: self.init_network(0).network), self.mean, self.std)

    def build_network(self, weights: Weights, source: object) -> Normalized:
        """Return the network with `weights` validated and loaded. Errors include `source`."""
        return load_network_weights(
            self.build_abstract_network(), weights, source, self.architecture
        )

    def build_model(self, weights: Weights, source: object) -> Model:
        """Return the network with `weights` as a `Model`. Error messages include `source`."""
        return as_model(
            self.build_network(weights, source),
            class_names=self.class_names,
            input_shape=self.input_shape,
        )
