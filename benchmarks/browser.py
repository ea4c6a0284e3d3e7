"""A page in headless Chromium that runs what Python sends it. It is served on loopback, and kept off the network."""

import base64
import http.server
import json
import os
import queue
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import numpy as np

_FLAGS = (
    *("--headless", "--disable-gpu", "--no-first-run", "--disable-quic", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".html": "text/html"}
_TYPES |= {".wasm": "application/wasm"}
# Typed arrays cross as {array: the name of their type, base64}.
_PAGE = b"""<!doctype html><link rel="icon" href="data:,"><body><script type="module">
const revive = (_, x) => x?.base64 === undefined ? x
  : new globalThis[x.array](Uint8Array.from(atob(x.base64), (c) => c.charCodeAt(0)).buffer);
const bytesOf = (x) => new Uint8Array(x.buffer, x.byteOffset, x.byteLength);
const encode = (x) => btoa(Array.from(bytesOf(x), (c) => String.fromCharCode(c)).join(""));
const replace = (_, x) => ArrayBuffer.isView(x) ? { array: x.constructor.name, base64: encode(x) } : x;
for (let answer = null; ; ) {
  const response = await fetch("next", { method: "POST", body: JSON.stringify(answer, replace) });
  const [source, ...operands] = JSON.parse(await response.text(), revive);
  try {
    answer = { value: (await eval(source)(...operands)) ?? null };
  } catch (error) {
    answer = { error: String(error) };
  }
}
</script>"""


class PageError(Exception):
    """What a function threw in the page."""


class Page:
    def __init__(self):
        self.files = {"/page.html": _PAGE}
        self.requested = []
        self.jobs, self.answers = queue.Queue(), queue.Queue()

    def serve(self, files):
        """The path of a new folder with these files."""
        folder = f"/{os.urandom(4).hex()}/"
        self.files |= {folder + name: data for name, data in files.items()}
        return folder

    def call(self, function, *operands, timeout=300):
        """The result of a JavaScript function. Arrays go as flat typed arrays, and come back so."""
        self.jobs.put(json.dumps([function, *operands], default=_encoded).encode())
        answer = json.loads(self.answers.get(timeout=timeout), object_hook=_decoded)
        if "error" in answer:
            raise PageError(answer["error"])
        return answer["value"]


def _encoded(array):
    name = "Uint8" if array.dtype == bool else array.dtype.name.capitalize()
    return {
        "array": f"{'Big' * name.endswith('nt64')}{name}Array",
        "base64": base64.b64encode(array.tobytes()).decode(),
    }


def _decoded(item):
    if "base64" not in item:
        return item
    return np.frombuffer(base64.b64decode(item["base64"]), item["array"].removeprefix("Big")[:-5].lower())


def _handler(page, isolated):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page.requested.append(path := urlsplit(self.path).path)
            self._send(page.files.get(path), _TYPES.get(PurePosixPath(path).suffix, "application/octet-stream"))

        def do_POST(self):
            page.answers.put(self.rfile.read(int(self.headers["Content-Length"])))
            self._send(page.jobs.get(), "application/json")

        def _send(self, data, kind):
            with suppress(ConnectionError):
                self.send_response(404 if data is None else 200)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(data or b"")))
                if isolated:
                    self.send_header("Cross-Origin-Opener-Policy", "same-origin")
                    self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
                self.end_headers()
                self.wfile.write(data or b"")

        def log_message(self, *_):
            pass

    return Handler


@contextmanager
def open_page(program="chromium", flags=("--enable-unsafe-webgpu",), isolated=False):
    """A page that is cross-origin isolated can share memory between threads."""
    page = Page()
    flags = [*_FLAGS, *flags, *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _handler(page, isolated)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/page.html"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
            command = [program, *flags, f"--user-data-dir={profile}", address]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
                try:
                    page.answers.get(timeout=120)  # it asks for its first job
                    yield page
                finally:
                    browser.terminate()
                    page.jobs.put(None)
                    server.shutdown()
