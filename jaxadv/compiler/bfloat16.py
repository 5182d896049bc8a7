"""Mixed-precision layers: bfloat16 operands and float32 accumulation, forward and backward."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

from jaxadv.compiler.jaxpr_graph import Program, Step, StepInterpreter, run_step
from jaxadv.compiler.windows import pad_axis

# Whether bfloat16 is fast on this CPU. On x86 without AVX512-BF16, it is up to 2x slower than
# float32.
HAS_FAST_CPU_BFLOAT16 = not cpu_features.get("SSE2") or cpu_features.get("AVX512BF16", True)
# The minimum channel count for bfloat16 on CPU. With fewer channels, the cost of casting the
# operands exceeds the speedup.
MIN_CPU_CHANNELS = 64


def build_bfloat16_interpreter(program: Program) -> StepInterpreter:
    """Return an interpreter that runs the eligible layers of `program` in bfloat16.

    `program` must be the result of `Program.hoist_invariants`.
    """
    # The first layer stays in float32, because bfloat16 would round a pixel by up to 1/255.
    layers = [
        step for step in program.steps if step.name in ("dot_general", "conv_general_dilated")
    ]
    activation_ids = program.find_dependents(output for step in layers for output in step.outputs)

    def interpret_step(step: Step, inputs: list[Any]) -> list[Any]:
        if not _is_eligible_layer(step, program) or step.inputs[0] not in activation_ids:
            return run_step(step, inputs)
        x, weights = inputs[0], jnp.asarray(inputs[1], jnp.bfloat16)
        if step.name == "dot_general":
            return [_apply_linear(x, weights, weights.T)]
        params = {**step.equation.params, "precision": None, "preferred_element_type": None}
        y = step.equation.primitive.bind(x.astype(jnp.bfloat16), weights, **params)
        return [y.astype(jnp.float32)]

    return interpret_step


def _is_eligible_layer(step: Step, program: Program) -> bool:
    """Return whether `step` is a float32 layer with constant weights that bfloat16 speeds up.

    Batched Winograd matmuls are excluded, because the Winograd transforms amplify rounding errors.
    """
    if step.name not in ("dot_general", "conv_general_dilated"):
        return False
    x, weights = (program.types[value_id] for value_id in step.inputs)
    if step.inputs[1] not in program.constants or not x.dtype == weights.dtype == jnp.float32:
        return False
    is_cpu = jax.default_backend() == "cpu"
    if step.name == "conv_general_dilated":
        return not is_cpu
    if is_cpu and not (HAS_FAST_CPU_BFLOAT16 and min(weights.shape, default=0) >= MIN_CPU_CHANNELS):
        return False
    matmul_dimensions = (((x.ndim - 1,), (0,)), ((), ()))
    return weights.ndim == 2 and step.equation.params["dimension_numbers"] == matmul_dimensions


def _multiply_matrices(x: Array, weights: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    # Pad a single-row input to two rows, because otherwise XLA on CPU casts `weights` to float32.
    padded_rows = pad_axis(rows, 0, 0, int(len(rows) == 1))
    y = jnp.dot(padded_rows, weights, precision="default", preferred_element_type=jnp.float32)
    return y[: len(rows)].reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _apply_linear(x: Array, weights: Array, transposed_weights: Array) -> Array:
    """Return `x @ weights`; the backward pass uses `transposed_weights`.

    The transpose is precomputed because XLA on CPU transposes bfloat16 via float32.
    """
    return _multiply_matrices(x, weights)


_apply_linear.defvjp(
    lambda x, weights, transposed_weights: (_multiply_matrices(x, weights), transposed_weights),
    lambda transposed_weights, dy: (_multiply_matrices(dy, transposed_weights), None, None),
)
