"""Read the official IDX files of MNIST and Fashion-MNIST, with or without gzip compression."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from jaxadv.data.dataset import Dataset
from jaxadv.errors import InputError

FASHION_CLASS_NAMES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
    "Ankle boot",
)  # fmt: skip
# The size limit in bytes; the largest official file is 47 MB.
MAX_BYTES = 1 << 30


def get_file_names(split: str) -> tuple[str, str]:
    """Return the names of the image file and the label file of `split`."""
    prefix = "train" if split == "train" else "t10k"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def find_files(directory: Path, split: str) -> list[Path]:
    """Return the image and label paths of `split` in `directory` or its "raw" subdirectory.

    Return an empty list if the files are not found.
    """
    for parent in (directory, directory / "raw"):
        for extension in ("", ".gz"):
            paths = [parent / (name + extension) for name in get_file_names(split)]
            if all(path.is_file() for path in paths):
                return paths
    return []


def read_mnist(paths: list[Path], name: str) -> Dataset:
    """Read the image file `paths[0]` and the label file `paths[1]`, in the original order."""
    images, labels = _read_idx(paths[0], 3), _read_idx(paths[1], 1)
    if len(images) != len(labels):
        raise InputError(
            f"{paths[0]} and {paths[1]} differ in length ({len(images)} images, {len(labels)} "
            "labels); download them again."
        )
    class_names = FASHION_CLASS_NAMES if name.startswith("fashion-mnist") else None
    return Dataset(images[..., None], labels.astype(np.int32), class_names, name)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = np.frombuffer(file.read(4 + 4 * ndim), ">u4").tolist()
            if magic != 0x800 + ndim or len(shape) != ndim or math.prod(shape) > MAX_BYTES:
                raise ValueError(f"its header has magic number {magic:#x} and shape {shape}")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a valid uint8 IDX file ({error}); download it again."
        ) from None
