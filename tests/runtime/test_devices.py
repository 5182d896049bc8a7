"""Multi-device and multi-host execution, and lowering and batch sizes for mocked accelerators."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from paths import SUPPORT_DIRECTORY

import jaxadv as ja
from jaxadv.models.config import ModelConfig
from jaxadv.models.variables import get_named_variables
from jaxadv.runtime.cost import ModelCost
from jaxadv.runtime.devices import choose_layout
from jaxadv.training.trainer import Trainer


def run_job(output_directory, device_count, process_arguments=((),)):
    """Run `distributed_job.py` once per entry of `process_arguments`; return their results."""
    command = [sys.executable, SUPPORT_DIRECTORY / "distributed_job.py", output_directory]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    processes = [
        subprocess.Popen([*command, *map(str, arguments)], env=environment)
        for arguments in process_arguments
    ]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [dict(np.load(path)) for path in output_directory.glob("results*.npz")]


@pytest.fixture(scope="module")
def single_device_results(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("single_device"), 1)[0]


def assert_results_match(actual, expected):
    np.testing.assert_array_equal(actual["success"], np.arange(101) % 3 > 0)
    np.testing.assert_array_equal(actual["images"], expected["images"])
    assert actual["backward_passes"] == expected["backward_passes"]
    np.testing.assert_allclose(actual["losses"], expected["losses"], rtol=1e-3)


def test_eight_devices_match_a_single_device(tmp_path, single_device_results):
    assert_results_match(run_job(tmp_path, 8)[0], single_device_results)


def test_two_hosts_match_a_single_device_and_write_one_report(tmp_path, single_device_results):
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    first_results, second_results = run_job(tmp_path, 2, [(0, port), (1, port)])
    assert_results_match(first_results, single_device_results)
    assert_results_match(second_results, single_device_results)
    assert json.loads((tmp_path / "run" / "report.json").read_text())["devices"] == 4


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_attack_and_training_lower_for_accelerators_without_host_callbacks(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    images, labels = np.zeros((4, 8, 8, 3), np.uint8), np.zeros(4, np.int32)
    model = ja.as_model(ja.ResNet(width=2, blocks=(1, 1, 1, 1), rngs=nnx.Rngs(0)))
    method = ja.Cascade([ja.auto().stages[0], *ja.autoattack().stages[1:], ja.fmn()])
    run_attack = jax.jit(
        lambda model, x: ja.attack(method, model, x, labels, ja.Linf(0.1), batch_size=4)
    )

    config = ModelConfig("resnet", {"width": 2, "blocks": (1, 1, 1, 1)}, [0.5] * 3, [0.5] * 3)
    trainer = Trainer(
        config.build_abstract_network(), ja.Recipe(batch_size=4, adversary="trades"), images.shape
    )
    zero_weights = {
        name: np.zeros(variable.shape, np.float32)
        for name, variable in get_named_variables(config.build_abstract_network()).items()
    }
    traced_training = trainer.run_steps.trace(
        trainer.init_state(zero_weights, None), images[None], labels[None], 0, 1
    )
    host_operations = "callback", "infeed", "outfeed", "stablehlo.send"
    for traced in (run_attack.trace(model, images), traced_training):
        stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in stablehlo
        assert "stablehlo.convolution" in stablehlo
        assert not any(operation in stablehlo for operation in host_operations)


def test_accelerator_batch_size_decreases_with_activation_memory(monkeypatch):
    gpu = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 12 * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])

    def choose_batch_size(activation_count):
        cost = ModelCost(total_values=activation_count)
        return choose_layout((10**5, 224, 224, 3), None, cost, stops_early=True).batch_size

    max_batch_size = 12 * 2**30 / (4 * 20 * 10**6)
    assert 16 <= choose_batch_size(80 * 10**6) < choose_batch_size(20 * 10**6) <= max_batch_size
