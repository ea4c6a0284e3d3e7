"""What a .chv file's index holds, and whether its plans may run here."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chervil.devices.device import Device
from chervil.errors import ChervilError, DeviceError, InputError, UnsupportedError
from chervil.formats.chv import Archive, is_chv, write_chv
from chervil.formats.files import Blob
from chervil.ir.dtypes import Array
from chervil.runtime.cache.disk import compiler_identity
from chervil.runtime.cache.plan_store import PlanStore
from chervil.runtime.request.inputs import Sizes


def save(path: Path, store: PlanStore, options: Mapping[str, Any], warmed: Sequence[Sizes | None]) -> None:
    source, archive = store.compiler.source, store.archive
    destination = Path(os.path.realpath(path))
    if os.path.exists(destination) and not is_chv(destination):
        if not destination.is_file():
            raise InputError(f"cannot save to {str(path)!r}: it is a folder or a device, not a file")
        if any(blob.path and os.path.realpath(blob.path) == str(destination) for blob in source.blobs):
            raise InputError(f"cannot save to {str(path)!r}: that would replace the model's own file")
    blobs: dict[str, Blob | Array] = {blob.digest: blob for blob in source.blobs}
    records = dict(archive.index["records"]) if archive else {}
    if archive:
        blobs |= {digest: archive.blob(digest) for record in records.values() for digest in record.get("blobs", ())}
    for key, entry in list(store.entries.items()):
        records[key] = entry.record
        blobs |= entry.blobs
    index = {
        "source": source.to_json(),
        "options": options,
        "warmed": list(warmed),
        "compiler": compiler_identity(),
        "target": archive.index["target"] if archive else store.compiler.device.target.to_json(),
        "records": records,
    }
    try:
        write_chv(destination, index, blobs)
    except OSError as error:
        raise ChervilError(f"cannot save to {str(path)!r}: {error.strerror}") from None


def saved_target(archive: Archive) -> dict[str, Any] | None:
    """Only the release that wrote a target knows its fields."""
    return archive.index["target"] if archive.index["compiler"] == compiler_identity() else None


def fits(archive: Archive, device: Device, must: bool) -> bool:
    """Whether to use the file's plans. If they `must` serve, code for a lesser CPU will do, and else it is an error."""
    if (target := saved_target(archive)) is None:
        if must:
            problem = f"was compiled by {archive.index['compiler']}, but this is {compiler_identity()}"
            raise UnsupportedError(f"{archive.label} {problem}; load it with compile=True")
        return False
    if must and not device.target.can_run(target):
        problem = f"was compiled for {target['description']}, and cannot run on {device.target.description}"
        raise DeviceError(f"{archive.label} {problem}; load it with compile=True")
    return must or target == device.target.to_json()
