"""Trace a function and evaluate it with faster implementations of its slow equations."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxadv.compiler.bfloat16 import build_bfloat16_interpreter
from jaxadv.compiler.folding import fold_affine_steps
from jaxadv.compiler.jaxpr_graph import (
    Program,
    Step,
    run_step,
    run_with_transformed_body,
    trace_program,
)
from jaxadv.compiler.rewrite_rules import find_replacement, get_plain_convolution_axes

Args = ParamSpec("Args")
Out = TypeVar("Out")

# The minimum element count at which a closed-over array is treated as a weight array.
MIN_WEIGHT_ARRAY_SIZE = 4096


def accelerate(fn: Callable[Args, Out]) -> Callable[Args, Out]:
    """Rewrite the slow layers of `fn`, such as convolutions, to faster equivalents on CPU.

    Call the result under `jax.jit`, and differentiate it in reverse mode. Code with a custom
    gradient rule (`custom_vjp`, `custom_jvp`, `stop_gradient`) is not rewritten, and nothing is
    rewritten on GPU or TPU.

    Args:
        fn: A pure function of arrays.

    Returns:
        A function with the same values and gradients, up to floating-point rounding.

    Example:
        >>> def convolve(x):
        ...     return jax.lax.conv(x, jnp.ones((1, 1, 3, 3)), (1, 1), "VALID")
        >>> print(jax.jit(ja.accelerate(convolve))(np.ones((1, 1, 3, 4), np.float32)))
        [[[[9. 9.]]]]
    """

    # Stored code hashes include the name `fn`, and `accelerated` if `fn` has no `__name__`.
    @functools.wraps(fn)
    def accelerated(*args: Args.args, **kwargs: Args.kwargs) -> Out:
        program = trace_program(lambda args, kwargs: fn(*args, **kwargs), args, kwargs)
        return program.compute_outputs(jax.tree.leaves((args, kwargs)), _run_rewritten_step)

    return accelerated


def specialize_function(
    fn: Callable[..., Out], *input_types: Any, use_bfloat16: bool = False, use_rewrites: bool = True
) -> Callable[..., Out]:
    """Partially evaluate `fn` for arguments with the shapes and dtypes of `input_types`.

    Steps that do not depend on the arguments are evaluated immediately, so a call before a loop
    hoists weight folding and layout changes out of the loop. `use_rewrites` enables folding and
    the faster implementations, and `use_bfloat16` enables mixed precision.
    """
    program = _disable_weight_folding(trace_program(fn, *input_types)).hoist_invariants()
    if use_rewrites:
        folded_program = fold_affine_steps(program)
        program = trace_program(
            lambda *inputs: folded_program.compute_outputs(inputs, _run_rewritten_step),
            *input_types,
        ).hoist_invariants()
    if use_bfloat16:
        exact_program = program
        program = trace_program(
            lambda *inputs: exact_program.compute_outputs(
                inputs, build_bfloat16_interpreter(exact_program)
            ),
            *input_types,
        ).hoist_invariants()
    return lambda *inputs: program.compute_outputs(inputs)


def find_live_slices(fn: Callable[..., Any], params: PyTree, *args: Any) -> list[tuple[slice, ...]]:
    """Return, for each leaf of `params`, the slices that can affect `fn(params, *args)`.

    On a small feature map, the outer taps of a kernel multiply only padding.
    """
    program = trace_program(fn, params, *args)
    use_counts = collections.Counter(value_id for step in program.steps for value_id in step.inputs)
    slices = {i: [slice(0, size) for size in program.types[i].shape] for i in program.inputs}
    for step in program.steps:
        axes = get_plain_convolution_axes(step.equation)
        if axes and (kernel_id := step.inputs[1]) in slices and use_counts[kernel_id] == 1:
            dimensions = step.equation.params["dimension_numbers"].rhs_spec[2:]
            for dimension, axis in zip(dimensions, axes, strict=True):
                slices[kernel_id][dimension] = axis.live_slice
    return [tuple(slices[value_id]) for value_id in program.inputs[: len(jax.tree.leaves(params))]]


def _run_rewritten_step(step: Step, inputs: list[Any]) -> list[Any]:
    if jax.default_backend() != "cpu":
        return run_step(step, inputs)
    replacement = find_replacement(step.equation)
    return (
        [replacement(*map(jnp.asarray, inputs))]
        if replacement
        else run_with_transformed_body(step, inputs, accelerate)
    )


def _disable_weight_folding(program: Program) -> Program:
    """Wrap the large constants of `program` in optimization barriers.

    Otherwise XLA spends minutes of compile time on constant folding of closed-over weights.
    """
    weights = {
        value_id: lax.optimization_barrier(jnp.asarray(value))
        for value_id, value in program.constants.items()
        if not isinstance(value, jax.core.Tracer) and np.size(value) >= MIN_WEIGHT_ARRAY_SIZE
    }
    return dataclasses.replace(program, constants=program.constants | weights)
