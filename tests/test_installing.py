"""An install hint is a command that works as it is printed. CI also runs one, in the environment of the built wheel."""

import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from chervil import installing


def test_it_names_this_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my projects/.venv/bin/python")
    words = shlex.split(installing.extra_command("llm"))
    assert words == ["/my projects/.venv/bin/python", "-m", "pip", "install", "chervil[llm]"]


def test_an_environment_without_pip_gets_uv(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: iter(()))
    assert shlex.split(installing.install_command("x")) == ["uv", "pip", "install", "--python", sys.executable, "x"]


def test_a_checkout_that_is_not_installed_is_named_by_its_path(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: iter(()))
    *_, flag, requirement = shlex.split(installing.extra_command("llm"))
    project = tomllib.loads(Path(requirement.removesuffix("[llm]"), "pyproject.toml").read_text())["project"]
    assert flag == "--editable" and "llm" in project["optional-dependencies"]


def test_a_hint_leaves_setuptools_importable():
    pytest.importorskip("setuptools")
    program = "from chervil.installing import install_command; install_command('x'); import setuptools"
    subprocess.run([sys.executable, "-c", program], check=True)
