"""Sources and downloads over HTTP, from real servers on loopback."""

import base64
import http.server
import io
import re
import threading
import traceback
import zipfile
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import load_in_source_order

import bochner
from bochner import BochnerError
from bochner.datasets import fetch

SECRET = "dummysecret"


class FileHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers))
        path = server.directory / urlsplit(self.path).path.lstrip("/")
        status = server.statuses.pop(0) if server.statuses else 200 if path.is_file() else 404
        content = path.read_bytes() if status == 200 else b""
        if content and server.has_ranges and (span := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, content = 206, content[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        if server.has_length:
            self.send_header("Content-Length", len(content))
        if status == 429:
            self.send_header("Retry-After", 30)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.directory, server.requests, server.statuses = tmp_path, [], []
        server.has_ranges = server.has_length = True
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("capabilities", ["ranges", "length", "neither"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.zip", "a.parquet", "a.npz"])
def test_any_server_and_query_string_give_the_same_rows(name, capabilities, server, tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.http.DEFAULT_BLOCK_SIZE", 1000)
    server.has_ranges, server.has_length = capabilities == "ranges", capabilities != "neither"
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (500, 2)), columns=["a", "b"])
    if name == "a.npz":
        np.savez(tmp_path / name, X=frame, unrelated=np.ones((3, 3)))
    else:
        (frame.to_parquet if name == "a.parquet" else frame.to_csv)(tmp_path / name, index=False)
    url = f"http://user:{SECRET}@{server.address}/{name}?token={SECRET}&as=x.h5" + "#X" * (name == "a.npz")
    dataset = bochner.ingest(url, tmp_path / "store")
    assert load_in_source_order(dataset.all)[0].tolist() == frame.to_numpy().tolist()
    assert SECRET not in (tmp_path / "store/zarr.json").read_text()
    if server.has_length:  # otherwise the size is also requested with GET
        download_count = sum(method == "GET" and not headers["Range"] for method, _, headers in server.requests)
        assert download_count == (not server.has_ranges)


def test_a_zarr_array_is_read_over_http(server, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.eye(4), chunks=(2, 4))
    dataset = bochner.ingest(f"http://{server.address}/a.zarr", tmp_path / "store")
    assert load_in_source_order(dataset.all)[0].tolist() == np.eye(4).tolist()


@pytest.mark.parametrize(
    ("name", "statuses", "message"),
    [
        ("absent.csv", [], "no file at http://127"),
        ("bad.csv", [403] * 9, "answered 403 Forbidden"),
        ("bad.csv", [], "bad.csv, line 4"),
        ("bad.npz", [], "bad.npz is damaged"),
        ("bad.npz", [200] * 2 + [500] * 99, "bad.npz"),
        ("two.zip", [], "Name one"),
    ],
)
def test_errors_name_the_cause_and_no_credentials(name, statuses, message, server, tmp_path):
    for path in (tmp_path / "bad.csv", tmp_path / "bad.npz"):
        path.write_text("a,b\n1,2\n3,4\n5\n6,7\n")
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("a.csv", "1"), archive.writestr("b.csv", "2")
    server.statuses = list(statuses)
    url = f"http://user:{SECRET}@{server.address}/{name}?token={SECRET}"
    with pytest.raises((BochnerError, FileNotFoundError), match=message) as raised:
        bochner.ingest(url, tmp_path / "store")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_credentials_in_an_s3_url_are_refused_unprinted(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server.address}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(BochnerError, match="credentials") as raised:
        bochner.ingest(f"s3://key:{SECRET}@bucket/a.csv", tmp_path / "store")
    assert SECRET not in str(raised.value)


@pytest.fixture
def delays(server, tmp_path, monkeypatch):
    """Serve an archive for `fetch`, and record its delays instead of waiting."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("SUSY.csv.gz", "generated")
    (tmp_path / "279").mkdir()
    (tmp_path / "279/susy.zip").write_bytes(buffer.getvalue())
    monkeypatch.setattr(fetch, "sleep", (recorded := []).append)
    return recorded


def test_fetch_backs_off_while_the_server_is_unavailable(server, delays, tmp_path):
    server.statuses = [503, 502, 429, 503]
    fetch.download_archive("susy", tmp_path / "downloads", f"http://{server.address}")
    assert (tmp_path / "downloads/susy.zip").read_bytes() == (tmp_path / "279/susy.zip").read_bytes()
    assert delays == [1, 2, 30, 8]
    server.statuses = [503] * 5
    with pytest.raises(BochnerError, match="503"):
        fetch.download_archive("susy", tmp_path / "other", f"http://{server.address}")


def test_fetch_honors_the_proxy_variables(server, delays, tmp_path, monkeypatch):
    """The server is also the proxy. A request to a proxy has an absolute URL."""
    monkeypatch.setenv("http_proxy", f"http://user:{SECRET}@{server.address}")
    fetch.download_archive("susy", tmp_path / "proxied", f"http://{server.address}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    fetch.download_archive("susy", tmp_path / "direct", f"http://{server.address}")
    authorization = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
    assert [(path, headers["Proxy-Authorization"]) for _, path, headers in server.requests] == [
        (f"http://{server.address}/279/susy.zip", authorization),
        ("/279/susy.zip", None),
    ]
