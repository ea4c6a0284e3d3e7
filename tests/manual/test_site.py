"""The manual builds, its links lead somewhere, and its lists are those of the code."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from manual.code_blocks import ROOT

import chervil

DOCS = ROOT / "docs"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A broken link or anchor, or a page that the navigation lacks, fails the build."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_site(site):
    api = (site / "reference/api.html").read_text("utf-8")
    assert {x for x in chervil.__all__ if f'id="chervil.{x}"' not in api} == {"Graph", "__version__"}
    assert "Open what" in api and "Open what" in chervil.load.__doc__

    for page in (*ROOT.glob("*.md"), ROOT / "examples/README.md", ROOT / "benchmarks/README.md"):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            target = (page.parent / path).resolve()
            assert target.exists(), f"{page} links to {path}"
            if anchor:
                built = (site / target.relative_to(DOCS)).with_suffix(".html")
                assert f'id="{anchor}"' in built.read_text("utf-8"), f"{page} links to {path}#{anchor}"


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\((\S+\.md)\)", (DOCS / "index.md").read_text("utf-8")))
    assert linked | {"index.md"} == {x.relative_to(DOCS).as_posix() for x in DOCS.rglob("*.md")}


def test_the_source_files_that_pages_name_exist():
    files = [x.as_posix() for folder in ("src", "tests", "benchmarks") for x in (ROOT / folder).rglob("*.*")]
    pages = [DOCS / "architecture.md", ROOT / "CONTRIBUTING.md", *DOCS.glob("internals/*.md")]
    named = {x for page in pages for x in re.findall(r"`([\w/-]+\.(?:py|ll|js|h))`", page.read_text("utf-8"))}
    assert named and not {name for name in named if not any(x.endswith(f"/{name}") for x in files)}


def test_the_environment_variables():
    sources = Path(chervil.__file__).parent.rglob("*.py")
    read = {x for path in sources for x in re.findall(r'(?:get\(|SWITCH = )"(CHERVIL_\w+)"', path.read_text("utf-8"))}
    assert read == set(re.findall(r"^\| `(CHERVIL_\w+)`", (DOCS / "reference/environment.md").read_text("utf-8"), re.M))


def test_the_counts_of_node_tests():
    lines = (ROOT / "tests/formats/expected_refusals.txt").read_text("utf-8").splitlines()
    refusals = Counter(device for line in lines if not line.startswith("#") for device in line.split()[1:])
    row = re.search(r"ONNX's node tests.*", (DOCS / "reference/devices.md").read_text("utf-8"))[0]
    total, *counts = (int(x.replace(",", "")) for x in re.findall(r"\d,\d+", row))
    devices = ("cpu", "cuda", "webgpu", "opencl", "xla", "web-wasm")
    assert counts == [total - refusals["all"] - refusals[x] for x in devices]
