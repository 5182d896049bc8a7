"""Verify translated modules against PyTorch, and hub models against timm or transformers."""

import copy
import tempfile
from pathlib import Path

import jax
import numpy as np
import timm
import torch
import transformers
from PIL import Image

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.nips17 import list_photos
from experiments.common.results import save_row
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import to_torch_images
from jaxadv.core.model import describe_foreign_networks

# The image size of each architecture. The translator's operator table was written for
# these architectures.
DEVELOPMENT_ARCHITECTURES = {
    "vit_tiny_patch16_224": 64, "deit_tiny_distilled_patch16_224": 64,
    "swin_tiny_patch4_window7_224": 64, "convnext_atto": 64, "convnextv2_atto": 64,
    "efficientnet_b0": 64, "tf_efficientnetv2_b0": 64, "mobilenetv3_small_100": 64,
    "densenet121": 32, "wide_resnet50_2:silu": 32, "regnety_002": 64, "resnetv2_50d_gn": 32,
    "mixer_s32_224": 64, "xcit_nano_12_p16_224": 64,
    "transformers:vit": 64, "transformers:convnext": 64, "transformers:swin": 64,
}  # fmt: skip
# These architectures were selected after the translator's operator table was final.
HELD_OUT_ARCHITECTURES = {
    "levit_128s": 64, "maxvit_pico_rw_256": 64, "eva02_tiny_patch14_224": 56, "nf_regnet_b0": 64,
    "ghostnet_050": 64, "poolformer_s12": 64, "resnest14d": 64, "edgenext_xx_small": 64,
    "sequencer2d_s": 56, "halonet26t": 256, "transformers:mobilevit": 64, "transformers:beit": 64,
}  # fmt: skip
SMALL_CONFIGS = {
    "vit": {"hidden_size": 96, "num_hidden_layers": 4, "intermediate_size": 192},
    "convnext": {"hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 2, 1]},
    "swin": {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
}
PRETRAINED_MODELS = (
    "timm/convnext_tiny.fb_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
)
PACKAGES = ["torch", "timm", "transformers"]


def create_random_network(name, image_size):
    """Return the architecture `name` with random weights, in eval mode.

    Noise is added to 1-D and all-zero parameters, because many networks initialize the scale of
    residual branches to zero, which would exclude those branches from the comparison.
    """
    torch.manual_seed(0)
    name, _, variant = name.partition(":")
    if name == "transformers":
        options = {"image_size": image_size, "num_labels": 10, **SMALL_CONFIGS.get(variant, {})}
        config = transformers.AutoConfig.for_model(variant, **options)
        network = transformers.AutoModelForImageClassification.from_config(config)
    else:
        options = {"act_layer": variant} if variant else {}
        if timm.get_pretrained_cfg(name).fixed_input_size:
            options["img_size"] = image_size
        network = timm.create_model(name, num_classes=10, **options)
    with torch.no_grad():
        for tensor in network.parameters():
            if tensor.ndim <= 1 or not tensor.any():
                tensor += 0.1 * torch.randn_like(tensor)
        for layer in network.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.momentum = 0.5
        # Calibrate the batch norm statistics; otherwise the activations vanish with depth.
        for _ in range(4):
            network(torch.rand(8, 3, image_size, image_size))
    return network.eval()


def compute_torch_vjp(network, images, cotangent):
    """Return the logits of `network`, and the input gradient of `sum(cotangent * logits)`."""
    inputs = to_torch_images(images).to(next(network.parameters()).dtype).requires_grad_()
    outputs = network(inputs)
    logits = getattr(outputs, "logits", outputs)
    (gradient,) = torch.autograd.grad(logits, inputs, torch.tensor(cotangent).to(inputs.dtype))
    return logits.detach().numpy(), gradient.permute(0, 2, 3, 1).numpy()


def compute_relative_errors(actual_pair, expected_pair):
    """Return max |actual - expected| / max |expected| for the logits and for the gradients.

    `actual_pair` and `expected_pair` are (logits, gradients) pairs.
    """
    entries = zip(("logits", "gradients"), actual_pair, expected_pair, strict=True)
    return {
        key: np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
        for key, actual, expected in entries
    }


def verify_architecture(name, image_size):
    """Return the errors of the translation of `name`, with the fast path enabled.

    The images and the batch size differ from those of jaxadv's built-in validation.
    """
    network, rng = create_random_network(name, image_size), np.random.default_rng(1)
    images = rng.random((3, image_size, image_size, 3), np.float32)
    cotangent = np.float32(rng.normal(size=(3, 10)))
    model = ja.as_model(network)
    _, export_seconds = measure_cpu_time(lambda: jax.eval_shape(ja.Model.__call__, model, images))

    def compute_jax_vjp(model, images):
        logits, vjp_fn = jax.vjp(ja.accelerate(model), images)
        return logits, vjp_fn(cotangent)[0]

    compiler_options = {"xla_backend_optimization_level": 0}
    actual = jax.jit(compute_jax_vjp, compiler_options=compiler_options)(model, images)
    expected = compute_torch_vjp(network, images, cotangent)
    # Compute errors per image: a ReLU input near zero can have different signs in JAX and PyTorch,
    # which changes the gradient of only that image.
    errors_by_image = [
        compute_relative_errors(*([array[index] for array in pair] for pair in (actual, expected)))
        for index in range(3)
    ]
    return {
        "route": describe_foreign_networks(model, images.shape[1:])[0],
        "errors": compute_relative_errors(actual, expected),
        "gradient_error_by_image": [errors["gradients"] for errors in errors_by_image],
        "pytorch_against_float64": compute_relative_errors(
            expected, compute_torch_vjp(copy.deepcopy(network).double(), images, cotangent)
        ),
        "seconds_to_export_and_check": export_seconds,
    }


def load_reference_pipeline(name):
    """Return two functions that compute the logits of model `name` with timm or transformers.

    The first takes a PIL image, and the second takes a batch of images in [0, 1].
    """
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return (
            lambda photo: network(transform(photo)[None]),
            lambda images: network(transform.transforms[-1](images)),
        )
    network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    mean, std = processor.image_mean, processor.image_std
    return (
        lambda photo: network(**processor(photo, return_tensors="pt")).logits,
        lambda images: network(processor.normalize(images, mean, std)).logits,
    )


@torch.no_grad()
def verify_pretrained_model(name, photos_directory, photo_count):
    """Verify `ja.evaluate` and `ja.attack_photos` on non-square photos with the model `name`.

    The reference predictions are computed with timm or transformers.
    """
    compute_photo_logits, compute_image_logits = load_reference_pipeline(name)

    def classify_files(paths):
        photos = (Image.open(path).convert("RGB") for path in paths)
        return np.array([int(compute_photo_logits(photo).argmax()) for photo in photos])

    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index:02}.png") for index in range(photo_count)]
        for index, source_path in enumerate(list_photos(photos_directory, photo_count)[0]):
            crop_box = (0, 0, 299, 250) if index % 2 else (0, 0, 262, 299)
            Image.open(source_path).convert("RGB").crop(crop_box).save(paths[index])
        labels, csv_path = classify_files(paths), Path(directory, "labels.csv")
        lines = (f"{path.name},{label}" for path, label in zip(paths, labels, strict=True))
        csv_path.write_text("\n".join(["file,label", *lines]))

        model = ja.load_model(name)
        report = ja.evaluate(model, ja.load_dataset(csv_path), ja.Linf(1 / 255), attack=ja.pgd(5))
        (run,) = report.runs
        adversarial_classes = compute_image_logits(to_torch_images(run.images)).argmax(1).numpy()

        output_directory = Path(directory, "out")
        selection = slice(1, 4, 2)  # two photos of equal size, so that the attack compiles once
        ja.attack_photos(paths[selection], {name: model}, output_directory, attack=ja.ddn(10))
        output_paths = [output_directory / path.name for path in paths[selection]]
        is_perturbed = [
            not np.array_equal(Image.open(path), Image.open(output_path))
            for path, output_path in zip(paths[selection], output_paths, strict=True)
        ]
        is_misclassified = classify_files(output_paths) != labels[selection]
        return {
            "route": describe_foreign_networks(model, model.input_shape)[0],
            "photos": photo_count,
            "same_clean_answers": np.sum(report.clean_prediction == labels),
            "successes": run.success.sum(),
            "confirmed": np.sum(run.success & (adversarial_classes != labels)),
            "saved_photo_successes": sum(is_perturbed),
            "saved_photos_confirmed": np.sum(is_misclassified & is_perturbed),
        }


def main():
    """Update the selected rows of torch_models.json."""
    image_sizes = DEVELOPMENT_ARCHITECTURES | HELD_OUT_ARCHITECTURES
    parser = create_parser(__doc__, "--photos")
    parser.add_argument("--limit", type=int, default=12, help="the photos per pretrained model")
    parser.add_argument("--rows", nargs="+", default=[*image_sizes, *PRETRAINED_MODELS])
    args = parser.parse_args()
    for name in args.rows:
        if name in image_sizes:
            is_held_out = name in HELD_OUT_ARCHITECTURES
            row = {"held_out": is_held_out, **verify_architecture(name, image_sizes[name])}
        else:
            row = verify_pretrained_model(name, args.photos, args.limit)
        save_row("torch_models", name, row, PACKAGES)
        jax.clear_caches()


if __name__ == "__main__":
    main()
