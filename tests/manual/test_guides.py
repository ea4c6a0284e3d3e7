"""The README and the guides, followed as they are written."""

import sys
from importlib.util import find_spec

import pytest
from huggingface_hub import hf_hub_download
from manual.code_blocks import ROOT, Block, Reader, blocks_of

ENCODER = "Xenova/all-MiniLM-L6-v2"
# The pages that are followed in one folder, and the model that they download.
TOURS = {
    "tutorial troubleshooting onnxruntime": ENCODER,
    "quantising": ENCODER,
    "pytorch deploying": "microsoft/resnet-50",
    "language-models": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.fixture
def follow(tmp_path, request, tool):
    if sys.platform == "win32":
        pytest.skip("the pages' commands are for a POSIX shell")
    tool("bash")
    for name in ("pyproject.toml", "README.md", "LICENSE", "src", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    return lambda blocks: Reader(tmp_path, lambda: request.getfixturevalue("page")).follow(blocks)


def expect_model(repository, lacking):
    try:
        hf_hub_download(repository, "config.json")
    except Exception as error:
        lacking(f"{repository} cannot be downloaded: {error}")


@pytest.mark.parametrize("guides", TOURS)
def test_guides(follow, guides, lacking, tool):
    expect_model(TOURS[guides], lacking)
    if "pytorch" in guides:
        tool("cc")
        if not find_spec("torch"):
            lacking("PyTorch is not installed")
    for guide in guides.split():
        follow(blocks_of(f"docs/guides/{guide}.md"))


def test_every_guide_is_followed():
    assert sorted(" ".join(TOURS).split()) == sorted(x.stem for x in ROOT.glob("docs/guides/*.md"))


def test_readme(follow, lacking):
    """.ci/run runs the two commands that make an environment. Here the first runs without that part."""
    expect_model(ENCODER, lacking)
    start, shown, tests, *rest = blocks_of("README.md")
    assert tests.code.endswith(".venv/bin/pytest -n 2\n")
    follow([Block("sh", start.code.rpartition(".venv/bin/")[2]), shown, *rest])


@pytest.mark.parametrize(
    "blocks",
    [
        [("sh", "false\ntrue\n")],
        [("sh", 'pip install -e ".[absent]"\n')],
        [("python", "x = 1\n"), ("python", "assert x == 2\n")],
        [("python", "print(12)\n"), ("text", "2...1\n")],
    ],
)
def test_a_wrong_page_fails(follow, blocks):
    with pytest.raises(AssertionError):
        follow(blocks)
