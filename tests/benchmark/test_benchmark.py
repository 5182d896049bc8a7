"""`jaxadv bench`: FLOP counts, throughput measurement and the PyTorch baseline."""

import json

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxadv as ja
from jaxadv.benchmark.gradient_rate import GradientTimer
from jaxadv.benchmark.hardware import count_flops
from jaxadv.cli.main import main

TORCH_MODEL_SCRIPT = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(48, 3)
    def forward(self, x):
        return {"logits": self.layer(x.view(len(x), 48))}
def build(): return Net()
"""


@pytest.fixture(autouse=True)
def _compilation_cache_state():
    """Restore the compilation cache, which `jaxadv bench` disables for the whole process."""
    was_enabled = jax.config.jax_enable_compilation_cache
    yield
    jax.config.update("jax_enable_compilation_cache", was_enabled)
    compilation_cache.reset_cache()


def test_count_flops_sums_convolutions_and_matmuls():
    def compute_logits(images):
        kernel = np.ones((5, 3, 3, 3), "f")
        features = jax.lax.conv(images.transpose(0, 3, 1, 2), kernel, (1, 1), "SAME")
        features = features.reshape(len(features), 5, 16)
        return (features @ features.mT).sum(axis=1)

    # Along each axis, 10 of the 4 * 3 kernel taps multiply input pixels rather than padding.
    convolution_flops, matmul_flops = 2 * 10 * 10 * 3 * 5, 2 * 5 * 5 * 16
    model = ja.as_model(compute_logits)
    assert count_flops(model, (4, 4, 3)) == convolution_flops + matmul_flops
    expected = 2 * convolution_flops + 3 * matmul_flops
    assert count_flops(model, (4, 4, 3), include_gradient=True) == expected


def test_gradient_timer_excludes_compile_time_and_call_overhead():
    step_counts = []

    def read_clock():
        """Return the mock time: 30 s for compilation, plus 5 s per call and 0.25 s per step."""
        return 30 * bool(step_counts) + 5 * len(step_counts) + sum(step_counts) / 4

    timer = GradientTimer(step_counts.append, 8, read_clock)
    assert (timer.measure_rate(1), timer.compile_seconds, timer.overhead_seconds) == (32, 30, 5)


def test_bench_prints_table_and_writes_json(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--only", "fgsm", "--rounds", "1", "--out", "bench.json"]) == 0
    (row,) = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert row["work"] == "fgsm"
    assert min(row["passes_per_second"], row["share_of_matmul_rate"], row["peak_bytes"]) > 0
    assert "GFLOP/s" in capsys.readouterr().out


def test_bench_times_torch_module_in_jaxadv_and_pytorch(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr("jaxadv.benchmark.user_model.MEASUREMENT_SECONDS", 0.01)
    monkeypatch.setattr("jaxadv.benchmark.torch_baseline.MIN_SPEEDUP", np.inf)
    monkeypatch.setattr("jaxadv.cli.bench_command.measure_matmul_rate", lambda: 1e9)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(TORCH_MODEL_SCRIPT)
    arguments = ["bench", "--model", "net.py", "--rounds", "1", "--out", "bench.json"]
    assert main(arguments) == 2
    assert "declares no input shape; pass --size" in capsys.readouterr().err
    assert main([*arguments, "--size", "4"]) == 0
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["work"] for row in rows[::2]] == ["jaxadv", "PyTorch, channels first"]
    for row in rows:
        assert row["flops_per_second"] == pytest.approx(4 * 48 * 3 * row["gradients_per_second"])


def test_torch_equivalent_of_bundled_model_has_equal_parameter_count():
    pytest.importorskip("timm")
    from jaxadv.benchmark.torch_baseline import get_torch_equivalent

    model = ja.load_model()
    tensors = get_torch_equivalent(model).state_dict().values()
    actual = sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())
    expected = sum(leaf.size for leaf in jax.tree.leaves(model.params["network"]))
    assert actual == expected
    assert get_torch_equivalent(ja.as_model(lambda images: images.mean(axis=(1, 2)))) is None
    # timm does not implement this WideResNet.
    assert get_torch_equivalent(ja.load_model("cifar10-robust")) is None
