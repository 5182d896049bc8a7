"""Hardware metrics: a device's matmul throughput, a model's FLOP count and peak memory."""

import sys
import time

import jax
import jax.numpy as jnp

from jaxadv.compiler.jaxpr_graph import trace_program
from jaxadv.compiler.rewrite_rules import count_multiplications
from jaxadv.core.model import Model


def measure_matmul_rate() -> float:
    """Return the float32 FLOP/s that one device reaches in a large matrix multiplication."""
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192
    square_matrix = jax.jit(lambda operand: jnp.matmul(operand, operand, precision="highest"))
    matrix = jnp.ones((matrix_size, matrix_size))
    durations = []
    for _ in range(6):
        start_time = time.perf_counter()
        square_matrix(matrix).block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * matrix_size**3 / min(durations)


def count_independent_devices(device_count: int) -> int:
    """Return `device_count`, or 1 on the CPU backend, where all devices share the same cores."""
    return 1 if jax.default_backend() == "cpu" else device_count


def count_flops(model: Model, shape: tuple[int, ...], include_gradient: bool = False) -> float:
    """Return the FLOPs of `model`'s matmuls and convolutions for one image of `shape`.

    The model is traced without rewrites. `include_gradient` adds the backward pass.
    """
    program = trace_program(model, jax.ShapeDtypeStruct((2, *shape), jnp.float32))
    input_dependent, multiplication_count = program.find_dependents(program.inputs), 0
    for step in program.steps:
        if operand_count := sum(value_id in input_dependent for value_id in step.inputs):
            # The backward pass computes one more matmul or convolution for each operand that
            # depends on the image.
            product_count = 1 + include_gradient * operand_count
            multiplication_count += count_multiplications(step.equation) * product_count
    # The factor of 2 FLOPs per multiplication cancels the division by the traced batch size of 2.
    return float(multiplication_count)


def get_peak_bytes() -> int | None:
    """Return the peak memory in bytes of device 0 (on CPU, of the process), or None if unknown."""
    if memory_stats := jax.local_devices()[0].memory_stats():
        return memory_stats.get("peak_bytes_in_use")
    if sys.platform == "win32":
        return None
    import resource  # imported here because the module is unavailable on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
