"""Resizing and cropping on the host and on the device, compared with reference libraries."""

import itertools

import jax
import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.data.resize import compute_crop_fraction, create_crop_resize
from jaxadv.models.preprocessing import preprocess_with_pil

PHOTO_SIZES = [(45, 32), (23, 70), (32, 32), (19, 18), (131, 94)]


def generate_photo(size):
    return np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)


def create_identity_model(input_shape, crop):
    return ja.Model(lambda params, images: images, input_shape=input_shape, crop=crop)


@pytest.mark.parametrize(
    "crop",
    [
        ja.Crop("lanczos", 0.9, "squash"),
        ja.Crop("bicubic", 0.95, "border", (124, 116, 104)),
        ja.Crop("nearest", 0.875),
        ja.Crop("bicubic", 0.875, library="transformers"),
        ja.Crop("bilinear", 1, "squash", library="transformers"),
    ],
    ids=str,
)
def test_device_resize_equals_host_resize(crop):
    if crop.library == "transformers":
        pytest.importorskip("torch")
    model, apply_model = create_identity_model((32, 24, 3), crop), jax.jit(ja.Model.__call__)
    for size in PHOTO_SIZES:
        photo = generate_photo(size)
        canvas = np.pad(photo, ((0, 131 - size[0]), (0, 94 - size[1]), (0, 0)))
        photo_model = ja.for_photos(model, size, canvas=(131, 94))
        actual = apply_model(photo_model, canvas[None] / np.float32(255))
        expected = preprocess_with_pil(photo, model, "own")
        np.testing.assert_array_equal(np.round(actual[0] * 255), expected)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_crop_mode_matches_timm(mode):
    timm = pytest.importorskip("timm")
    for size, output_size, crop_fraction in itertools.product(
        PHOTO_SIZES, [(32, 32), (24, 40)], [1, 0.95, 0.875]
    ):
        options = {"crop_pct": crop_fraction, "crop_mode": mode, "mean": (0.2, 0.4, 0.6)}
        transform = timm.data.create_transform(
            (3, *output_size), interpolation="bicubic", normalize=False, **options
        )
        image = Image.fromarray(generate_photo(size))
        crop = ja.Crop("bicubic", crop_fraction, mode, (51, 102, 153))
        np.testing.assert_array_equal(
            create_crop_resize(size, output_size, crop).resize_image(image, 3),
            transform(image).permute(1, 2, 0),
        )


def test_compute_crop_fraction_yields_exact_resized_side():
    for output_side, resized_side in itertools.product((28, 224, 299), range(299, 600)):
        crop = ja.Crop(share=compute_crop_fraction(output_side, resized_side))
        resize = create_crop_resize((900, 900), (output_side, output_side), crop)
        assert resize.resized_size == (resized_side, resized_side)


def test_evaluate_applies_model_crop_unless_dataset_is_resized_to_input_shape(tmp_path):
    (tmp_path / "0").mkdir()
    image = Image.fromarray(generate_photo((8, 8)))
    image.save(tmp_path / "0" / "a.png")
    model = ja.as_model(lambda images: images.mean(axis=(1, 2)), input_shape=(8, 8, 3))
    model, file_dataset = model.replace(crop=ja.Crop("bicubic", 0.5)), ja.load_dataset(tmp_path)

    def resize_and_crop(source, side, resampling):
        box = [side // 2 - 4] * 2 + [side // 2 + 4] * 2
        return source.resize((side, side), resampling).crop(box)

    bilinear, bicubic = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
    for dataset, expected_pixels, expected_note in [
        (file_dataset, resize_and_crop(image, 16, bicubic), "shorter side of 16 (bicubic)"),
        (
            file_dataset.resized((8, 8, 3), ("bilinear", 0.8)),
            resize_and_crop(image, 10, bilinear),
            "shorter side of 10 (bilinear)",
        ),
        (
            file_dataset.resized((6, 6, 3)),
            resize_and_crop(image.resize((6, 6), bilinear), 16, bicubic),
            ", then resized",
        ),
    ]:
        report = ja.evaluate(model, dataset, ja.Linf(0), attack=ja.fgsm(), allow_chance=True)
        np.testing.assert_array_equal(np.round(report.examples[0] * 255), expected_pixels)
        assert expected_note in " ".join(report.about["notes"])
