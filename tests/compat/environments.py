import sysconfig
import venv
from pathlib import Path


def environment_without(folder, package):
    """The interpreter of a new environment, which has links to all of this one's other packages."""
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if package not in entry.name:
            Path(paths["purelib"], entry.name).symlink_to(entry)
    return str(Path(paths["scripts"], "python"))
