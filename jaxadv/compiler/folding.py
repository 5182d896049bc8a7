"""Fold batch norm, or any constant per-channel scale and shift, into the preceding convolution."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxadv.compiler.jaxpr_graph import Program, Step

_AFFINE_OPS: dict[str, Any] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


def fold_affine_steps(program: Program) -> Program:
    """Replace each chain of per-channel affine steps in `program` with one bias addition.

    `program` must be the result of `Program.hoist_invariants`.

    The scale of the chain is multiplied into the kernel of the convolution that precedes it.
    """
    consumers: dict[int, list[Step | None]] = collections.defaultdict(list)
    for step in program.steps:
        for value_id in step.inputs:
            consumers[value_id].append(step)
    for value_id in program.outputs:
        consumers[value_id] += [None, None]

    constants, types = dict(program.constants), dict(program.types)
    replacements: dict[tuple[int, ...], list[Step]] = {}

    def add_constant(value: Any) -> int:
        constants[len(types)], types[len(types)] = value, jax.typeof(value)
        return len(types) - 1

    for layer in program.steps:
        axes = _get_channel_axes(layer, program)
        chain = _find_affine_chain(layer, axes[0], consumers, program) if axes else []
        if not axes or not any(step.name in ("mul", "div") for step in chain):
            continue
        scale, shift = _compose_affine_steps(chain, program)
        kernel, output_type = constants[layer.inputs[1]], types[layer.outputs[0]]
        kernel *= _reshape_to_axis(scale, axes[1], kernel.ndim)
        shift = _reshape_to_axis(shift, axes[0], output_type.ndim)
        (addition,) = jax.make_jaxpr(jax.lax.add)(output_type, shift).jaxpr.eqns
        replacements |= {step.outputs: [] for step in chain}
        replacements[layer.outputs] = [
            layer._replace(inputs=(layer.inputs[0], add_constant(kernel))),
            Step(addition, (layer.outputs[0], add_constant(shift)), chain[-1].outputs),
        ]
    steps = [new for step in program.steps for new in replacements.get(step.outputs, [step])]
    return dataclasses.replace(program, steps=steps, constants=constants, types=types)


def _get_channel_axes(layer: Step, program: Program) -> tuple[int, int] | None:
    """Return the output-channel axes of the output and the kernel of `layer`.

    Return None unless `layer` is a float32 convolution with a constant kernel.
    """
    if layer.name != "conv_general_dilated" or layer.inputs[1] not in program.constants:
        return None
    if any(program.types[i].dtype != np.float32 for i in (*layer.inputs, *layer.outputs)):
        return None
    layout = layer.equation.params["dimension_numbers"]
    return layout.out_spec[1], layout.rhs_spec[0]


def _find_affine_chain(
    layer: Step, channel_axis: int, consumers: dict[int, Any], program: Program
) -> list[Step]:
    """Return the consecutive per-channel affine steps after `layer`.

    Each returned step is the only consumer of the previous step's output.
    """
    chain, value_id = [], layer.outputs[0]
    while len(consumers[value_id]) == 1 and (step := consumers[value_id][0]).name in _AFFINE_OPS:
        operand_id = step.inputs[step.inputs[0] == value_id]
        shape = program.types[operand_id].shape
        if (
            operand_id not in program.constants
            or program.types[step.outputs[0]].shape != program.types[value_id].shape
            or program.types[step.outputs[0]].dtype != np.float32
            or (step.inputs[0] != value_id and step.name in ("sub", "div"))
            or any(size != 1 for index, size in enumerate(shape) if index != channel_axis)
        ):
            break
        chain.append(step)
        value_id = step.outputs[0]
    return chain


def _compose_affine_steps(chain: list[Step], program: Program) -> tuple[jax.Array, jax.Array]:
    """Return the per-channel scale and shift that are equivalent to `chain`."""
    scale, shift = jnp.ones(1, jnp.float32), jnp.zeros(1, jnp.float32)
    for step in chain:
        (operand,) = (
            jnp.ravel(program.constants[i]) for i in step.inputs if i in program.constants
        )
        shift = _AFFINE_OPS[step.name](shift, operand)
        if step.name in ("mul", "div"):
            scale = _AFFINE_OPS[step.name](scale, operand)
    return scale, shift


def _reshape_to_axis(vector: jax.Array, axis: int, ndim: int) -> jax.Array:
    return vector.reshape([-1 if index == axis else 1 for index in range(ndim)])
