"""Install commands for error messages, as this user must type them."""

import os
import shlex
import subprocess
import sys
from pathlib import Path


def _is_installed(distribution: str) -> bool:
    """Not `find_spec`: on Python 3.11, a search for pip's module makes a later `import setuptools` fail."""
    from importlib import metadata  # slow to import

    return any(metadata.distributions(name=distribution))


def install_command(*arguments: str) -> str:
    """It names this interpreter, since its environment may not be active. One that uv made has no pip."""
    pip = [sys.executable, "-m", "pip", "install"]
    uv = ["uv", "pip", "install", "--python", sys.executable]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([*(pip if _is_installed("pip") else uv), *arguments])


def extra_command(extra: str) -> str:
    """Chervil is in no package index, so its name resolves only where it is installed already."""
    if _is_installed("chervil"):
        return install_command(f"chervil[{extra}]")
    return install_command("--editable", f"{Path(__file__).parents[2]}[{extra}]")


def missing_extra(feature: str, extra: str, error: ImportError) -> str:
    return f"{feature} needs the extra {extra!r} ({error}); install it with: {extra_command(extra)}"
