"""Rewritten layers must match the `lax` reference in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxadv.compiler import accelerate, bfloat16, find_live_slices, specialize_function
from jaxadv.compiler.cpu.fusion import run_with_fusion_plan

NHWC = ("NHWC", "HWIO", "NHWC")
NCHW = ("NCHW", "OIHW", "NCHW")


def assert_rewrite_matches(fn, *args, tolerance=2e-5):
    """Assert that `accelerate(fn)` matches `fn` within `tolerance` times the largest magnitude."""

    def compute_value_and_vjp(fn):
        y, vjp_fn = jax.vjp(fn, *args)
        return y, *vjp_fn(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    results = jax.jit(lambda: (compute_value_and_vjp(accelerate(fn)), compute_value_and_vjp(fn)))()
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def create_convolution(strides=(1, 1), padding="SAME", layout=NHWC, **options):
    return lambda x, kernel: lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def format_jaxpr(fn, *args):
    return str(jax.make_jaxpr(fn)(*args))


@pytest.mark.parametrize(
    ("image_size", "channel_count", "kernel_size", "stride", "padding"),
    [
        ((32, 32), 3, 7, 2, 3),  # a ResNet stem
        ((8, 8), 8, 3, 2, 1),  # rewritten with patch extraction (im2col)
        ((7, 7), 8, 1, 2, 0),
        ((2, 2), 8, 3, 1, 1),  # rewritten as a dense matrix product
        ((2, 2), 8, 3, 2, 1),
        ((1, 1), 8, 3, 1, 1),
    ],
)
def test_each_convolution_algorithm_matches_lax(
    image_size, channel_count, kernel_size, stride, padding
):
    fn = create_convolution((stride, stride), [(padding, padding)] * 2)
    kernel = sample_normal(kernel_size, kernel_size, channel_count, 33, seed=1)
    assert_rewrite_matches(fn, sample_normal(2, *image_size, channel_count), kernel)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(4, 0), (0, 3)]])
def test_dilated_convolution_matches_lax_when_dilation_does_not_divide_image_size(padding):
    fn = create_convolution(padding=padding, rhs_dilation=(2, 3))
    assert_rewrite_matches(fn, sample_normal(2, 13, 11, 16), sample_normal(3, 3, 16, 16, seed=1))


@pytest.mark.parametrize(
    ("image_size", "kernel_size", "padding"),
    [
        ((8, 8), (3, 3), (1, 1)),
        ((13, 10), (3, 3), (1, 1)),
        ((11, 14), (3, 3), (0, 2)),
        ((11, 14), (3, 3), ((0, 2), (1, 0))),
        ((2, 2), (3, 3), (1, 1)),
        ((2, 7), (3, 3), (1, 1)),
        ((9, 8), (5, 5), (2, 1)),
        ((9, 9), (2, 4), (0, 3)),
        ((17, 17), (1, 7), (0, 3)),
        ((17, 5), (7, 1), (3, 0)),
        ((4, 12), (1, 3), (0, 1)),
    ],
)
def test_winograd_convolution_matches_lax(image_size, kernel_size, padding):
    fn = create_convolution(padding=[np.broadcast_to(widths, 2).tolist() for widths in padding])
    x, kernel = sample_normal(8, *image_size, 160), sample_normal(*kernel_size, 160, 150, seed=1)
    assert_rewrite_matches(fn, x, kernel, tolerance=1e-5)
    # The Winograd transforms are very slow if XLA inlines them.
    assert 'inlineable="false"' in jax.jit(accelerate(fn)).lower(x, kernel).compile().as_text()


@pytest.mark.parametrize("seed", range(40))
def test_random_convolution_matches_lax(seed):
    rng = np.random.default_rng(seed)
    kernel_size, strides = rng.integers(1, 6, 2), rng.integers(1, 4, 2).tolist()
    dilation = rng.integers(1, 4, 2) if seed % 5 == 0 else np.ones(2, int)
    group_count, group_size = [(1, 3), (1, 3), (4, 1), (2, 3)][seed // 2 % 4]
    dilated_size = (kernel_size - 1) * dilation + 1
    padding = [rng.integers(0, size, 2).tolist() for size in dilated_size]
    min_image_size = np.maximum(dilated_size - np.sum(padding, axis=1), 1)
    image_size = min_image_size + rng.integers(0, 18 if seed % 3 else 2, 2)
    x = sample_normal(2, *image_size, group_count * group_size)
    kernel = sample_normal(*kernel_size, group_size, group_count * rng.integers(1, 4), seed=1)
    image_axes, kernel_axes = (rng.permutation(4) if seed % 2 else np.arange(4) for _ in range(2))
    # Keep H before W: `lax` orders the strides by the kernel's spatial axes.
    kernel_axes[kernel_axes < 2] = 0, 1
    layout = tuple(
        "".join(np.array([*axis_names])[axes])
        for axis_names, axes in zip(NHWC, (image_axes, kernel_axes, image_axes), strict=True)
    )
    fn = create_convolution(
        strides, padding, layout, rhs_dilation=dilation.tolist(), feature_group_count=group_count
    )
    assert_rewrite_matches(fn, x.transpose(image_axes), kernel.transpose(kernel_axes))


@pytest.mark.parametrize("options", [{"lhs_dilation": (2, 2)}, {"padding": [(4, 4), (-1, 0)]}])
def test_unsupported_convolution_is_not_rewritten(options):
    fn = create_convolution(**{"padding": [(1, 1)] * 2, **options})
    assert_rewrite_matches(fn, sample_normal(2, 9, 9, 4), sample_normal(3, 3, 4, 6), tolerance=0)


def test_convolution_inside_scan_and_remat_is_rewritten():
    def apply_layers(x, kernels):
        layer = jax.checkpoint(lambda x, kernel: (jnp.tanh(create_convolution()(x, kernel)), None))
        return lax.scan(layer, x, kernels)[0]

    x, kernels = sample_normal(2, 2, 2, 4), sample_normal(3, 3, 3, 4, 4) / 4
    assert "conv_general_dilated" not in format_jaxpr(accelerate(apply_layers), x, kernels)
    assert_rewrite_matches(apply_layers, x, kernels)


@pytest.mark.parametrize("layout", [NHWC, NCHW])
@pytest.mark.parametrize("is_input_reused", [False, True])
def test_batch_norm_is_folded_unless_its_input_is_reused(layout, is_input_reused):
    x = sample_normal(2, 4, 4, 4)
    kernel = sample_normal(3, 3, 4, 4) if layout is NHWC else sample_normal(4, 4, 3, 3)
    channel_shape = (4,) if layout is NHWC else (4, 1, 1)
    mean, scale, bias = sample_normal(3, *channel_shape, seed=2)

    def apply_layer(x):
        y = create_convolution(layout=layout)(x, kernel)
        return (y - mean) / 3 * scale + bias + (y if is_input_reused else 0)

    specialized = specialize_function(apply_layer, x)
    assert (" div " in format_jaxpr(specialized, x)) == is_input_reused
    np.testing.assert_allclose(specialized(x), apply_layer(x), atol=1e-4)
    gradients = (
        jax.grad(lambda x, f=f: jnp.sin(f(x)).sum())(x) for f in (specialized, apply_layer)
    )
    np.testing.assert_allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("reduction", [(-jnp.inf, lax.max), (0.0, lax.add)])
@pytest.mark.parametrize("seed", range(10))
def test_pooling_matches_lax_on_tied_values(seed, reduction):
    rng = np.random.default_rng(seed)
    window_size, strides = rng.integers(2, 4, 2).tolist(), rng.integers(1, 4, 2).tolist()
    padding = [tuple(rng.integers(0, size, 2).tolist()) for size in window_size]
    x = rng.integers(0, 3, (3, *rng.integers(4, 12, 3))).astype(np.float32)

    def expand_to_4d(spatial_values, fill):
        return (fill, *spatial_values, fill) if seed % 2 else (fill, fill, *spatial_values)

    def apply_pooling(x):
        window = expand_to_4d(window_size, 1), expand_to_4d(strides, 1)
        return lax.reduce_window(x, *reduction, *window, expand_to_4d(padding, (0, 0)))

    assert "reduce_window" not in format_jaxpr(accelerate(apply_pooling), x)
    assert_rewrite_matches(apply_pooling, x, tolerance=1e-6)


def test_rewrites_preserve_custom_gradient_rules():
    @jax.custom_vjp
    def round_with_tripled_gradient(x):
        return jnp.round(x)

    round_with_tripled_gradient.defvjp(lambda x: (jnp.round(x), None), lambda _, dy: (3 * dy,))

    @jax.custom_jvp
    def binarize_straight_through(x):
        return jnp.sign(x)

    binarize_straight_through.defjvp(lambda primals, tangents: (jnp.sign(*primals), *tangents))

    @jax.jit
    def apply_layer(x, kernel):
        quantized = round_with_tripled_gradient(x) + binarize_straight_through(x)
        y = create_convolution()(quantized, kernel)
        return y * lax.stop_gradient(y)

    x, kernel = sample_normal(2, 2, 2, 4), sample_normal(3, 3, 4, 4)
    assert "conv_general_dilated" not in format_jaxpr(accelerate(apply_layer), x, kernel)
    assert_rewrite_matches(apply_layer, x, kernel)
    assert_rewrite_matches(lambda x: specialize_function(lambda x: apply_layer(x, kernel), x)(x), x)


def test_specialize_function_hoists_weight_preprocessing():
    x, kernel = sample_normal(2, 4, 4, 3), sample_normal(3, 3, 3, 3)

    def apply_layer(x):
        return create_convolution()(x, jnp.tanh(kernel))

    specialized = specialize_function(apply_layer, x)
    assert "tanh" not in format_jaxpr(specialized, x)
    np.testing.assert_allclose(specialized(x), apply_layer(x), atol=1e-5)


@pytest.mark.parametrize(("image_size", "stride"), [(1, 1), (2, 2), (2, 1), (3, 2)])
def test_find_live_slices_selects_kernel_entries_with_nonzero_gradient(image_size, stride):
    x, kernel = sample_normal(2, image_size, image_size, 3), sample_normal(3, 3, 3, 4)

    def sum_outputs(kernel, x):
        return create_convolution((stride, stride), [(1, 1)] * 2)(x, kernel).sum()

    is_live = np.zeros(kernel.shape, bool)
    is_live[find_live_slices(sum_outputs, kernel, x)[0]] = True
    np.testing.assert_array_equal(is_live, jax.grad(sum_outputs)(kernel, x) != 0)


def apply_residual_blocks(x, depthwise_kernel, dense_kernel):
    """Apply two residual blocks to `x`, each with `depthwise_kernel` and `dense_kernel`.

    A block has a depthwise convolution, gating, layer norm and a dense layer.
    """
    for activation in (jax.nn.silu, jax.nn.gelu):
        y = activation(create_convolution(feature_group_count=32)(x, depthwise_kernel) + 1)
        y *= jax.nn.sigmoid(y.mean(axis=(1, 2), keepdims=True))
        x = jax.nn.relu(x + jax.nn.softmax(jax.nn.standardize(y) @ dense_kernel) * x)
    return x


def test_fusion_plan_preserves_values_and_gradients():
    x = sample_normal(2, 16, 16, 32)  # This shape is large enough to enable the fusion planner.
    x[:, :4] = 0  # the ReLU is not differentiable at 0
    kernels = sample_normal(3, 3, 1, 32) / 3, sample_normal(32, 32) / 6

    def compute_value_and_vjp(fn):
        y, vjp_fn = jax.vjp(fn, x)
        return y, vjp_fn(jnp.cos(y))[0]

    def compute_fused_and_reference(x, kernels):
        def apply_network(x):
            return apply_residual_blocks(x, *kernels)

        fused_results = run_with_fusion_plan(
            lambda: compute_value_and_vjp(specialize_function(apply_network, x))
        )
        return fused_results, compute_value_and_vjp(apply_network)

    compiled = jax.jit(compute_fused_and_reference).lower(x, kernels).compile()
    for actual, expected in zip(*compiled(x, kernels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    assert 'inlineable="false"' in compiled.as_text()


def test_fusion_plan_materializes_shared_sums_and_recomputes_activations():
    def count_barriers_and_exps(fn):
        inputs = sample_normal(2, 2**14)
        jaxpr = format_jaxpr(lambda x, y: run_with_fusion_plan(lambda: fn(x, y)), *inputs)
        return jaxpr.count("name=no_inline"), jaxpr.count(" exp ")

    assert count_barriers_and_exps(lambda x, y: ((z := jnp.exp(x + y)) * 2, z * 3)) == (1, 1)
    assert count_barriers_and_exps(lambda x, y: ((z := jnp.exp(x + 1)) * 2, z * y)) == (0, 2)
    assert count_barriers_and_exps(lambda x, y: ((z := jnp.exp(x + 1)) * 2, z == y)) == (1, 1)


def test_fusion_plan_limits_recomputation_of_a_long_elementwise_chain():
    def apply_tanh_chain(x):
        outputs = []
        for _ in range(100):
            x = jnp.tanh(x)
            outputs.append(x * 2)
        return outputs

    x = sample_normal(2**14)
    jaxpr = format_jaxpr(lambda x: run_with_fusion_plan(lambda: apply_tanh_chain(x)), x)
    assert jaxpr.count(" tanh ") < 1000


@pytest.mark.parametrize(("has_fast_bfloat16", "row_count"), [(True, 1), (True, 3), (False, 3)])
def test_bfloat16_is_used_only_with_cpu_support(has_fast_bfloat16, row_count, monkeypatch):
    monkeypatch.setattr(bfloat16, "HAS_FAST_CPU_BFLOAT16", has_fast_bfloat16)
    x = sample_normal(row_count, 8)
    first_kernel, second_kernel = sample_normal(8, 64), sample_normal(64, 80, seed=1)

    def apply_layers(x):
        return x @ first_kernel @ second_kernel

    def compute_value_and_vjp(fn):
        y, vjp_fn = jax.vjp(fn, x)
        return y, vjp_fn(sample_normal(row_count, 80))[0]

    def compute_specialized_and_reference():
        specialized = specialize_function(apply_layers, x, use_bfloat16=True)
        return compute_value_and_vjp(specialized), compute_value_and_vjp(apply_layers)

    for actual, expected in zip(*jax.jit(compute_specialized_and_reference)(), strict=True):
        relative_error = np.abs(actual - expected).max() / np.abs(expected).max()
        assert 1e-4 < relative_error < 2e-2 if has_fast_bfloat16 else relative_error < 1e-6
