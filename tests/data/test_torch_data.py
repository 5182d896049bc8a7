"""Converting a PyTorch `Dataset` or `DataLoader` to a jaxadv `Dataset`."""

import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.data.torch_data import as_dataset
from jaxadv.models import checkpoint

torch = pytest.importorskip("torch")
torch_data = torch.utils.data
DataLoader = torch_data.DataLoader

PIXELS = np.random.default_rng(0).integers(0, 256, (11, 4, 6, 3), np.uint8)
LABELS = np.arange(11) % 3
TENSOR_DATASET = torch_data.TensorDataset(
    torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)
)


class IterableDictDataset(torch_data.IterableDataset):
    def __iter__(self):
        return ({"pixel_values": image, "labels": label} for image, label in TENSOR_DATASET)


def collate_to_dict(items):
    return {
        "image": torch.stack([image for image, _ in items]),
        "label": [int(label) for _, label in items],
    }


@pytest.mark.parametrize(
    ("source", "expected_indices"),
    [
        (TENSOR_DATASET, ...),
        (DataLoader(TENSOR_DATASET, 4, shuffle=True, drop_last=True), ...),
        (DataLoader(TENSOR_DATASET, 4, collate_fn=collate_to_dict), ...),
        (DataLoader(IterableDictDataset(), 4, drop_last=True), ...),
        (torch_data.Subset(TENSOR_DATASET, [7, 2, 3]), [7, 2, 3]),
        (
            DataLoader(TENSOR_DATASET, 2, sampler=torch_data.SubsetRandomSampler([9, 1, 5])),
            [1, 5, 9],
        ),
        (DataLoader(TENSOR_DATASET, batch_sampler=[[4, 0], [2]]), [0, 2, 4]),
    ],
)
def test_as_dataset_reads_each_item_once_in_order(source, expected_indices):
    rng_state = torch.get_rng_state()
    dataset = as_dataset(source)
    np.testing.assert_array_equal(dataset.images, PIXELS[expected_indices], strict=True)
    np.testing.assert_array_equal(dataset.labels, LABELS[expected_indices])
    assert torch.equal(rng_state, torch.get_rng_state())


def test_as_dataset_preserves_unquantized_floats():
    images = TENSOR_DATASET.tensors[0].clone()
    images[9] *= 0.3
    loader = DataLoader(torch_data.TensorDataset(images, TENSOR_DATASET.tensors[1]), 4)
    np.testing.assert_array_equal(as_dataset(loader).images, images.permute(0, 2, 3, 1))


def test_image_folder_metadata_is_preserved_and_invalid_data_is_rejected(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    transforms = torchvision.transforms
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (class_directory := tmp_path / "abc"[label]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(class_directory / f"{index:02}.png")

    def create_dataset(*pipeline):
        return torchvision.datasets.ImageFolder(tmp_path, transforms.Compose(pipeline))

    to_tensor, expected = transforms.ToTensor(), ja.load_dataset(tmp_path)[np.array([9, 0])]
    for pipeline in ([to_tensor], []):
        actual = as_dataset(torch_data.Subset(create_dataset(*pipeline), [9, 0]))
        assert (actual.files, actual.class_names) == (expected.files, expected.class_names)
        np.testing.assert_array_equal(actual.images, expected.images)

    torch.manual_seed(0)
    for source, message in [
        (create_dataset(transforms.RandomHorizontalFlip(), to_tensor), "random transforms"),
        (create_dataset(to_tensor, transforms.Normalize(0.5, 0.5)), "Pass unnormalized images"),
        (DataLoader([TENSOR_DATASET[0], (torch.zeros(3, 5, 5), 1)], 2), "different sizes"),
        (DataLoader(TENSOR_DATASET, sampler=[1, 1]), "repeats images"),
        (torch_data.TensorDataset(TENSOR_DATASET.tensors[0]), r"\(image, label\)"),
    ]:
        with pytest.raises(ja.InputError, match=message):
            ja.evaluate(lambda images: images.mean(axis=(1, 2)), source, ja.Linf(0.1))


def test_train_writes_equal_metadata_for_loader_and_arrays(tmp_path, monkeypatch):
    saved_metadata = []

    def record_metadata_and_interrupt(path, arrays, metadata):
        saved_metadata.append(metadata)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save_checkpoint", record_metadata_and_interrupt)
    monkeypatch.setattr("jaxadv.training.train._run_epoch", lambda trainer, state, *_: state)
    for source in (DataLoader(TENSOR_DATASET, 4, shuffle=True), ja.Dataset(PIXELS, LABELS)):
        with pytest.raises(KeyboardInterrupt):
            ja.train(source, tmp_path, ja.Recipe(batch_size=4, width=1))
    assert saved_metadata[0] == saved_metadata[1]
