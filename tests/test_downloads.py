"""Downloading, against a server on loopback."""

import gzip
import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

import hubnotes as hn
from hubnotes.data.download import Download, data_home
from hubnotes.data.public import load_glove

CONTENT = b"the whole file\n" * 1000


def md5(data):
    return f"md5:{hashlib.md5(data).hexdigest()}"


def archive(kind):
    """The bytes of an archive that holds `data.txt`, and the `Download` settings that go with it."""
    buffer = io.BytesIO()
    if kind == "txt":
        return CONTENT, {"checksum": md5(CONTENT)}
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as files:
            files.writestr("data.txt", CONTENT)
        return buffer.getvalue(), {"checksum": md5(CONTENT), "checked_member": "data.txt"}
    if kind == "gz":
        buffer.write(gzip.compress(CONTENT))
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as files:
            (entry := tarfile.TarInfo("data.txt")).size = len(CONTENT)
            files.addfile(entry, io.BytesIO(CONTENT))
    return buffer.getvalue(), {"checksum": md5(buffer.getvalue())}


@pytest.fixture(params=["txt", "gz", "tar.gz", "zip"])
def server(request):
    body, settings = archive(request.param)
    state = SimpleNamespace(body=body, whole=body, status=200, requests=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(403 if self.path == "/gone" else state.status)
            self.send_header("Content-Length", str(len(state.whole)))
            self.end_headers()
            self.wfile.write(state.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.download = Download(f"http://127.0.0.1:{http.server_port}/a", f"data.{request.param}", "set", **settings)
        yield state
        http.shutdown()


def test_a_file_is_downloaded_once(server):
    assert server.download.fetch("data.txt").read_bytes() == server.download.fetch("data.txt").read_bytes() == CONTENT
    assert server.requests == 1


@pytest.mark.parametrize(
    "damage", [lambda body: body[:40], lambda body: body[:40] + b"?" * 9 + body[49:]], ids=["cut", "corrupt"]
)
def test_a_bad_download_is_never_used(server, damage):
    server.body = damage(server.whole)
    with pytest.raises((ValueError, OSError), match="Try again"):
        server.download.fetch("data.txt")
    assert not (data_home() / "set/data.txt").exists()
    server.body = server.whole
    assert server.download.fetch("data.txt").read_bytes() == CONTENT


def test_offline_the_error_says_which_file_to_put_where_and_that_works(server):
    server.status = 503
    with pytest.raises(OSError, match=server.download.url) as caught:
        server.download.fetch("data.txt")
    place = data_home() / "set" / server.download.filename
    assert str(place) in str(caught.value)
    place.write_bytes(server.whole)
    assert server.download.fetch("data.txt").read_bytes() == CONTENT


def test_the_mirror_serves_when_the_publisher_refuses(server):
    mirrored = replace(server.download, url=server.download.url.replace("/a", "/gone"), mirror=server.download.url)
    assert mirrored.fetch("data.txt").read_bytes() == CONTENT and server.requests == 2


def test_an_archive_cannot_write_outside_its_folder():
    data_home().mkdir()
    with tarfile.open(data_home() / "a.tar.gz", "w:gz") as files:
        files.addfile(tarfile.TarInfo("../outside"))
    unpacked = Download("unused", "a.tar.gz", "", md5((data_home() / "a.tar.gz").read_bytes()))
    with pytest.raises(ValueError, match=r"unsafe to unpack.*outside"):
        unpacked.fetch("outside")
    assert not (data_home() / "outside").exists()


@pytest.mark.parametrize(
    ("name", "folder", "shape", "classes"),
    [
        ("mnist", "MNIST", (60_000, 28, 28, 1), 10),
        ("fashion_mnist", "FashionMNIST", (60_000, 28, 28, 1), 10),
        ("cifar10", "cifar-10-batches-bin", (50_000, 32, 32, 3), 10),
        ("20newsgroups", "20news", (11_068,), 20),
    ],
)
def test_the_public_data_sets(real_data, name, folder, shape, classes):
    real_data(folder)
    dataset = hn.load_dataset(name)
    assert dataset.items.shape == shape and len(np.unique(dataset.subclasses)) == classes


def test_glove_keeps_words_that_look_like_missing_values(real_data):
    real_data("glove/glove.6B.50d.txt")
    assert {"null", '"', "1"} <= set(load_glove(50, max_words=50_000).index)
