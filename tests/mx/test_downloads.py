"""Nothing is fetched without a hash, or by plain HTTP. No test here opens a connection."""

import gzip
import io
import struct
from email.message import Message
from pathlib import Path
from urllib.request import HTTPHandler, HTTPSHandler
from urllib.response import addinfourl

import pytest

from refold import mx

ABC_SHA1 = "a9993e364706816aba3e25717850c26c9cd0d89d"
DOWNLOADS = [mx.gluon.utils.download, mx.test_utils.download]


@pytest.fixture(autouse=True)
def requested(tmp_path, monkeypatch):
    """Stands in for a server whose `/to-SCHEME` redirects to `/abc`, and lists the requests."""
    urls = []

    def answer(handler, request):
        urls.append(url := request.full_url)
        headers, (_, redirects, scheme) = Message(), url.partition("/to-")
        headers["Location"] = f"{scheme}://localhost/abc"
        response = addinfourl(io.BytesIO(b"abc"), headers, url, 302 if redirects else 200)
        response.msg = ""
        return response

    monkeypatch.setattr(HTTPHandler, "http_open", answer)
    monkeypatch.setattr(HTTPSHandler, "https_open", answer)
    monkeypatch.setenv("MXNET_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return urls


def test_a_download_is_checked_and_not_repeated(tmp_path):
    (source := tmp_path / "source").write_bytes(b"abc")
    download, target = mx.gluon.utils.download, tmp_path / "new" / "copy"
    with pytest.raises(UserWarning, match=ABC_SHA1):
        download(source.as_uri(), target, sha1_hash="0")
    assert not target.exists()
    assert download(source.as_uri(), target, sha1_hash=ABC_SHA1) == str(target)
    source.unlink()
    assert mx.gluon.utils.check_sha1(download(source.as_uri(), target), ABC_SHA1)
    with pytest.raises(mx.MXNetError, match="cannot download"):
        download(source.as_uri(), target, overwrite=True, sha1_hash=ABC_SHA1)


@pytest.mark.parametrize("download", DOWNLOADS)
def test_fetching_needs_a_hash_and_https_but_a_file_that_is_there_does_not(download, requested):
    with pytest.raises(mx.MXNetError, match="without a hash"):
        download("https://localhost/abc")
    with pytest.raises(mx.MXNetError, match="no https: address"):
        download("http://localhost/abc", sha1_hash=ABC_SHA1)
    assert not requested
    assert Path(download("https://localhost/abc", sha1_hash=ABC_SHA1)).read_bytes() == b"abc"
    assert download("http://localhost/abc") == "abc"
    assert requested == ["https://localhost/abc"]


def test_a_redirect_is_followed_only_to_https(requested):
    with pytest.raises(mx.MXNetError, match="redirects to http://localhost/abc"):
        mx.gluon.utils.download("https://localhost/to-http", sha1_hash=ABC_SHA1)
    mx.gluon.utils.download("https://localhost/to-https", sha1_hash=ABC_SHA1)
    assert all(url.startswith("https:") for url in requested)


@pytest.mark.parametrize("folder", [".", "home/datasets/mnist"])
def test_mnist_comes_from_local_files(folder, requested):
    with pytest.raises(mx.MXNetError, match=r"needs train-images-idx3-ubyte\.gz"):
        mx.test_utils.get_mnist()
    Path(folder).mkdir(parents=True, exist_ok=True)
    for stem in "train", "t10k":
        images = gzip.compress(struct.pack(">4IB", 0x803, 1, 1, 1, 255))
        Path(folder, f"{stem}-images-idx3-ubyte.gz").write_bytes(images)
        Path(folder, f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2IB", 0x801, 1, 7))
    found = mx.test_utils.get_mnist()
    assert (found["train_data"].tolist(), found["test_label"].tolist()) == ([[[[1]]]], [7])
    assert not requested
