"""Test the download stage against a loopback server: caching, retries, checksums, credentials and built-in formats."""

import gzip
import hashlib
import http.server
import inspect
import io
import pickle
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pipeline
from pipeline.config.compose import ConfigRequest
from pipeline.data.readers import builtin_datasets
from pipeline.errors import DensesweepError, InputError
from pipeline.stages.download import download_data
from pipeline.stages.prepare import read_raw_dataset
from tests.support import run_cli

MNIST_ARRAYS = {
    "x_train": np.random.default_rng(0).integers(0, 256, (60, 28, 28), np.uint8),
    "y_train": np.arange(60, dtype=np.uint8) % 10,
    "x_test": np.random.default_rng(1).integers(0, 256, (20, 28, 28), np.uint8),
    "y_test": np.arange(20, dtype=np.uint8) % 10,
}


def download_files(*overrides):
    return download_data(ConfigRequest.from_overrides(list(overrides)).compose_config().data)


def read_cifar_archive(path, batch):
    """Write a CIFAR-10 archive whose six batches all equal `batch` to `path`, and return its `RawDataset`."""
    content = pickle.dumps(batch, protocol=4)
    with tarfile.open(path, "w:gz") as archive:
        for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return read_raw_dataset(download_files("data=cifar10", f"data.path={path}"))


@pytest.fixture
def no_retry_delay(monkeypatch):
    """Remove Pooch's sleep between download attempts."""
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def server(monkeypatch):
    """Serve MNIST_ARRAYS as the mirror, at any path. Each request consumes one of `faults`: truncated or corrupt."""
    buffer = io.BytesIO()
    np.savez(buffer, **MNIST_ARRAYS)
    content = buffer.getvalue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            fault = server.faults.pop(0) if server.faults else None
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"truncated": content[:1000], "corrupt": content[::-1], None: content}[fault])

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.request_count, server.faults, server.sha256 = 0, [], hashlib.sha256(content).hexdigest()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("DENSESWEEP_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setitem(builtin_datasets.FILE_CHECKSUMS, "mnist", {"mnist.npz": server.sha256})
    yield server
    server.shutdown()
    server.server_close()


def test_concurrent_calls_download_once(server):
    data_config = ConfigRequest.from_overrides(["data=mnist"]).compose_config().data
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(download_data, [data_config] * 4))
    assert server.request_count == 1
    assert all(np.array_equal(read_raw_dataset(files).x[:60], MNIST_ARRAYS["x_train"]) for files in results)


def test_truncated_download_is_retried_and_corrupt_cache_is_replaced(server, no_retry_delay):
    server.faults = ["truncated"]
    (path,) = download_files("data=mnist").paths
    path.write_bytes(b"corrupt")
    assert download_files("data=mnist").data_config.sha256 == server.sha256
    assert server.request_count == 3


def test_corrupt_download_is_discarded(server, cache_directory, no_retry_delay):
    server.faults = ["corrupt"] * 3
    with pytest.raises(DensesweepError, match="discarded"):
        download_files("data=mnist")
    assert not list(cache_directory.rglob("*.npz"))


def test_connection_error_suggests_local_copy(monkeypatch, no_retry_delay):
    with socket.socket() as bound_socket:  # bound but not listening, so it refuses connections
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DENSESWEEP_MIRROR", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        with pytest.raises(InputError, match=r"data\.path=PATH.*x_train"):
            download_files("data=cifar10")


def test_url_requires_checksum_and_credentials_are_redacted(server):
    path_override = f"data.path=http://me:hunter2@127.0.0.1:{server.server_port}/custom.npz?token=hunter2"
    with pytest.raises(InputError, match=r"data\.sha256"):
        download_files("data=npz", path_override)
    files = download_files("data=npz", path_override, f"data.sha256={server.sha256}")
    assert len(read_raw_dataset(files).x) == 80
    assert "hunter2" not in files.data_config.model_dump_json()


@pytest.mark.slow
def test_sweep_on_url_stores_no_credentials(server, store, stub_trainer):
    url = f"http://127.0.0.1:{server.server_port}/custom.npz?token=hunter2"
    data_overrides = ["data=npz", f"data.path={url}", f"data.sha256={server.sha256}"]
    run_overrides = ["launcher=inline", f"store.dir={store}"]
    pipeline.sweep(*data_overrides, "sweep.trials=3", "model.width=8", "train.stop_epoch=2", *run_overrides, quiet=True)
    assert pipeline.confirm("best", *run_overrides, top=1, repeats=2, quiet=True).confirmation
    assert not [path for path in store.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_urls_and_checksums_match_keras():
    from keras.src.datasets import cifar10, fashion_mnist, mnist

    for name, module in {"mnist": mnist, "fashion_mnist": fashion_mnist, "cifar10": cifar10}.items():
        source_code = inspect.getsource(module)
        assert builtin_datasets.DOWNLOAD_BASE_URL in source_code
        for filename, sha256 in builtin_datasets.FILE_CHECKSUMS[name].items():
            assert filename in source_code
            assert sha256 in source_code


@pytest.mark.parametrize("is_compressed", [True, False])
def test_official_idx_files_are_read(tmp_path, is_compressed):
    for filename, array in zip(builtin_datasets.FILE_CHECKSUMS["fashion_mnist"], MNIST_ARRAYS.values(), strict=True):
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        if is_compressed:
            (tmp_path / filename).write_bytes(gzip.compress(content))
        else:
            (tmp_path / filename.removesuffix(".gz")).write_bytes(content)
    raw_dataset = read_raw_dataset(download_files("data=fashion_mnist", f"data.path={tmp_path}"))
    assert np.array_equal(raw_dataset.x[raw_dataset.test_mask], MNIST_ARRAYS["x_test"])
    assert raw_dataset.label_names[9] == "Ankle boot"


def test_official_cifar_archive_is_read_as_channels_last(tmp_path):
    color_planes = np.repeat(np.array([[10, 20, 30]], np.uint8), 1024, axis=1)
    raw_dataset = read_cifar_archive(tmp_path / "cifar.tar.gz", {b"data": color_planes, b"labels": [3]})
    assert raw_dataset.x.shape == (6, 32, 32, 3)
    assert raw_dataset.x[0, 5, 7].tolist() == [10, 20, 30]


def test_cifar_batch_with_non_array_object_is_rejected(tmp_path):
    with pytest.raises(InputError, match="only arrays"):
        read_cifar_archive(tmp_path / "cifar.tar.gz", {b"data": range(3)})


def test_path_with_bundled_dataset_is_rejected():
    with pytest.raises(InputError, match="data=table"):
        download_files("data.path=sales.csv")


@pytest.mark.slow
def test_clean_keeps_prepared_data_if_download_is_not_cached(server, store, tmp_path, cache_directory, stub_trainer):
    url = f"http://127.0.0.1:{server.server_port}/custom.npz"
    data_overrides = ["data=npz", f"data.path={url}", f"data.sha256={server.sha256}"]
    pipeline.train(*data_overrides, "train.stop_epoch=1", "launcher=inline", f"store.dir={store}", quiet=True)
    (cached_path,) = cache_directory.rglob("custom.npz")
    cached_path.rename(tmp_path / "moved")
    assert "custom.npz is missing" in run_cli("clean", store=store).stdout
    assert list(store.glob("data/*/"))
    (tmp_path / "moved").rename(cached_path)
    run_cli("clean", store=store)
    assert not list(store.glob("data/*/"))
    assert server.request_count == 1
