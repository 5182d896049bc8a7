"""A traced function as a flat list of equations, which can be analyzed and interpreted."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

CALLBACK_PRIMITIVES = ("pure_callback", "io_callback", "buffer_callback")
# Higher-order primitives whose body can be rewritten.
NESTED_PRIMITIVES = ("scan", "remat2")
# The name of the jitted calls that act as fusion barriers, and so must not be inlined.
NO_INLINE_NAME = "no_inline"


class Step(NamedTuple):
    """One equation, with the integer IDs of its input and output values."""

    equation: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


# Maps value IDs to values.
Environment = dict[int, Any]
StepInterpreter = Callable[[Step, list[Any]], list[Any]]
EquationPredicate = Callable[[JaxprEqn], bool]


def run_step(step: Step, inputs: list[Any]) -> list[Any]:
    """Evaluate `step` on `inputs` with its original primitive and parameters."""
    return _bind_primitive(step.equation, inputs, step.equation.params)


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function whose values are identified by integer IDs.

    Attributes:
        steps: The equations, in execution order.
        inputs: The IDs of the argument leaves.
        outputs: The IDs of the result leaves.
        constants: The values that are known before execution, by ID.
        types: The shape and dtype of every value, by ID.
        structure: The pytree structure of the result.
    """

    steps: Sequence[Step]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: Environment
    types: dict[int, Any]
    structure: Any

    def compute_values(
        self, inputs: Sequence[Any], interpreter: StepInterpreter = run_step
    ) -> Environment:
        """Evaluate the program on the argument leaves `inputs`, and return all values by ID."""
        return _run_steps(
            self.steps, self.constants | dict(zip(self.inputs, inputs, strict=True)), interpreter
        )

    def compute_outputs(
        self, inputs: Sequence[Any], interpreter: StepInterpreter = run_step
    ) -> Any:
        """Return the result for `inputs`, evaluating each step with `interpreter`."""
        values = self.compute_values(inputs, interpreter)
        return jax.tree.unflatten(self.structure, [values[output] for output in self.outputs])

    def find_dependents(self, source_ids: Iterable[int]) -> set[int]:
        """Return `source_ids` and the IDs of all values that depend on them."""
        dependent_ids = set(source_ids)
        for step in self.steps:
            if dependent_ids.intersection(step.inputs):
                dependent_ids.update(step.outputs)
        return dependent_ids

    def extract_subprogram(
        self, steps: Sequence[Step], inputs: Sequence[int], outputs: Sequence[int]
    ) -> "Program":
        """Return `steps` as a separate program from `inputs` to a list of `outputs`."""
        used_ids = {*outputs, *(value_id for step in steps for value_id in step.inputs)}
        constants = {
            value_id: value for value_id, value in self.constants.items() if value_id in used_ids
        }
        structure = jax.tree.structure(list(outputs))
        return Program(steps, tuple(inputs), tuple(outputs), constants, self.types, structure)

    def convert_constants_to_inputs(self, constant_ids: Sequence[int]) -> "Program":
        """Return a copy in which the constants `constant_ids` are the last inputs."""
        constants = {i: value for i, value in self.constants.items() if i not in constant_ids}
        return dataclasses.replace(self, inputs=(*self.inputs, *constant_ids), constants=constants)

    def eliminate_dead_steps(self) -> "Program":
        """Return a copy without the steps that have no side effect and no live output."""
        live_ids, live_steps = set(self.outputs), []
        for step in reversed(self.steps):
            if step.equation.effects or live_ids.intersection(step.outputs):
                live_ids.update(step.inputs)
                live_steps.append(step)
        return dataclasses.replace(self, steps=live_steps[::-1])

    def hoist_invariants(self) -> "Program":
        """Evaluate the pure steps that do not depend on `inputs`; return the residual program."""
        dynamic_ids = {
            output
            for step in self.steps
            if step.equation.effects or has_host_callback(step.equation)
            for output in step.outputs
        }
        dynamic_ids = self.find_dependents([*self.inputs, *dynamic_ids])
        is_dynamic = [
            bool(s.equation.effects or dynamic_ids.intersection(s.outputs)) for s in self.steps
        ]
        invariant_steps = itertools.compress(self.steps, (not flag for flag in is_dynamic))
        constants = _run_steps(invariant_steps, dict(self.constants), run_step)
        steps = list(itertools.compress(self.steps, is_dynamic))
        # Do not hoist a scalar broadcast: recomputing it is faster than reading the full array from
        # memory.
        used_ids = {value_id for step in steps for value_id in step.inputs}.intersection(constants)
        broadcasts = [
            step
            for step in self.steps
            if step.name == "broadcast_in_dim"
            and step.outputs[0] in used_ids
            and self.types[step.inputs[0]].size == 1 < self.types[step.outputs[0]].size
        ]
        for step in broadcasts:
            del constants[step.outputs[0]]
        return dataclasses.replace(self, steps=broadcasts + steps, constants=constants)


def is_call(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a plain function call, which can be inlined."""
    name = equation.primitive.name
    return name == "closed_call" or (name == "jit" and equation.params["name"] != NO_INLINE_NAME)


def is_call_or_custom_rule(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a function call, with or without a custom gradient rule."""
    return is_call(equation) or equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def trace_program(
    fn: Callable[..., Any], *args: Any, should_inline: EquationPredicate = is_call
) -> Program:
    """Trace `fn(*args)`, inlining the body of each equation that satisfies `should_inline`."""
    # Pass only leaves: JAX's global caches would retain the treedef, which may reference a model.
    leaves, structure = jax.tree.flatten(args)
    traced, shapes = jax.make_jaxpr(
        lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), return_shape=True
    )(*leaves)
    steps: list[Step] = []
    constants: Environment = {}
    types: dict[int, Any] = {}

    def allocate_id(atom: Any) -> int:
        types[len(types)] = atom.aval
        return len(types) - 1

    def inline_jaxpr(closed_jaxpr: ClosedJaxpr, inputs: Sequence[int]) -> tuple[int, ...]:
        body = closed_jaxpr.jaxpr
        value_ids = dict(zip(body.invars, inputs, strict=True))
        for variable, value in zip(body.constvars, closed_jaxpr.consts, strict=True):
            value_ids[variable] = allocate_id(variable)
            constants[value_ids[variable]] = value

        def get_id(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return value_ids[atom]
            constants[literal_id := allocate_id(atom)] = atom.val
            return literal_id

        for equation in body.eqns:
            operands = tuple(map(get_id, equation.invars))
            if should_inline(equation):
                results = inline_jaxpr(next(iter_subjaxprs(equation)), operands)
            else:
                results = tuple(map(allocate_id, equation.outvars))
                steps.append(Step(equation, operands, results))
            value_ids.update(zip(equation.outvars, results, strict=True))
        return tuple(map(get_id, body.outvars))

    inputs = tuple(map(allocate_id, traced.jaxpr.invars))
    outputs = inline_jaxpr(traced, inputs)
    return Program(
        steps, inputs, outputs, constants, types, jax.tree.structure(shapes)
    ).eliminate_dead_steps()


def iter_subjaxprs(equation: JaxprEqn) -> Iterator[ClosedJaxpr]:
    """Yield the jaxprs in the parameters of `equation`: a call, loop, branch or custom rule."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, ClosedJaxpr):
                yield item
            elif isinstance(item, Jaxpr):
                yield ClosedJaxpr(item, ())


def walk_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield `equation` and, recursively, all equations nested in it."""
    yield equation
    for body in iter_subjaxprs(equation):
        for inner in body.jaxpr.eqns:
            yield from walk_equations(inner)


def has_host_callback(equation: JaxprEqn) -> bool:
    """Return whether `equation` contains a host callback, which may have side effects."""
    return any(inner.primitive.name in CALLBACK_PRIMITIVES for inner in walk_equations(equation))


def run_with_transformed_body(
    step: Step, inputs: list[Any], transform: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> list[Any]:
    """Evaluate `step`; for a `scan` or `remat`, apply `transform` to its body first."""
    if step.name not in NESTED_PRIMITIVES:
        return run_step(step, inputs)
    params, body = step.equation.params, next(iter_subjaxprs(step.equation))
    new_body = transform(jaxpr_as_fun(body))
    if step.name == "remat2":
        return list(jax.checkpoint(new_body, policy=params["policy"])(*inputs))
    return _bind_primitive(
        step.equation, inputs, {**params, "jaxpr": jax.make_jaxpr(new_body)(*body.in_avals)}
    )


def _bind_primitive(equation: JaxprEqn, inputs: list[Any], params: dict[str, Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def _run_steps(
    steps: Iterable[Step], values: Environment, interpreter: StepInterpreter
) -> Environment:
    for step in steps:
        outputs = interpreter(step, [values[value_id] for value_id in step.inputs])
        values.update(zip(step.outputs, outputs, strict=True))
    return values
