"""Run functions compiled separately from the model, which they call through a `ModelHandle`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from jaxadv.compiler.jaxpr_graph import is_call_or_custom_rule, trace_program
from jaxadv.compiler.verification_mode import verification_mode
from jaxadv.core.model import Ensemble, Model
from jaxadv.core.validation import is_tracing
from jaxadv.progress import report_phase
from jaxadv.runtime.compilation import Effort, run_jitted
from jaxadv.runtime.compile_cache import CompileCache
from jaxadv.runtime.devices import Layout, choose_layout, put_shards, replicate_arrays
from jaxadv.runtime.host_program import CompileSettings, HostProgram
from jaxadv.runtime.model_handle import (
    InlineModel,
    MemberSignature,
    ModelHandle,
    NetworkRequest,
    apply_rewrite_setting,
    get_signatures,
    masks_gradient,
    simplify_mode,
)
from jaxadv.runtime.model_inspection import get_cost, get_traits, has_custom_rule
from jaxadv.runtime.network import (
    CompiledNetwork,
    NetworkMode,
    NetworkSettings,
)

_host_programs = CompileCache(128)


class BoundFunction(NamedTuple):
    """A callable that takes `state`. If it is compiled, `types` has its per-device output types."""

    call: Callable[[PyTree], PyTree]
    types: PyTree = None

    def __call__(self, state: PyTree = None) -> PyTree:
        return self.call(state)


@dataclasses.dataclass(frozen=True)
class Executor:
    """Runs one model on the devices for the duration of one job.

    Attributes:
        model: The `Ensemble` to run.
        image_shape: The shape of one image, as (height, width, channels).
        layout: The device count, default batch size and XLA optimization effort of the networks.
        needs_gradient: Whether the job computes gradients. If so, passes without a gradient reuse
            the forward program of the gradient passes.
        repeat_count: The expected number of repetitions of the job, as in a user's loop.
    """

    model: Ensemble
    image_shape: tuple[int, ...]
    layout: Layout
    needs_gradient: bool = False
    repeat_count: int = 0
    _networks: dict[Any, CompiledNetwork] = dataclasses.field(default_factory=dict)

    @property
    def is_traced(self) -> bool:
        return is_tracing()

    @property
    def prefers_inline(self) -> bool:
        """Whether to inline the model, because dispatch adds over 10% to a pass's run time."""
        shape, (device_count, batch_size, _) = (1, *self.image_shape), self.layout
        is_dispatch_bound = get_cost(self.model, shape).is_dispatch_bound(batch_size, device_count)
        return is_dispatch_bound and not (
            self.is_traced or get_traits(self.model, shape).has_host_callback
        )

    def with_model(self, model: Ensemble) -> "Executor":
        """Return an executor for `model`, on one device if `model` runs on the host."""
        executor = dataclasses.replace(self, model=model, _networks={})
        is_on_host = get_traits(model, (1, *self.image_shape)).has_host_callback
        return executor.to_single_device() if is_on_host else executor

    def to_single_device(self) -> "Executor":
        """Return a copy of this executor that uses only the first device."""
        return dataclasses.replace(self, layout=self.layout._replace(device_count=1))

    def run_function(
        self, fn: Callable[..., Any], *arrays: PyTree, static: tuple[Any, ...] = ()
    ) -> Any:
        """Return `fn(executor, *arrays, *static)`. Under a trace, the model is inlined."""
        if not self.is_traced:
            return fn(self, *arrays, *static)
        return run_jitted(
            _call_inline, (self.model, arrays), fn, self.image_shape, self.layout, static
        )

    def bind_function(
        self,
        fn: Callable[..., Any],
        replicated: PyTree,
        sharded: PyTree,
        *static: Any,
        state: PyTree = None,
        donated: PyTree = False,
        device_count: int | None = None,
        effort: Effort = "quick",
        inline: bool = False,
    ) -> BoundFunction:
        """Start to compile `fn(handle, replicated, sharded, state, *static)` for each device.

        Args:
            fn: A function whose results are arrays with at least one axis.
            replicated: Arguments that are the same on every device.
            sharded: Arguments whose first axis is sharded across the devices, like the result.
            static: Hashable arguments.
            state: An example value of the only sharded argument that differs between calls.
            donated: A pytree prefix of `state`; True for the arrays that a call may overwrite.
            device_count: The number of devices; by default `layout.device_count`.
            effort: The XLA optimization effort for `fn`.
            inline: Compile the model into `fn`, which saves the cost of dispatching each pass.

        Returns:
            A function of `state`.
        """
        count = device_count or self.layout.device_count
        with_model = self.model if inline else None
        settings = CompileSettings(fn.__name__.strip("_"), "the attack", count, effort)
        signatures = get_signatures(self.model, self.image_shape)
        create = functools.partial(_compile_function, fn, signatures, static, donated, settings)
        key = fn, signatures, static, settings
        program, types = _host_programs.get((with_model, replicated, sharded, state), key, create)
        constants = jax.tree.leaves(
            (replicate_arrays((with_model, replicated), count), put_shards(sharded, count))
        )
        call_network = functools.partial(self._call_network, count)

        structure = jax.tree.structure(types)

        def run_program(state: PyTree) -> PyTree:
            outputs = program([*constants, *jax.tree.leaves(state)], call_network)
            return jax.tree.unflatten(structure, outputs)

        return BoundFunction(run_program, types)

    def precompile_network(
        self, mode: NetworkMode, device_count: int | None = None, has_gradient: bool = False
    ) -> None:
        """Start background compilation of each member's passes in `mode`."""
        for index, (traits, *_) in enumerate(get_signatures(self.model, self.image_shape)):
            request = NetworkRequest(
                "forward" if has_gradient else "primal", index, simplify_mode(mode, traits)
            )
            self._get_network(device_count or self.layout.device_count, request)

    def _call_network(
        self, device_count: int, request: NetworkRequest, operands: list[Any]
    ) -> Sequence[Any]:
        network = self._get_network(device_count, request)
        if request.kind == "backward":
            return [network.run_backward(*operands)]
        outputs, residuals = network.run_forward(operands)
        return [*outputs, residuals if request.kind == "forward" else None]

    def _get_network(self, device_count: int, request: NetworkRequest) -> CompiledNetwork:
        key = device_count, request, verification_mode.state.value
        if key not in self._networks:
            member = self.model.members[request.member_index]
            settings = self._choose_settings(member, device_count, request)
            shared_key = request.member_index, settings, verification_mode.state.value
            if shared_key not in self._networks:
                self._networks[shared_key] = CompiledNetwork(member, settings)
            self._networks[key] = self._networks[shared_key]
        return self._networks[key]

    def _choose_settings(
        self, member: Model, device_count: int, request: NetworkRequest
    ) -> NetworkSettings:
        traits, mode = get_traits(Ensemble([member]), request.mode.input_shape), request.mode
        is_differentiable = not traits.has_host_callback and (
            mode.bpda != "none" or not masks_gradient(traits)
        )
        # A custom gradient rule recomputes the output, which may differ from the primal output.
        shares_forward = (
            self.needs_gradient
            and is_differentiable
            and mode.rewrites
            and not has_custom_rule(member, mode.input_shape)
        )
        return NetworkSettings(
            apply_rewrite_setting(mode, self.model),
            traits.is_random,
            has_gradient=request.kind != "primal" or shares_forward,
            device_count=device_count,
            # Use "quick" effort without rewrites: the reference network runs on only a few images.
            effort=self.layout.effort if mode.rewrites else "quick",
        )


def create_executor(
    model: Ensemble,
    shape: tuple[int, ...],
    batch_size: int | None = None,
    stops_early: bool = False,
) -> Executor:
    """Return an executor for images of `shape`, with the layout from `choose_layout`."""
    cost, on_host = get_cost(model, shape), get_traits(model, shape).has_host_callback
    layout = choose_layout(shape, batch_size, cost, on_host=on_host, stops_early=stops_early)
    return Executor(model, tuple(shape[1:]), layout)


@dataclasses.dataclass(frozen=True)
class _InlineExecutor(Executor):
    """An executor for use inside a JAX trace, which inlines the model instead of compiling it."""

    @functools.cached_property
    def _handle(self) -> InlineModel:
        return InlineModel(get_signatures(self.model, self.image_shape), self.model, {})

    def bind_function(
        self, fn: Callable[..., Any], replicated: PyTree, sharded: PyTree, *static: Any, **_: Any
    ) -> BoundFunction:
        return BoundFunction(lambda state: fn(self._handle, replicated, sharded, state, *static))

    def precompile_network(
        self, mode: NetworkMode, device_count: int | None = None, has_gradient: bool = False
    ) -> None:
        """Preprocess the weights for `mode`, outside any traced loop that calls the network."""
        self._handle.networks[mode] = self._handle.create_network(mode)


def _call_inline(
    model: Ensemble,
    arrays: tuple[PyTree, ...],
    fn: Callable[..., Any],
    image_shape: tuple[int, ...],
    layout: Layout,
    static: tuple[Any, ...],
) -> Any:
    return fn(_InlineExecutor(model, image_shape, layout), *arrays, *static)


def _compile_function(
    fn: Callable[..., Any],
    signatures: tuple[MemberSignature, ...],
    static: tuple[Any, ...],
    donated: PyTree,
    settings: CompileSettings,
    argument_types: PyTree,
) -> tuple[HostProgram, Any]:
    def call_with_handle(model: Ensemble | None, *arguments: PyTree) -> PyTree:
        handle = ModelHandle(signatures) if model is None else InlineModel(signatures, model, {})
        return fn(handle, *arguments, *static)

    def get_shard_type(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return leaf.update(shape=(leaf.shape[0] // settings.device_count, *leaf.shape[1:]))

    replicated, shards = argument_types[:2], jax.tree.map(get_shard_type, argument_types[2:])
    with report_phase("Tracing the attack"), jax.default_matmul_precision("highest"):
        program = trace_program(
            call_with_handle, *replicated, *shards, should_inline=is_call_or_custom_rule
        )
        is_donated = jax.tree.leaves(jax.tree.broadcast(donated, shards[1]))
        pairs = zip(reversed(program.inputs), reversed(is_donated), strict=False)
        host_program = HostProgram(
            program,
            settings,
            replicated=program.inputs[: len(jax.tree.leaves(replicated))],
            donated=[number for number, flag in pairs if flag],
        )
    return host_program, program.structure.unflatten([program.types[n] for n in program.outputs])
