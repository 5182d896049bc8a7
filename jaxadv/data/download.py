"""Download official archives with tensorflow-datasets (TFDS), without TensorFlow."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from jaxadv.errors import InputError

CONNECT_TIMEOUT_SECONDS = 5


class Archive(NamedTuple):
    """The URL of a dataset file, with the size in bytes and the hash that TFDS records for it."""

    dataset: str
    url: str
    size: int
    sha256: str


ARCHIVES = {
    "cifar10": Archive(
        "cifar10",
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        170_052_171,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": Archive(
        "cifar100",
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        168_513_733,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "mnist/t10k-images-idx3-ubyte": Archive(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz",
        1_648_877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "mnist/t10k-labels-idx1-ubyte": Archive(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz",
        4_542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "mnist/train-images-idx3-ubyte": Archive(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz",
        9_912_422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "mnist/train-labels-idx1-ubyte": Archive(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz",
        28_881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "fashion-mnist/t10k-images-idx3-ubyte": Archive(
        "fashion_mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/t10k-images-idx3-ubyte.gz",
        4_422_102,
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    ),
    "fashion-mnist/t10k-labels-idx1-ubyte": Archive(
        "fashion_mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/t10k-labels-idx1-ubyte.gz",
        5_148,
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    "fashion-mnist/train-images-idx3-ubyte": Archive(
        "fashion_mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/train-images-idx3-ubyte.gz",
        26_421_880,
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    ),
    "fashion-mnist/train-labels-idx1-ubyte": Archive(
        "fashion_mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/train-labels-idx1-ubyte.gz",
        29_515,
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    ),
}


def get_cache_directory() -> Path:
    """Return the TFDS data directory."""
    return Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()


def fetch_archive(archive: Archive) -> Path:
    """Return the path of `archive` in the TFDS cache, downloading it on a cache miss."""
    directory = get_cache_directory() / "downloads"
    # Search the cache first, so that a cache hit needs neither the network nor the TFDS import.
    for path in [*directory.glob("*.gz"), *(directory / archive.dataset).glob("*.gz")]:
        if _has_valid_checksum(path, archive):
            return path
    path = _download_archive(archive, directory)
    if not _has_valid_checksum(path, archive):  # TFDS does not verify cached files
        raise InputError(
            f"The cached file {path} is corrupt: its SHA-256 is not {archive.sha256}; remove it "
            "and retry."
        )
    return path


def _has_valid_checksum(path: Path, archive: Archive) -> bool:
    if path.stat().st_size != archive.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == archive.sha256


def _download_archive(archive: Archive, directory: Path) -> Path:
    import requests
    from tensorflow_datasets.core import download
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

    filename = archive.url.rpartition("/")[2]
    url_info = download.checksums.UrlInfo(archive.size, archive.sha256, filename)
    try:
        # Fail fast without a network connection; TFDS would retry for minutes.
        requests.head(archive.url, timeout=CONNECT_TIMEOUT_SECONDS)
        manager = download.DownloadManager(
            download_dir=directory, dataset_name=archive.dataset, url_infos={archive.url: url_info}
        )
        return Path(manager.download(archive.url))
    except (requests.RequestException, download.DownloadError, NonMatchingChecksumError) as error:
        raise InputError(
            f"Could not download {archive.dataset} ({type(error).__name__}). Download "
            f"{archive.url} and any other files of the dataset manually, and pass their "
            "directory: --data PATH"
        ) from error
