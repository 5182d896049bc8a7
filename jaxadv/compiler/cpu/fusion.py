"""Plan loop fusion on CPU: select the values to materialize and the values to recompute.

XLA's fusion heuristics are often suboptimal. They recompute a sum of 49 taps, or a chain of
residual additions, in every consumer, and materialize each term of an activation's derivative.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from jaxadv.compiler.cpu.fusion_barriers import materialize_array
from jaxadv.compiler.jaxpr_graph import (
    Environment,
    Program,
    Step,
    is_call_or_custom_rule,
    run_step,
    trace_program,
)

Out = TypeVar("Out")

# The minimum element count for planned fusion. Smaller arrays use XLA's default fusion.
MIN_ARRAY_SIZE = 2**14
# The maximum length of a chain of steps that is recomputed instead of materialized.
MAX_RECOMPUTE_DEPTH = 16

VIEW_PRIMITIVES = {"reshape", "squeeze"}
LAYOUT_PRIMITIVES = VIEW_PRIMITIVES | {"broadcast_in_dim", "slice", "transpose"}
CONCATENATION_PRIMITIVES = {"concatenate", "pad", "stack"}
FUSIBLE_PRIMITIVES = LAYOUT_PRIMITIVES | CONCATENATION_PRIMITIVES | {
    "abs", "add", "add_any", "and", "convert_element_type", "div", "eq", "erf", "erfc", "exp",
    "expm1", "ge", "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul",
    "ne", "neg", "not", "or", "rsqrt", "select_n", "sign", "sqrt", "square", "stop_gradient", "sub",
    "tanh",
}  # fmt: skip
# The reductions that XLA offloads to a library together with the adjacent elementwise operations,
# which run more slowly in that library.
REDUCTION_PRIMITIVES = {"reduce_max", "reduce_sum"}
# The primitives that are fast when fused into a reduction, provided that only one is fused and its
# operands are not broadcast.
FAST_REDUCTION_PRODUCERS = {"mul", "neg", "square"}


def run_with_fusion_plan(fn: Callable[[], Out]) -> Out:
    """Return `fn()`, with planned loop fusion if the backend is the CPU.

    Custom gradient rules are discarded, so differentiate inside `fn` and not through the result.
    """
    if jax.default_backend() != "cpu":
        return fn()
    return _FusionPlan(
        _rewrite_relu_masks(trace_program(fn, should_inline=is_call_or_custom_rule))
    ).run_program()


def _rewrite_relu_masks(program: Program) -> Program:
    """Return `program` with each ReLU's gradient mask computed from the ReLU's output.

    The ReLU's input then need not be stored.
    """

    def is_zero(value_id: int) -> bool:
        value = program.constants.get(value_id, 1)
        return not isinstance(value, jax.Array) and np.ndim(value) == 0 and float(value) == 0

    relu_outputs, steps = dict[int, int](), []
    for step in program.steps:
        if step.name == "max" and is_zero(step.inputs[1]):
            relu_outputs[step.inputs[0]] = step.outputs[0]
        elif step.name == "gt" and step.inputs[0] in relu_outputs and is_zero(step.inputs[1]):
            step = step._replace(inputs=(relu_outputs[step.inputs[0]], step.inputs[1]))
        steps.append(step)
    return dataclasses.replace(program, steps=steps)


class _FusionPlan:
    """A partition of a program into fused loops, each with a copy of the steps that it needs.

    Attributes:
        sizes: The element count of each value.
        producers: The step that computes each large, fusible value.
        root_ids: The values that are the result of a loop, and so are written to memory.
        barrier_ids: The roots that need a fusion barrier. XLA materializes the others by default.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes = {
            value_id: getattr(aval, "size", 0) for value_id, aval in program.types.items()
        }
        self.producers = {
            step.outputs[0]: step
            for step in program.steps
            if step.name in FUSIBLE_PRIMITIVES and self.sizes[step.outputs[0]] >= MIN_ARRAY_SIZE
        }
        self.barrier_ids = self._find_reduction_barriers()
        self.root_ids = {*program.outputs, *self.barrier_ids}
        self._add_barriers(self._find_shared_values())

    def _find_reduction_barriers(self) -> set[int]:
        """Return the inputs and outputs of large reductions, which must not be fused further."""
        consumer_counts = collections.Counter(
            i for step in self.program.steps for i in set(step.inputs)
        )
        barrier_ids = set[int]()
        for step in self.program.steps:
            if (
                step.name in REDUCTION_PRIMITIVES
                and (size := self.sizes[step.inputs[0]]) >= MIN_ARRAY_SIZE
            ):
                producer = self.producers.get(step.inputs[0], step)
                is_fusible = (
                    producer.name in FAST_REDUCTION_PRODUCERS
                    and consumer_counts[step.inputs[0]] == 1
                )
                is_fusible = is_fusible and all(
                    self.sizes[value_id] == size for value_id in producer.inputs
                )
                barrier_ids.update(step.outputs, producer.inputs if is_fusible else step.inputs)
        return barrier_ids

    def _find_shared_values(self) -> set[int]:
        """Return the IDs of the values that several loops read.

        Also add the input IDs of the unfused steps to `root_ids`.
        """
        consumer_loops, shared_ids = collections.defaultdict[int, set[Any]](set), set()
        for step in reversed(self.program.steps):
            loop: Any = step.outputs
            if not self._is_fusible(step):
                self.root_ids.update(step.inputs)
            elif len(consumer_loops[value_id := step.outputs[0]]) > 1:
                shared_ids.add(value_id)
            elif value_id not in self.root_ids:
                (loop,) = consumer_loops[value_id]
            if step.name in VIEW_PRIMITIVES and step.outputs[0] in self.root_ids:
                self.root_ids.update(step.inputs)
            for operand in step.inputs:
                consumer_loops[operand].add(loop)
        return shared_ids

    def _add_barriers(self, shared_ids: set[int]) -> None:
        """Materialize the values in `shared_ids` that are expensive or unsafe to recompute.

        Recomputing a value is cheaper than storing it if the computation reads only one array.
        """
        source_arrays, depths = dict[int, set[int]](), collections.Counter[int]()
        compared_ids = self._find_equality_operands()
        for value_id, step in self.producers.items():
            min_size = 1 if step.name in CONCATENATION_PRIMITIVES else self.sizes[value_id] // 2
            sources = {
                source
                for i in step.inputs
                if self.sizes[i] > min_size
                for source in source_arrays.get(i, [i])
            }
            depth = 1 + max(depths[i] for i in step.inputs)
            if value_id in shared_ids and (
                len(sources) > 1 or depth > MAX_RECOMPUTE_DEPTH or value_id in compared_ids
            ):
                self.barrier_ids.add(value_id)
                self.root_ids.add(value_id)
            if value_id not in self.root_ids:
                source_arrays[value_id], depths[value_id] = (
                    {value_id} if step.name == "slice" else sources,
                    depth,
                )

    def _find_equality_operands(self) -> set[int]:
        """Return the float32 values that are compared for equality, as in the gradient of `max`.

        They must not be recomputed, because two copies of a computation may round differently.
        """
        operand_ids = set[int]()
        for step in reversed(self.program.steps):
            if step.name in ("eq", "ne"):
                operand_ids.update(
                    i for i in step.inputs if self.program.types[i].dtype == np.float32
                )
            elif step.name in LAYOUT_PRIMITIVES and operand_ids.intersection(step.outputs):
                operand_ids.difference_update(step.outputs)
                operand_ids.update(step.inputs)
        return operand_ids

    def _is_fusible(self, step: Step) -> bool:
        return bool(step.outputs) and step.outputs[0] in self.producers

    def run_program(self) -> Any:
        """Evaluate the program with the planned loops and barriers, and return its result."""
        values, emitted_ids = dict(self.program.constants), set[int]()
        for step in self.program.steps:
            if not self._is_fusible(step):
                outputs = run_step(step, [values[value_id] for value_id in step.inputs])
            elif step.outputs[0] in self.root_ids:
                outputs = [self._emit_loop(step.outputs[0], values, emitted_ids)]
            else:
                continue
            for value_id, value in zip(step.outputs, outputs, strict=True):
                values[value_id] = (
                    materialize_array(value) if value_id in self.barrier_ids else value
                )
        return jax.tree.unflatten(self.program.structure, [values[i] for i in self.program.outputs])

    def _emit_loop(self, root_id: int, values: Environment, emitted_ids: set[int]) -> Any:
        """Compute `root_id` from the materialized `values`, and update `emitted_ids`."""
        loop_ids, environment, pending_ids = set[int](), dict[int, Any](), [root_id]
        while pending_ids:
            if (value_id := pending_ids.pop()) in values:
                environment[value_id] = values[value_id]
            elif value_id not in loop_ids:
                loop_ids.add(value_id)
                pending_ids += self.producers[value_id].inputs
        # Prevent common subexpression elimination, which would materialize the repeated steps.
        if loop_ids & emitted_ids:
            large_inputs = {
                i: value for i, value in environment.items() if self.sizes[i] >= MIN_ARRAY_SIZE
            }
            environment |= lax.optimization_barrier(large_inputs)
        emitted_ids |= loop_ids
        for step in (self.producers[value_id] for value_id in sorted(loop_ids)):
            (environment[step.outputs[0]],) = run_step(step, [environment[i] for i in step.inputs])
        return environment[root_id]
