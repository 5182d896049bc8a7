"""Run a traced function as compiled segments, with its external calls made from the host.

An external call is a pass of a separately compiled network, or a call of a Python function such as
a PyTorch module. A `while` loop that contains an external call also runs on the host.

With several devices, each device runs the traced function on its shard. A value is either
replicated, or contains the shards concatenated along its first axis; scalars are expanded to shape
(1,).
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, jaxpr_as_fun

from jaxadv.compiler.host_calls import find_host_function
from jaxadv.compiler.jaxpr_graph import (
    Program,
    Step,
    is_call_or_custom_rule,
    trace_program,
    walk_equations,
)
from jaxadv.runtime.compilation import Effort, Executable, get_compiler_options
from jaxadv.runtime.devices import REPLICATED, SHARDED, get_mesh, get_sharding, put_shards

# A placeholder for a forward or backward pass of a network, which only `HostProgram` can run.
network_call_p = Primitive("network_call")
network_call_p.multiple_results = True
network_call_p.def_abstract_eval(lambda *_, request, output_types: output_types)

# Maps the `request` parameter and the operands of a `network_call_p` equation to its results.
CallNetwork = Callable[[Any, list[Any]], Sequence[Any]]
_Run = Callable[[list[Any], CallNetwork], Sequence[Any]]


class CompileSettings(NamedTuple):
    """The compilation settings of a `HostProgram`.

    `name` appears in XLA's logs and profiles, and `description` in the progress display.
    """

    name: str
    description: str
    device_count: int = 1
    effort: Effort = "full"


class _Instruction(NamedTuple):
    run: _Run
    inputs: Sequence[int]
    outputs: Sequence[int]
    released: Collection[int]  # the inputs that no later instruction reads


class HostProgram:
    """A program of compiled segments and external calls. The constructor starts compilation.

    Args:
        program: The traced function for one device.
        settings: The compilation settings.
        replicated: The inputs that are the same on all devices.
        donated: The inputs whose buffers the last segment that reads them may overwrite.
        guard: A boolean mask input. A device on which it is all False skips the computation
            and returns zeros.
    """

    def __init__(
        self,
        program: Program,
        settings: CompileSettings,
        replicated: Collection[int] = (),
        donated: Collection[int] = (),
        guard: int | None = None,
    ) -> None:
        self._inputs, self._outputs = program.inputs, program.outputs
        builder = _Builder(program, settings, set(replicated), set(donated), guard)
        self._instructions = builder.build_instructions()
        read = {*program.outputs, *(n for each in self._instructions for n in each.inputs)}
        self._constants = {n: builder.put_constant(n) for n in read & program.constants.keys()}

    def __call__(self, inputs: Sequence[Any], call_network: Any = None) -> list[Any]:
        """Run the program on `inputs`; return the output leaves without waiting for the devices."""
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for run, operands, results, released in self._instructions:
            outputs = run([values[number] for number in operands], call_network)
            values.update(zip(results, outputs, strict=True))
            for number in released:
                del values[number]
        return [values[number] for number in self._outputs]


class _Builder(NamedTuple):
    program: Program
    settings: CompileSettings
    replicated: set[int]
    donated: set[int]
    guard: int | None

    def build_instructions(self) -> list[_Instruction]:
        groups: list[list[Step]] = []
        for is_external, group in itertools.groupby(self.program.steps, _is_external_step):
            steps = list(group)
            groups += [[step] for step in steps] if is_external else [steps]
        instructions = []
        for index, steps in enumerate(groups):
            later = itertools.chain.from_iterable(groups[index + 1 :])
            live = {*self.program.outputs, *(number for step in later for number in step.inputs)}
            if _is_external_step(steps[0]):
                inputs, outputs = list(steps[0].inputs), list(steps[0].outputs)
                run = self._build_external_call(steps[0])
            else:
                computed = {number for step in steps for number in step.outputs}
                read = {number for step in steps for number in step.inputs}
                read |= set() if self.guard is None else {self.guard}
                inputs = sorted(read - computed - self.program.constants.keys())
                outputs = sorted(computed & live)
                segment = self.program.extract_subprogram(steps, inputs, outputs)
                run = self._compile_segment(segment, self.donated - live)
            instructions.append(_Instruction(run, inputs, outputs, set(inputs) - live))
        return instructions

    def put_constant(self, number: int) -> Any:
        value = np.asarray(self.program.constants[number], self.program.types[number].dtype)
        count = self.settings.device_count
        return (
            put_shards(np.concatenate([np.atleast_1d(value)] * count), count)
            if count > 1
            else value
        )

    def _build_external_call(self, step: Step) -> _Run:
        params = step.equation.params
        if step.equation.primitive is network_call_p:
            request = params["request"]
            return lambda operands, call_network: call_network(request, operands)
        if host_function := find_host_function(step.equation):
            return lambda operands, _: host_function(*operands)
        return self._build_loop(step)

    def _build_loop(self, step: Step) -> _Run:
        """Return a host loop for the `while` in `step`. Its condition must match on all devices."""
        params = step.equation.params
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]

        def build_function(name: str, constants: Sequence[int]) -> HostProgram:
            program = trace_program(
                jaxpr_as_fun(params[name]),
                *params[name].in_avals,
                should_inline=is_call_or_custom_rule,
            )
            pairs = zip(program.inputs, constants, strict=False)
            replicated = [inner for inner, outer in pairs if outer in self.replicated]
            return HostProgram(program, self.settings, replicated)

        condition = build_function("cond_jaxpr", step.inputs[:body_start])
        body = build_function("body_jaxpr", step.inputs[body_start:carry_start])

        def run_loop(operands: list[Any], call_network: CallNetwork) -> list[Any]:
            carry = operands[carry_start:]
            while np.asarray(condition([*operands[:body_start], *carry])[0]).all():
                carry = body([*operands[body_start:carry_start], *carry], call_network)
            return carry

        return run_loop

    def _compile_segment(self, segment: Program, donated: set[int]) -> _Run:
        name, description, device_count, effort = self.settings

        def create_zeros() -> list[Any]:
            return [jnp.zeros_like(segment.types[number]) for number in segment.outputs]

        def run_shard(*inputs: Any) -> list[Any]:
            pairs = zip(inputs, segment.inputs, strict=True)
            inputs = tuple(x[0] if x.ndim > segment.types[n].ndim else x for x, n in pairs)
            if self.guard is None:
                outputs = segment.compute_outputs(inputs)
            else:
                is_needed = inputs[segment.inputs.index(self.guard)].any()
                outputs = lax.cond(is_needed, lambda: segment.compute_outputs(inputs), create_zeros)
            return [x if x.ndim or device_count == 1 else x[None] for x in outputs]

        run_shard.__name__ = name
        fn: Callable[..., Any] = run_shard
        if device_count > 1:
            specs = tuple(REPLICATED if n in self.replicated else SHARDED for n in segment.inputs)
            mesh = get_mesh(device_count)
            fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=SHARDED, check_vma=False)
        jitted = jax.jit(
            fn,
            donate_argnums=[i for i, number in enumerate(segment.inputs) if number in donated],
            compiler_options=get_compiler_options(effort),
        )
        lowered = jitted.lower(*map(self._get_global_type, segment.inputs))
        executable = Executable(lowered, description)
        return lambda operands, _: executable(*operands)

    def _get_global_type(self, number: int) -> jax.ShapeDtypeStruct:
        local, count = self.program.types[number], self.settings.device_count
        shape, sharding = local.shape, None
        if count > 1:
            sharding = get_sharding(count, REPLICATED if number in self.replicated else SHARDED)
            if number not in self.replicated:
                shape = (count * (shape[0] if shape else 1), *shape[1:])
        return jax.ShapeDtypeStruct(
            shape, local.dtype, sharding=sharding, weak_type=local.weak_type
        )


def _is_external_step(step: Step) -> bool:
    if step.name == "while":
        return any(map(_is_network_call, walk_equations(step.equation)))
    return _is_network_call(step.equation) or bool(find_host_function(step.equation))


def _is_network_call(equation: JaxprEqn) -> bool:
    return equation.primitive is network_call_p
