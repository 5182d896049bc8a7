"""The built-in architectures match their published parameter counts."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxadv as ja
from jaxadv.models.inception import InceptionV3
from jaxadv.models.vgg import VGG16


def count_parameters(network):
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))


@pytest.mark.parametrize(
    ("build_network", "expected_count"),
    [
        (lambda rngs: ja.ResNet(1000, rngs=rngs), 11_689_512),
        (lambda rngs: ja.ResNet(1000, blocks=(3, 4, 6, 3), rngs=rngs), 21_797_672),
        (lambda rngs: ja.ResNet(1000, blocks=(3, 4, 6, 3), bottleneck=True, rngs=rngs), 25_557_032),
        (lambda rngs: ja.ResNet(10, stem="cifar", rngs=rngs), 11_173_962),
        (lambda rngs: VGG16(rngs=rngs), 138_357_544),
        (lambda rngs: InceptionV3(rngs=rngs), 23_834_568),
    ],
)
def test_architecture_has_published_parameter_count(build_network, expected_count):
    network = nnx.eval_shape(lambda: build_network(nnx.Rngs(0)))
    assert count_parameters(network) == expected_count


@pytest.mark.parametrize(
    ("network_class", "options", "expected_count"),
    [
        (ja.WideResNet, {}, 36_479_194),
        (ja.WideResNet, {"widen": 2}, 1_467_610),
        (ja.PreActResNet, {"activation": "silu"}, 11_172_170),
    ],
)
def test_preactivation_network_has_expected_parameter_count_and_activation(
    network_class, options, expected_count
):
    network = nnx.eval_shape(lambda: network_class(**options, rngs=nnx.Rngs(0)))
    assert count_parameters(network) == expected_count
    graph, state = nnx.split(network)
    jaxpr = jax.make_jaxpr(lambda state, x: nnx.merge(graph, state, copy=True)(x))(
        state, np.zeros((2, 32, 32, 3), np.float32)
    )
    assert jaxpr.out_avals[0].shape == (2, 10)
    assert ("logistic" in str(jaxpr)) == ("activation" in options)
