"""Choose the local device count and batch size, and transfer arrays to the devices."""

import contextlib
import functools
import math
import os
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxadv.core.validation import is_tracing
from jaxadv.errors import InputError
from jaxadv.runtime.compilation import Effort
from jaxadv.runtime.cost import ModelCost

# The base element count of a batch's largest layer output, and the maximum batch size, on a CPU. A
# larger batch amortizes reading the weights, until a layer output exceeds the CPU cache.
CPU_LAYER_VALUES, MAX_CPU_BATCH_SIZE = 2**21, 64
# The number of weight bytes that raises the `CPU_LAYER_VALUES` limit by one element, and the
# maximum pixel count of a batch on a CPU.
CPU_BYTES_PER_VALUE, MAX_CPU_PIXELS = 32, 2**19
# The minimum assumed layer output size, in elements per pixel, because the layers of a host model
# cannot be inspected.
MIN_LAYER_VALUES_PER_PIXEL = 16

# The pixel count that saturates an accelerator, and the maximum batch sizes without and with early
# stopping.
ACCELERATOR_PIXELS, MAX_BATCH_SIZE, MAX_SEARCH_BATCH_SIZE = 2**23, 4096, 1024
# The fraction of accelerator memory that a batch's activations may use.
ACTIVATION_MEMORY_FRACTION = 0.4
# The assumed activation memory of a host model, in bytes per pixel. VGG-16 uses about 2,500 bytes
# per pixel, and a wide ResNet 40,000.
BYTES_PER_PIXEL = 2**16

MAX_CPU_DEVICES = 8
# The maximum total size of per-device weight copies; above this size, CPU devices share one copy.
# Per-device copies make a ResNet-18 10% faster.
MAX_CPU_COPY_BYTES = 2**29
# The minimum number of images per device, unless the batch size is smaller.
MIN_IMAGES_PER_DEVICE = 8

REPLICATED, SHARDED = PartitionSpec(), PartitionSpec("devices")


def split_cpu() -> None:
    """Create one JAX device per CPU core, up to 8, which makes attacks and training faster.

    The call has no effect after JAX has initialized its backend, or if the device count is already
    configured. The command line always calls this function.

    Example:
        >>> ja.split_cpu()  # straight after the imports
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    is_set = "device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_set and jax.config.values["jax_num_cpu_devices"] <= 0:
        with contextlib.suppress(RuntimeError):  # raised if the backend is already initialized
            jax.config.update("jax_num_cpu_devices", min(cores, MAX_CPU_DEVICES))


class Layout(NamedTuple):
    """The device count, the per-device batch size, and the model's XLA optimization effort."""

    device_count: int
    batch_size: int
    effort: Effort = "full"


def round_up_count(count: int) -> int:
    """Round `count` up to 1, 2, 3, 4, 6, 8, 12, ..., so that similar counts compile once."""
    step = 1 << max(count.bit_length() - 2, 0)
    return -(-count // step) * step


def choose_layout(
    shape: tuple[int, ...],
    batch_size: int | None,
    cost: ModelCost,
    *,
    on_host: bool = False,
    stops_early: bool = False,
) -> Layout:
    """Return the `Layout` for images of `shape`.

    The layout has one device if `on_host` is True or a JAX trace is active.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size={batch_size} is invalid; it must be at least 1.")
    max_size = batch_size or max(
        _get_max_batch_size(shape[1] * shape[2], cost, on_host, stops_early), 1
    )
    available = 1 if on_host or is_tracing() else jax.local_device_count()
    device_count = max(min(available, shape[0] // min(max_size, MIN_IMAGES_PER_DEVICE)), 1)
    shard_size = max(math.ceil(shape[0] / device_count), 1)
    if batch_size:
        return Layout(device_count, min(batch_size, shard_size))
    # Equalize the batch sizes, to minimize the padding of the last batch.
    return Layout(device_count, math.ceil(shard_size / math.ceil(shard_size / max_size)))


def _get_max_batch_size(pixels: int, cost: ModelCost, on_host: bool, stops_early: bool) -> int:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        layer_values = max(cost.max_layer_values, MIN_LAYER_VALUES_PER_PIXEL * pixels)
        # `MAX_CPU_BATCH_SIZE` is faster only for large weights and without early stopping.
        is_wide = cost.weight_bytes >= 4 * layer_values * MAX_CPU_BATCH_SIZE and not stops_early
        values = CPU_LAYER_VALUES + cost.weight_bytes // CPU_BYTES_PER_VALUE // (1 + stops_early)
        max_size = MAX_CPU_BATCH_SIZE // (1 if is_wide else 2)
        return min(values // layer_values, MAX_CPU_PIXELS // pixels, max_size)
    memory = (device.memory_stats() or {}).get("bytes_limit", 2**33)
    image_bytes = (
        BYTES_PER_PIXEL * pixels if on_host else 4 * cost.total_values / ACTIVATION_MEMORY_FRACTION
    )
    max_size = MAX_SEARCH_BATCH_SIZE if stops_early else MAX_BATCH_SIZE
    return min(int(memory // max(image_bytes, 1)), ACCELERATOR_PIXELS // pixels, max_size)


@functools.cache
def get_mesh(device_count: int) -> Mesh:
    """Return a mesh of the first `device_count` local devices."""
    return Mesh(np.array(jax.local_devices()[:device_count]), ("devices",))


def get_sharding(device_count: int, spec: PartitionSpec) -> NamedSharding:
    """Return the sharding on `device_count` devices for `spec` (`REPLICATED` or `SHARDED`)."""
    return NamedSharding(get_mesh(device_count), spec)


def replicate_arrays(values: PyTree, device_count: int) -> PyTree:
    """Replicate each array in `values` across `device_count` devices."""
    if device_count == 1:
        default_device = jax.device_put(np.int32(0)).device
        return jax.device_put(
            jax.tree.map(functools.partial(_move_to_device, default_device), values)
        )
    byte_count = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(values))
    if jax.default_backend() == "cpu" and device_count * byte_count > MAX_CPU_COPY_BYTES:
        values = jax.tree.map(_as_shared_memory, values)
    return jax.device_put(values, get_sharding(device_count, REPLICATED))


def put_shards(values: PyTree, device_count: int) -> PyTree:
    """Transfer the arrays in `values` to `device_count` devices, sharded along the first axis."""
    if device_count == 1:
        return replicate_arrays(values, 1)
    return jax.device_put(values, get_sharding(device_count, SHARDED))


def _move_to_device(device: Any, leaf: Any) -> Any:
    is_elsewhere = isinstance(leaf, Array) and leaf.devices() != {device}
    return jax.device_put(leaf, device) if is_elsewhere else leaf


def _as_shared_memory(leaf: Any) -> Any:
    """Convert the weight array `leaf` to NumPy, so that all CPU devices share one buffer."""
    is_weights = isinstance(leaf, Array) and leaf.ndim > 1 and leaf.dtype == np.float32
    return np.asarray(leaf) if is_weights and len(leaf.devices()) == 1 else leaf
