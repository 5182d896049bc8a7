import contextlib
import functools
import gc
import os
import types
from pathlib import Path
from unittest import mock

os.environ["JAX_NUM_CPU_DEVICES"] = "1"  # test_devices.py covers multi-device execution.
# httpcore2 raises OverflowError for a timeout above 2**31 ms, which hub mirrors may configure.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from problems import ATTACKS

import jaxadv as ja
from jaxadv.runtime import host_program

# XLA flags that disable optimization, because compilation dominates the test time for small models.
# Subprocesses inherit them through `XLA_FLAGS`.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
FLAGS += ["--xla_cpu_parallel_codegen_split_count=1"]
FLAGS += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FLAGS])
gc.freeze()
gc.set_threshold(100_000)  # The same garbage collection threshold as in the CLI.


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_programs(tmp_path_factory):
    """Share one persistent compilation cache between all test files and pytest-xdist workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    jax.config.update("jax_compilation_cache_dir", str(base / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="session")
def _optimize_inlined_loops():
    """Compile inlined search loops at XLA optimization level 1.

    Only long searches are inlined, so their run time exceeds their compile time.
    """

    class Executable(host_program.Executable):
        def __init__(self, lowered, description):
            if lowered.compiler_ir().operation.attributes["sym_name"].value == "jit_run_steps":
                options = {"xla_backend_optimization_level": 1}
                lowered = types.SimpleNamespace(compile=functools.partial(lowered.compile, options))
            super().__init__(lowered, description)

    with mock.patch.object(host_program, "Executable", Executable):
        yield


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Clear JAX's caches after a test module if the process has over 35,000 memory mappings.

    Each compiled program holds memory mappings, and Linux limits a process to 65,530.
    """
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and len(maps.read_bytes().splitlines()) > 35_000:
        jax.clear_caches()


@pytest.fixture(params=ATTACKS)
def method(request):
    return ATTACKS[request.param]


@pytest.fixture(params=[ja.Linf, ja.L2])
def threat(request):
    return request.param


@pytest.fixture
def count_compiles():
    @contextlib.contextmanager
    def record_compiles():
        compiles = []

        def record_event(event, seconds, **details):
            if event.endswith("backend_compile_duration"):
                compiles.append(details)

        jax.monitoring.register_event_duration_secs_listener(record_event)
        yield compiles
        jax.monitoring.unregister_event_duration_listener(record_event)

    return record_compiles


@pytest.fixture(scope="session")
def bundled():
    return ja.load_model()


@pytest.fixture(scope="session")
def real_cifar10():
    path = os.environ.get("JAXADV_CIFAR10")
    if not path:
        pytest.skip("needs real data: set JAXADV_CIFAR10 to CIFAR-10's archive or folder")
    return ja.load_dataset(path)


@pytest.fixture(scope="session")
def small_cifar10(tmp_path_factory):
    """A directory in the CIFAR-10 binary format, whose pixel values increase with the label."""
    folder = tmp_path_factory.mktemp("data") / "cifar-10-batches-bin"
    folder.mkdir()
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        labels = rng.integers(0, 10, (16, 1))
        pixels = 20 * labels + rng.integers(0, 40, (16, 3072))
        np.hstack([labels, pixels]).astype(np.uint8).tofile(folder / f"{name}.bin")
    return folder
