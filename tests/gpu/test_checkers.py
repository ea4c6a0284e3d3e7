"""Generated code under other people's checkers: oclgrind for races and stray accesses, Chromium for WGSL's rules."""

import http.server
import json
import os
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import gpus
import pytest
from gpu.samples import SAMPLES

from chervil.devices.webgpu import driver as webgpu
from chervil.lower import lower

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent


def oclgrind_log(tool, folder, machine, fault=""):
    log = folder / "log"
    command = [tool("oclgrind"), "--data-races", "--uniform-writes", "--check-api", "--log", log]
    command += [sys.executable, HERE / "under_oclgrind.py", machine, fault]
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE.parent)}, capture_output=True, text=True)
    assert result.stdout == "checked\n", result.stderr
    return log.read_text()  # it exits with 0 whatever it finds


@pytest.mark.parametrize("machine", ["opencl", "opencl-card"])
def test_oclgrind_finds_nothing(tool, tmp_path, machine):
    assert oclgrind_log(tool, tmp_path, machine)[:3000] == ""


@pytest.mark.parametrize(("fault", "finding"), [("race", "data race"), ("stray", "Invalid read")])
def test_oclgrind_finds_a_planted_fault(tool, tmp_path, fault, finding):
    assert finding in oclgrind_log(tool, tmp_path, "opencl-card", fault)


PAGE = """<script type="module">
const errors = [];
try {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  for (const code of await (await fetch("shaders")).json()) {
    const {messages} = await device.createShaderModule({code}).getCompilationInfo();
    const found = messages.filter(x => x.type == "error");
    errors.push(found.map(x => `${x.message}: ${code.split("\\n")[x.lineNum - 1]}`).join());
  }
} catch (error) {
  errors.push(String(error));
}
fetch("errors", {method: "POST", body: JSON.stringify(errors)});
</script>"""


@contextmanager
def served(shaders):
    answers = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((json.dumps(shaders) if self.path == "/shaders" else PAGE).encode())

        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", answers
        finally:
            server.shutdown()


def test_chromium_accepts_the_shaders(tool, tmp_path):
    """It is stricter than wgpu about constants and barriers."""
    devices = [gpus.gpu_for(machine) for machine in ("webgpu", "browser")]
    shaders = [
        gpu.render(x) for gpu in devices for graph, _ in SAMPLES.values() for x in lower(graph, gpu.target).kernels
    ]
    planted = "@compute @workgroup_size(1) fn main() { let x = bitcast<f32>(0x7f800000u); }"
    flags = [
        "--headless",
        "--enable-unsafe-webgpu",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with served([*shaders, webgpu._COPY, planted]) as (address, answers):
        with subprocess.Popen([tool("chromium"), *flags, address], stderr=subprocess.DEVNULL) as browser:
            try:
                *errors, last = answers.get(timeout=120)
            finally:
                browser.terminate()
    assert errors == [""] * (len(shaders) + 1) and "inf" in last
