"""Loading published datasets from their official files and from a download."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import shutil
import socket
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.data import cifar, download


@pytest.fixture
def archive_path(small_cifar10, tmp_path):
    path = tmp_path / "site" / "cifar-10-binary.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as file:
        file.add(small_cifar10, small_cifar10.name)
    return path


@pytest.fixture
def archive_registrar(archive_path, tmp_path, monkeypatch):
    """A function that registers `archive_path`, served on a localhost port, as "cifar10"."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    content = archive_path.read_bytes()

    def register_archive(port):
        url = f"http://127.0.0.1:{port}/{archive_path.name}"
        source = download.Archive("cifar10", url, len(content), hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(download.ARCHIVES, "cifar10", source)

    return register_archive


@pytest.fixture
def http_server(archive_path, archive_registrar):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive_path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        archive_registrar(server.server_port)
        yield server
        server.shutdown()


def assert_datasets_equal(actual, expected):
    np.testing.assert_array_equal(actual.images, expected.images)
    np.testing.assert_array_equal(actual.labels, expected.labels)


def flip_bit(content):
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


def test_load_dataset_reads_cifar10_binary_format_in_order(small_cifar10, archive_path):
    training_set = ja.load_dataset(small_cifar10, "train")
    record = (small_cifar10 / "data_batch_2.bin").read_bytes()[3073:]
    assert training_set.images.shape == (80, 32, 32, 3)
    assert training_set.labels[17] == record[0]
    assert training_set.images[17, 2, 5, 1] == record[1 + 1024 + 2 * 32 + 5]
    for path in (small_cifar10.parent, archive_path, archive_path.parent):
        assert_datasets_equal(ja.load_dataset(path, "train"), training_set)


def test_load_dataset_unpickles_only_with_official_checksum(small_cifar10, tmp_path, monkeypatch):
    expected = ja.load_dataset(small_cifar10)
    rows = expected.images.transpose(0, 3, 1, 2).reshape(16, -1)
    content = pickle.dumps({"data": rows, "labels": expected.labels.tolist()}, protocol=2)
    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py" / "test_batch").write_bytes(content)
    with pytest.raises(ja.InputError, match="unsafe to unpickle"):
        ja.load_dataset(tmp_path)
    monkeypatch.setitem(cifar.PICKLE_MD5, "test_batch", hashlib.md5(content).hexdigest())
    assert_datasets_equal(ja.load_dataset(tmp_path), expected)


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[:-100], lambda _: b"", lambda _: b"<html>", flip_bit],
    ids=["truncated", "empty", "html", "bit-flip"],
)
def test_load_dataset_rejects_corrupt_archive(archive_path, corrupt_content):
    archive_path.write_bytes(corrupt_content(archive_path.read_bytes()))
    with pytest.raises(ja.InputError, match="not a valid tar archive"):
        ja.load_dataset(archive_path)


def test_load_dataset_rejects_oversized_archive(archive_path):
    with archive_path.open("r+b") as file:
        file.truncate(1 << 30)
    with pytest.raises(ja.InputError, match="exceeds the limit of 512 MB"):
        ja.load_dataset(archive_path)


def test_load_dataset_rejects_empty_directory_and_corrupt_batch(small_cifar10, tmp_path):
    with pytest.raises(ja.InputError, match="contains no images"):
        ja.load_dataset(tmp_path)
    with Path(shutil.copy(small_cifar10 / "test_batch.bin", tmp_path)).open("r+b") as file:
        for byte_count, message in [
            (4000, "is truncated or corrupt"),
            (1 << 28, "exceeds the limit of 192 MB"),
        ]:
            file.truncate(byte_count)
            with pytest.raises(ja.InputError, match=message):
                ja.load_dataset(tmp_path)


def test_download_is_cached_and_does_not_import_tensorflow(
    http_server, archive_path, small_cifar10, tmp_path
):
    assert_datasets_equal(ja.load_dataset("cifar10"), ja.load_dataset(small_cifar10))
    assert "tensorflow" not in sys.modules
    archive_path.unlink()
    assert_datasets_equal(
        ja.load_dataset("cifar10", "train"), ja.load_dataset(small_cifar10, "train")
    )

    (cached_path,) = (tmp_path / "tfds").rglob("*.gz")
    cached_path.write_bytes(flip_bit(cached_path.read_bytes()))
    with pytest.raises(ja.InputError, match=r"cached file .* is corrupt"):
        ja.load_dataset("cifar10")


def test_download_with_checksum_mismatch_is_not_cached(http_server, archive_path):
    content = archive_path.read_bytes()
    archive_path.write_text("<html>Please log in</html>")
    with pytest.raises(ja.InputError, match="NonMatchingChecksumError"):
        ja.load_dataset("cifar10")
    archive_path.write_bytes(content)
    assert len(ja.load_dataset("cifar10")) == 16


def test_download_connection_error_suggests_data_option(archive_registrar):
    # The socket is bound but does not listen, so connections to its port are refused.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        archive_registrar(bound_socket.getsockname()[1])
        with pytest.raises(ja.InputError, match="--data PATH"):
            ja.load_dataset("cifar10")


def test_archive_sizes_and_checksums_match_tfds():
    import tensorflow_datasets as tfds

    url_infos = tfds.download.checksums.get_all_url_infos()
    for archive in download.ARCHIVES.values():
        expected = url_infos[archive.url]
        assert (archive.size, archive.sha256) == (expected.size, expected.checksum)


def test_bundled_sample_is_prefix_of_cifar10_test_set(real_cifar10):
    assert np.bincount(real_cifar10.labels).tolist() == [1000] * 10
    assert_datasets_equal(ja.load_dataset("cifar10-sample"), real_cifar10[:20])


def test_load_dataset_reads_cifar100_fine_labels(tmp_path):
    records = np.random.default_rng(0).integers(0, 100, (7, 2 + 3072), np.uint8)
    (directory := tmp_path / "cifar-100-binary").mkdir()
    records.tofile(directory / "test.bin")
    (directory / "fine_label_names.txt").write_text("".join(f"name{n}\n" for n in range(100)))
    dataset = ja.load_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.labels, records[:, 1])
    np.testing.assert_array_equal(dataset.images[:, 0, 1, 2], records[:, 2 + 2048 + 1])
    assert (dataset.name, dataset.class_names[99]) == ("CIFAR-100 test", "name99")


def test_load_dataset_reads_mnist_by_name_and_by_path(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (5, 28, 28), np.uint8)
    for name, array in [("images-idx3", images), ("labels-idx1", np.arange(5, dtype=np.uint8))]:
        header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
        (tmp_path / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(
        download, "fetch_archive", lambda archive: tmp_path / archive.url.split("/")[-1]
    )
    for source in (tmp_path, "mnist", "Fashion_MNIST"):
        assert_datasets_equal(ja.load_dataset(source), ja.Dataset(images[..., None], np.arange(5)))
    assert ja.load_dataset("fashion-mnist").class_names[9] == "Ankle boot"

    images_path = tmp_path / "t10k-images-idx3-ubyte.gz"
    images_path.write_bytes(images_path.read_bytes()[:999])
    with pytest.raises(ja.InputError, match="not a valid uint8 IDX file"):
        ja.load_dataset(tmp_path)


def test_load_dataset_sorts_tfds_records_by_id(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter

    features = tfds.features.FeaturesDict(
        {
            "id": tfds.features.Text(),
            "image": tfds.features.Image(shape=(4, 4, 3)),
            "label": tfds.features.ClassLabel(names=["no", "yes"]),
        }
    )
    images = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    (directory := tmp_path / "custom" / "1.0.0").mkdir(parents=True)
    writer = ArrayRecordWriter(
        str(directory / "custom-test.array_record-00000-of-00001"), "group_size:1"
    )
    for index in (2, 0, 1):
        Image.fromarray(images[index]).save(buffer := io.BytesIO(), "png")
        example = {"id": f"test_{index}", "image": buffer.getvalue(), "label": index % 2}
        writer.write(features.serialize_example(example))
    writer.close()
    split_info = tfds.core.SplitInfo("test", shard_lengths=[3], num_bytes=1)
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=[split_info], check_data=False
    )

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for source in (directory, "tfds:custom"):
        assert_datasets_equal(ja.load_dataset(source), ja.Dataset(images, np.array([0, 1, 0])))
    assert ja.load_dataset(directory).class_names == ("no", "yes")
    with pytest.raises(ja.InputError, match="no train split"):
        ja.load_dataset(directory, "train")
