"""Addresses on the Hugging Face Hub, against a stand-in on the loopback interface, and files that a model may lack."""

import errno
import hashlib
import json
import os
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub.constants
import numpy as np
import onnx
import pytest
from runtime.models import model, node
from systems import needs_links

import chervil

OLD, NEW = "a" * 40, "b" * 40
GRAPH = b"version 1.0;\ngraph g(x) -> (y) { x = external(shape = [2]); y = relu(x); }\n"
QUANT = b'"y": linear_quantize(min = 0.0, max = 1.0, bits = 1);\n'
PLAIN, QUANTIZED = [0.25, 5], [0, 1]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub = self.server
        if "/api/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(x), "oid": "0"} for name, x in hub.files[OLD].items()]
            return 200, {}, json.dumps(listing if "/tree/" in self.path else {"id": "o/r", "sha": OLD}).encode()
        revision, name = map(unquote, self.path.removeprefix("/o/r/resolve/").split("/", 1))
        if (commit := hub.refs.get(revision, revision)) not in hub.files:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if name in hub.failures:
            return hub.failures[name], {}, b""
        if (data := hub.files[commit].get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        hub.refs |= hub.pushed if self.command == "GET" else {}
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data

    def do_HEAD(self):
        status, headers, data = self.answer()
        self.send_response(status)
        for header in {**headers, "Content-Length": len(data)}.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository o/r. `pushed` holds refs that move as soon as a file has been downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refs, server.failures, server.pushed = {}, {"main": OLD}, {}, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        server.disconnect = lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run(address):
    return chervil.compile(address).run({"x": np.float32([0.25, 5])})["y"].tolist()


def adding(number):
    """The files of a model whose weight is external."""
    weights, proto = (
        np.float32([number]),
        model([node("Add", ["x", "w"], ["y"])], {"x": [2]}, {"y": [2]}, w=np.ones(1, "f")),
    )
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.bin")
    proto.graph.initializer[0].ClearField("raw_data")
    return {"onnx/m@1.onnx": proto.SerializeToString(), "onnx/w.bin": weights.tobytes()}


@pytest.mark.parametrize("revision", ["v1.0", NEW, "refs/pr/7", "refs%2Fpr%2F7", "feature%2Fx"])
def test_a_revision_pins_all_of_a_models_files(hub, revision):
    hub.files = {OLD: adding(1), NEW: adding(2)}
    hub.refs |= dict.fromkeys(["v1.0", "refs/pr/7", "feature/x"], NEW)
    for _ in ("online", "offline"):
        assert run(f"hf:o/r@{revision}/onnx/m@1.onnx") == [2.25, 7]
        assert run("hf:o/r/onnx/m@1.onnx") == [1.25, 6]
        hub.disconnect()


def test_a_branch_that_moves_does_not_mix_commits(hub):
    hub.files, hub.refs, hub.pushed = {OLD: adding(1), NEW: adding(2)}, {"dev": OLD}, {"dev": NEW}
    assert run("hf:o/r@dev/onnx/m@1.onnx") == [1.25, 6]
    assert hub.refs["dev"] == NEW


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(chervil.ModelError, match=r"cannot fetch hf:o/r@nope/m\.onnx: .*Revision Not Found"):
        chervil.compile("hf:o/r@nope/m.onnx")


@pytest.mark.parametrize("rest", ["o/r@/m", "o/r@v1", "o/r@refs/pr/1", "o/r@../m", "o/r@..%2Fx/m", "o@v1/r/m"])
def test_a_malformed_address_is_refused(hub, rest):
    with pytest.raises(chervil.ModelError, match="or hf:OWNER/REPO@REVISION/FILE, but got"):
        chervil.compile(f"hf:{rest}")


@pytest.mark.parametrize("status", [401, 403, 404])  # a bare 404 is a proxy's, and says nothing of the file
def test_a_failure_is_not_taken_for_a_missing_file(hub, status):
    hub.files, hub.failures = {OLD: {"graph.nnef": GRAPH, "graph.quant": QUANT}}, {"graph.quant": status}
    with pytest.raises(chervil.ModelError, match=r"cannot fetch hf:o/r@a+/graph\.quant"):
        run("hf:o/r/graph.nnef")
    hub.failures = {}
    assert run("hf:o/r/graph.nnef") == QUANTIZED


@pytest.mark.parametrize("filled_by", ["chervil", "snapshot_download"])
@pytest.mark.parametrize(("more", "expected"), [({}, PLAIN), ({"net/graph.quant": QUANT}, QUANTIZED)])
def test_a_complete_cache_works_offline(hub, filled_by, more, expected):
    hub.files = {OLD: {"net/graph.nnef": GRAPH, **more}}
    if filled_by == "chervil":
        assert run("hf:o/r/net/graph.nnef") == expected
    else:
        huggingface_hub.snapshot_download("o/r", endpoint=hub.url)
    hub.disconnect()
    assert run("hf:o/r/net/graph.nnef") == expected


@pytest.mark.parametrize("has_listing", [False, True])
def test_an_incomplete_cache_is_refused_offline(hub, has_listing):
    hub.files = {OLD: {"graph.nnef": GRAPH, "graph.quant": QUANT}}
    if has_listing:
        huggingface_hub.snapshot_download("o/r", endpoint=hub.url, allow_patterns="*.nnef")
    else:
        huggingface_hub.hf_hub_download("o/r", "graph.nnef")
    hub.disconnect()
    with pytest.raises(chervil.ModelError, match=r"(?s)graph\.quant.*local path"):
        run("hf:o/r/graph.nnef")


def test_a_failing_disk_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    def failing(path, lstat=os.lstat, **options):
        if str(path).endswith("graph.quant"):
            raise OSError(errno.EIO, "Input/output error")
        return lstat(path, **options)

    (tmp_path / "graph.nnef").write_bytes(GRAPH)
    assert run(tmp_path) == PLAIN
    monkeypatch.setattr(os, "lstat", failing)
    with pytest.raises(chervil.ModelError, match=r"graph\.quant': Input/output error"):
        run(tmp_path)


@needs_links
def test_a_broken_link_is_not_taken_for_a_missing_file(tmp_path):
    (folder := tmp_path / "net").mkdir()
    (folder / "graph.nnef").write_bytes(GRAPH)
    (folder / "graph.quant").symlink_to("gone")
    with tarfile.open(tmp_path / "net.tar", "w") as archive:
        archive.add(folder, "net")
    for path in (folder, tmp_path / "net.tar"):
        with pytest.raises(chervil.ModelError, match=r"graph\.quant'(: No such file| is not a regular file)"):
            run(path)
