"""One model's forward and backward pass, traced into the caller or compiled separately."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray, PyTree

from jaxadv.compiler import specialize_function
from jaxadv.compiler.bpda import run_with_bpda
from jaxadv.compiler.cpu.fusion import run_with_fusion_plan
from jaxadv.compiler.jaxpr_graph import Program, is_call_or_custom_rule, trace_program
from jaxadv.compiler.rewrite import MIN_WEIGHT_ARRAY_SIZE
from jaxadv.core.attack import BpdaMode, Precision
from jaxadv.core.model import Model
from jaxadv.progress import report_phase
from jaxadv.runtime.compilation import Effort
from jaxadv.runtime.compile_cache import CompileCache
from jaxadv.runtime.devices import replicate_arrays
from jaxadv.runtime.host_program import CompileSettings, HostProgram
from jaxadv.runtime.model_inspection import KEY_TYPE

_compiled_networks = CompileCache(32)


class NetworkMode(NamedTuple):
    """The specialization of a network. Each mode of a model is compiled separately.

    Attributes:
        input_shape: The shape of one device's batch.
        bpda: The BPDA mode, as in `Attack.repair`.
        precision: The precision of matrix products.
        has_loss_logits: With `bpda`, whether to also return the logits before a final softmax.
        rewrites: Whether to apply layer rewrites; False runs the unmodified model.
    """

    input_shape: tuple[int, ...]
    bpda: BpdaMode = "none"
    precision: Precision = "float32"
    has_loss_logits: bool = False
    rewrites: bool = True


class Context(NamedTuple):
    """A network's non-image inputs. `key` and `aux` are None unless the model reads them."""

    active: Bool[Array, " batch"]
    key: PRNGKeyArray | None
    aux: PyTree


# A function that returns the model's output, followed by the loss logits if requested. Only the
# last array is differentiable.
Network = Callable[[Float[Array, "batch h w c"], Context], list[Array]]


def create_network(model: Model, mode: NetworkMode, context_types: Context) -> Network:
    """Trace `model` for `mode`. Call this outside any loop, because it preprocesses the weights."""
    context_leaves, context_structure = jax.tree.flatten(context_types)

    def apply_model(images: Array, *leaves: Array) -> list[Array]:
        active, key, aux = jax.tree.unflatten(context_structure, leaves)
        if model.metered:
            return [model.fn(model.params, images, active)]
        with_aux = model.replace(aux=aux)
        if mode.bpda == "none":
            return [with_aux(images, key).astype(jnp.float32)]
        outputs = run_with_bpda(
            with_aux, images, jax.random.key(0) if key is None else key, mode.bpda
        )
        return list(outputs[: 1 + mode.has_loss_logits])

    types = jax.ShapeDtypeStruct(mode.input_shape, jnp.float32), *context_leaves
    is_bfloat16 = mode.precision == "bfloat16"
    # On accelerators, the rounding error at default matmul precision exceeds the success tolerance.
    with jax.default_matmul_precision("default" if is_bfloat16 else "highest"):
        specialized = specialize_function(
            apply_model, *types, use_bfloat16=is_bfloat16, use_rewrites=mode.rewrites
        )
    return lambda images, context: specialized(images, *jax.tree.leaves(context))


def get_context_types(model: Model, batch_size: int, is_random: bool) -> Context:
    """Return the shapes and dtypes of the `Context` that `model` reads for `batch_size` images."""

    def get_batch_type(rows: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch_size, *rows.shape[1:]), rows.dtype)

    active: Any = jax.ShapeDtypeStruct((batch_size,), bool)
    return Context(active, KEY_TYPE if is_random else None, jax.tree.map(get_batch_type, model.aux))


class NetworkSettings(NamedTuple):
    """A network's compilation settings. `has_gradient` enables compiling the backward pass."""

    mode: NetworkMode
    is_random: bool
    has_gradient: bool
    device_count: int
    effort: Effort


class CompiledNetwork:
    """A model's preprocessed weights, and the compiled programs shared by its architecture."""

    def __init__(self, model: Model, settings: NetworkSettings) -> None:
        create = functools.partial(_compile_network, settings)
        self._model, self._device_count = model, settings.device_count
        self._programs: _Programs = _compiled_networks.get(model, settings, create)

    @functools.cached_property
    def _weights(self) -> list[Array]:
        inputs = [*jax.tree.leaves(self._model), *self._programs.closure_arrays]
        return replicate_arrays(
            self._programs.prepare_weights(replicate_arrays(inputs, 1)), self._device_count
        )

    def run_forward(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the outputs and residuals for `operands`: the images and the `Context` leaves."""
        results, count = (
            self._programs.forward([*self._weights, *operands]),
            self._programs.output_count,
        )
        return results[:count], results[count:]

    def run_backward(self, residuals: Sequence[Any], cotangent: Any) -> Any:
        """Return the image gradient for `cotangent`, from the `residuals` of the forward pass."""
        assert self._programs.backward
        return self._programs.backward([*self._weights, *residuals, cotangent])[0]


class _Programs(NamedTuple):
    prepare_weights: HostProgram
    closure_arrays: list[Any]
    forward: HostProgram
    output_count: int
    backward: HostProgram | None


def _compile_network(settings: NetworkSettings, model_types: Model) -> _Programs:
    with report_phase("Tracing the model"), jax.default_matmul_precision("highest"):
        preparation, passes, weight_count = _trace_network(model_types, settings)
        # Pass closed-over weights as arguments, so that XLA does not embed them as constants.
        closure = {
            n: v for n, v in preparation.constants.items() if np.size(v) >= MIN_WEIGHT_ARRAY_SIZE
        }
        preparation = preparation.convert_constants_to_inputs(list(closure))
        description = "the model"
        prepare_weights = HostProgram(
            preparation, CompileSettings("weights", description, 1, "quick")
        )

        def compile_pass(name: str, program: Program) -> HostProgram:
            options = CompileSettings(name, description, settings.device_count, settings.effort)
            # All devices run the same program, so `guard` skips the pass on a device without active
            # rows.
            guard = passes.inputs[weight_count + 1] if settings.device_count > 1 else None
            return HostProgram(program, options, passes.inputs[:weight_count], guard=guard)

        forward, backward = (
            _split_passes(passes, weight_count) if settings.has_gradient else (passes, None)
        )
        return _Programs(
            prepare_weights,
            list(closure.values()),
            compile_pass("forward", forward),
            len(passes.outputs) - settings.has_gradient,
            compile_pass("backward", backward) if backward else None,
        )


def _trace_network(model_types: Model, settings: NetworkSettings) -> tuple[Program, Program, int]:
    """Trace the abstract model `model_types` with `settings`.

    Return the weight preprocessing program, the program of the forward and backward passes, and the
    number of weight arrays. The second program maps (weights, images, context, cotangent) to
    (outputs, gradient). Both passes are traced together, so that `run_with_fusion_plan` can plan
    the loops of both.
    """
    mode, traced_passes = settings.mode, []
    image_type = jax.ShapeDtypeStruct(mode.input_shape, jnp.float32)
    context_types = get_context_types(model_types, mode.input_shape[0], settings.is_random)

    def prepare_weights(model: Model) -> list[Array]:
        network = create_network(model, mode, context_types)

        def run_passes(images: Array, context: Context, *cotangent: Array) -> list[Array]:
            if not cotangent:
                return network(images, context)
            _, pull_back, outputs = jax.vjp(
                lambda x: ((values := network(x, context))[-1], values), images, has_aux=True
            )
            return [*outputs, *pull_back(*cotangent)]

        types: list[Any] = [image_type, context_types]
        if settings.has_gradient:
            types.append(jax.eval_shape(network, *types)[-1])
        program = trace_program(
            lambda *args: run_with_fusion_plan(lambda: run_passes(*args)),
            *types,
            should_inline=is_call_or_custom_rule,
        )
        # The constants that this outer trace computed are the preprocessed weights.
        read = {*program.outputs, *(number for step in program.steps for number in step.inputs)}
        traced = {n: v for n, v in program.constants.items() if isinstance(v, jax.core.Tracer)}
        weights = [number for number in traced if number in read]
        constants = {n: v for n, v in program.constants.items() if n not in traced}
        inputs = (*weights, *program.inputs)
        traced_passes.append(dataclasses.replace(program, inputs=inputs, constants=constants))
        return [traced[number] for number in weights]

    preparation = trace_program(prepare_weights, model_types)
    return preparation, traced_passes[0], len(preparation.outputs)


def _split_passes(passes: Program, weight_count: int) -> tuple[Program, Program]:
    """Split the program `passes` into a forward program with residuals and a backward program.

    The first `weight_count` inputs of each program are the weights. Equations that only the
    gradient needs, such as activation derivatives, run in the backward program.
    """
    (*inputs, cotangent), (*outputs, gradient) = passes.inputs, passes.outputs
    after_cotangent = passes.find_dependents([cotangent])
    steps = [step for step in passes.steps if after_cotangent.isdisjoint(step.inputs)]
    forward = passes.extract_subprogram(steps, inputs, outputs).eliminate_dead_steps()
    # Equations that read no input, such as constant fills, are recomputed instead of stored.
    varying = passes.find_dependents(inputs)
    is_done = {id(s) for s in forward.steps if s.equation.effects or varying.issuperset(s.outputs)}
    steps = [step for step in passes.steps if id(step) not in is_done]
    backward = passes.extract_subprogram(steps, [], [gradient]).eliminate_dead_steps()
    read = {gradient, *(number for step in backward.steps for number in step.inputs)}
    stored = {
        *inputs[weight_count:],
        *(n for s in forward.steps if id(s) in is_done for n in s.outputs),
    }
    # The residuals always include the `active` mask, which the backward pass uses as `guard`.
    residuals = sorted(read & stored | {inputs[weight_count + 1]})
    return (
        passes.extract_subprogram(forward.steps, inputs, [*outputs, *residuals]),
        passes.extract_subprogram(
            backward.steps, [*inputs[:weight_count], *residuals, cotangent], [gradient]
        ),
    )
