"""Find comparisons that encode an image, as thermometer encoding does, and relax them."""

import collections
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxadv.compiler.inspection import is_rounding
from jaxadv.compiler.jaxpr_graph import Program, Step

# For each comparison, the sign of the change in its first operand that makes it true.
COMPARISON_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "eq": 0, "sign": 1}
# Primitives that propagate a boolean, either unchanged or as one of two numeric values.
PROPAGATING_PRIMITIVES = (
    "and", "or", "not", "convert_element_type", "select_n", "reshape", "transpose",
    "broadcast_in_dim", "slice", "squeeze", "concatenate",
)  # fmt: skip
# The width of a relaxed comparison, as a fraction of the image's mean distance to the thresholds.
RELAXATION_WIDTH = 1 / 16


def find_threshold_comparisons(program: Program, source_ids: set[int]) -> dict[int, int]:
    """Return the comparisons in `program` that encode the image.

    The result maps each comparison's output ID to the index of the operand that depends on
    `source_ids`.

    Comparisons that only mask or select, as in a ReLU, and comparisons of one scalar per image
    are excluded.
    """
    dependent_ids, consumers = program.find_dependents(source_ids), collections.defaultdict(list)
    for step in program.steps:
        for value_id in step.inputs:
            consumers[value_id].append(step)
    rounded_ids = program.find_dependents(
        s.outputs[0] for s in program.steps if is_rounding(s.equation)
    )

    def is_numeric_use(value_id: int, step: Step) -> bool:
        if step.name in ("select_n", "mul") and (
            dependent_ids.intersection(step.inputs) - {value_id}
        ):
            return False
        if step.name in PROPAGATING_PRIMITIVES:
            return has_numeric_use(step.outputs[0])
        return program.types[value_id].dtype != bool

    def has_numeric_use(value_id: int) -> bool:
        return any(is_numeric_use(value_id, step) for step in consumers[value_id])

    def is_image_comparison(step: Step) -> bool:
        operands = dependent_ids.intersection(step.inputs)
        if all(math.prod(program.types[value_id].shape[1:]) == 1 for value_id in operands):
            return False
        # `eq` on a rounded value is a one-hot encoding of the quantization levels.
        if step.name == "eq":
            return len(operands) == 1 and operands <= rounded_ids
        is_float = jnp.issubdtype(program.types[step.inputs[0]].dtype, jnp.floating)
        return bool(operands) and (is_float or operands <= rounded_ids)

    comparisons = (step for step in program.steps if step.name in COMPARISON_SIGNS)
    encodings = (
        step
        for step in comparisons
        if is_image_comparison(step) and has_numeric_use(step.outputs[0])
    )
    return {step.outputs[0]: int(step.inputs[0] not in dependent_ids) for step in encodings}


def relax_comparison(
    primitive_name: str, operand_index: int, operands: list[Array], surrogates: list[Array]
) -> Array:
    """Return a differentiable surrogate for the comparison `primitive_name` of `operands`.

    `surrogates` are differentiable float versions of `operands`, and `operand_index` identifies
    the operand that depends on the image.
    """
    if primitive_name == "eq":
        # The slope is the central difference between the adjacent quantization levels.
        value, levels = (
            jnp.asarray(operands[index], jnp.float32)
            for index in (operand_index, 1 - operand_index)
        )
        upper, lower = jnp.minimum(value + 1, levels.max()), jnp.maximum(value - 1, levels.min())
        slope = (1.0 * (levels == upper) - (levels == lower)) / jnp.maximum(upper - lower, 1)
        return surrogates[operand_index] * lax.stop_gradient(slope)
    difference = (
        surrogates[0]
        if primitive_name == "sign"
        else COMPARISON_SIGNS[primitive_name] * (surrogates[0] - surrogates[1])
    )
    mean_distance = jnp.abs(difference).mean(axis=tuple(range(1, difference.ndim)), keepdims=True)
    # Softsign has heavy tails, so the nearest thresholds dominate the gradient at any spacing.
    softsign = difference / (
        lax.stop_gradient(RELAXATION_WIDTH * mean_distance + 1e-12) + jnp.abs(difference)
    )
    return softsign if primitive_name == "sign" else (1 + softsign) / 2
