"""Writes an export into a folder, whole or not at all, and never over a file that is someone else's.

A hidden record in the folder holds the digest of each file that exports wrote there.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeAlias

from chervil.errors import InputError, ModelError, listed
from chervil.formats.files import Blob, Bytes, OpenFile, digest_of, write_atomically

RECORD = ".chervil-export.json"
_VERSION = 1
_FILE_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)

# The digest of each file of one export.
_Export: TypeAlias = dict[str, str]


def write_folder(folder: Path, files: Mapping[str, Bytes]) -> None:
    """An earlier export with a file of the same name goes as a whole, but for files that have changed. Others stay."""
    assert all(map(_FILE_NAME.fullmatch, files)), list(files)
    try:
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"cannot export into {str(folder)!r}: it is not a folder")
        earlier = _recorded(folder)
        kept = [export for export in earlier if not export.keys() & files.keys()]
        replaced = [export for export in earlier if export not in kept]
        ours = {name for export in replaced for name in export if _digest(folder / name) == export[name]}
        if foreign := [name for name in files if name not in ours and os.path.lexists(folder / name)]:
            names = listed(repr(name) + " (changed)" * any(name in export for export in replaced) for name in foreign)
            problem = f"it would overwrite {names}, which an export did not write as they are"
            raise InputError(f"cannot export into {str(folder)!r}: {problem}. Move them, or choose another folder")
        new = {name: digest_of(data) for name, data in files.items()}
        _exchange(folder, files, sorted(ours), during=[*earlier, new], after=[*kept, new])
    except OSError as error:
        raise InputError(f"cannot export into {str(folder)!r}: {error.strerror or error}") from None


def _exchange(
    folder: Path, files: Mapping[str, Bytes], old: list[str], during: list[_Export], after: list[_Export]
) -> None:
    """If the process is killed among the renames, the record owns both sets of files, so the next export mends it."""
    staging, record = folder / f".chervil-{os.urandom(8).hex()}.tmp", folder / RECORD
    with ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, missing)
        staging.mkdir()
        undo.callback(shutil.rmtree, staging, ignore_errors=True)
        for name, data in files.items():
            (staging / f"new-{name}").write_bytes(data)
        if record.exists():
            undo.callback(write_atomically, record, [record.read_bytes()])
        else:
            undo.callback(record.unlink, missing_ok=True)
        _record(record, during)
        moves = [(folder / name, staging / f"old-{name}") for name in old]
        for source, destination in moves + [(staging / f"new-{name}", folder / name) for name in files]:
            os.rename(source, destination)
            undo.callback(os.rename, destination, source)
        _record(record, after)
        undo.pop_all()
    shutil.rmtree(staging, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _record(path: Path, exports: list[_Export]) -> None:
    write_atomically(path, [json.dumps({"version": _VERSION, "exports": exports}, indent=1).encode()])


def _recorded(folder: Path) -> list[_Export]:
    if not os.path.lexists(path := folder / RECORD):
        return []
    with suppress(ModelError, ValueError, TypeError, LookupError, RecursionError):
        record = json.loads(bytes(Blob.of_file(OpenFile.open(path)).read()))
        exports = [{**export} for export in record["exports"]]
        if record["version"] == _VERSION and all(_FILE_NAME.fullmatch(name) for each in exports for name in each):
            return exports
    raise InputError(f"{str(path)!r} is damaged or from a later release. Move it, or choose another folder")


def _digest(path: Path) -> str | None:
    """None for anything but a plain file."""
    with suppress(ModelError):
        return None if path.is_symlink() else Blob.of_file(OpenFile.open(path)).digest
    return None
