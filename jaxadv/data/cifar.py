"""Read the official CIFAR-10 and CIFAR-100 files from an archive or a directory."""

import gzip
import hashlib
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from jaxtyping import UInt8

from jaxadv.data.dataset import Dataset
from jaxadv.errors import InputError

CLASS_NAMES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
BATCH_NAMES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
# The names of the official archives and of their extracted directories.
DOWNLOAD_NAMES = (
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
    "cifar-10-binary.tar.gz",
    "cifar-10-python.tar.gz",
    "cifar-100-binary",
    "cifar-100-binary.tar.gz",
)
# The MD5 checksums of the official pickle files. Other files are never unpickled, because
# unpickling can execute code.
PICKLE_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
}
FINE_LABELS_FILE = "fine_label_names.txt"
IMAGE_BYTES = 3 * 32 * 32
# The size limits in bytes. The largest official batch is 154 MB, and the largest decompressed
# archive is 186 MB.
MAX_BATCH_BYTES = 192 << 20
MAX_ARCHIVE_BYTES = 512 << 20


def is_cifar(path: Path) -> bool:
    """Return whether `path` is a file (assumed to be an archive) or a directory of CIFAR files."""
    markers = (
        *DOWNLOAD_NAMES, FINE_LABELS_FILE, "test_batch", "test_batch.bin", "data_batch_1.bin",
    )  # fmt: skip
    return path.is_file() or any((path / name).exists() for name in markers)


def read_cifar(path: Path, split: str) -> Dataset:
    """Read `split` from the archive or directory at `path`, in the original order."""
    if path.is_dir():
        path = next((path / name for name in DOWNLOAD_NAMES if (path / name).exists()), path)
    file_names = {
        name + suffix for name in (*BATCH_NAMES[split], split) for suffix in (".bin", "")
    } | {FINE_LABELS_FILE}
    files = _read_directory(path, file_names) if path.is_dir() else _read_archive(path, file_names)
    batch_names, class_names = BATCH_NAMES[split], CLASS_NAMES
    if FINE_LABELS_FILE in files:
        batch_names = [split]
        class_names = tuple(files[FINE_LABELS_FILE].decode(errors="replace").split())  # type: ignore[assignment]
    records = np.concatenate([_parse_batch(files, name, path) for name in batch_names])
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    labels = records[:, 0].astype(np.int32)
    return Dataset(
        np.ascontiguousarray(images), labels, class_names, f"CIFAR-{len(class_names)} {split}"
    )


def _read_directory(directory: Path, file_names: set[str]) -> dict[str, bytes]:
    paths = [path for name in file_names if (path := directory / name).is_file()]
    for path in paths:
        _validate_size(path, path.stat().st_size, MAX_BATCH_BYTES)
    return {path.name: path.read_bytes() for path in paths}


def _read_archive(path: Path, file_names: set[str]) -> dict[str, bytes]:
    """Read the members in `file_names` into memory, without extracting anything to disk."""
    files = {}
    _validate_size(path, path.stat().st_size, MAX_ARCHIVE_BYTES)
    try:
        # Set the compression format explicitly, because LZMA autodetection takes minutes to reject
        # a zero-filled file.
        with tarfile.open(path, "r:" if path.suffix.lower() == ".tar" else "r:gz") as archive:
            for member in archive:
                _validate_size(path, member.offset_data + member.size, MAX_ARCHIVE_BYTES)
                name = PurePosixPath(member.name).name
                if name in file_names and member.isfile() and (file := archive.extractfile(member)):
                    _validate_size(path / name, member.size, MAX_BATCH_BYTES)
                    files[name] = file.read()
            # gzip verifies its CRC only at the end of the stream, after the tar padding.
            archive.fileobj.read(1 << 20)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is not a valid tar archive ({error}); pass cifar-10-binary.tar.gz, "
            "cifar-10-python.tar.gz, or the directory extracted from either."
        ) from None
    return files


def _validate_size(path: Path, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise InputError(
            f"{path} exceeds the limit of {max_bytes >> 20} MB for CIFAR files, with at least "
            f"{byte_count:,} bytes; pass the official archive or directory."
        )


def _parse_batch(files: dict[str, bytes], name: str, path: Path) -> UInt8[np.ndarray, "n 3073"]:
    """Return the batch `name` as rows of one label byte followed by the pixels."""
    # CIFAR-100 records have two label bytes: coarse, then fine.
    label_bytes, class_count = (2, 100) if FINE_LABELS_FILE in files else (1, 10)
    if (content := files.get(f"{name}.bin")) is not None:
        buffer, record_bytes = np.frombuffer(content, np.uint8), label_bytes + IMAGE_BYTES
        if not buffer.size or buffer.size % record_bytes:
            raise InputError(
                f"{name}.bin in {path} is truncated or corrupt: it has {buffer.size:,} bytes, "
                f"expected a positive multiple of {record_bytes:,}; download it again."
            )
        if (max_label := buffer[label_bytes - 1 :: record_bytes].max()) >= class_count:
            raise InputError(
                f"{name}.bin in {path} is truncated or corrupt: it contains label {max_label}, "
                f"expected 0 to {class_count - 1}; download it again."
            )
        return buffer.reshape(-1, record_bytes)[:, label_bytes - 1 :]
    if name not in files or name not in PICKLE_MD5:
        raise InputError(
            f"{path} has no {name}.bin or {name}; pass the official CIFAR archive or directory. "
            "Extract any other archive first."
        )
    if hashlib.md5(files[name]).hexdigest() != PICKLE_MD5[name]:
        raise InputError(
            f"{name} in {path} does not match the official MD5 checksum, so it is unsafe to "
            "unpickle; download it again, or use the binary version."
        )
    batch = pickle.loads(files[name], encoding="latin1")
    return np.column_stack([np.uint8(batch["labels"]), batch["data"]])
