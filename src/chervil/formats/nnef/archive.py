"""A model's folder inside a tar archive. Nothing is unpacked to disk."""

import gzip
import io
import posixpath
import tarfile
import zlib

from chervil.errors import ModelError
from chervil.formats.building.messages import blaming


class TarArchive:
    """Names are relative to graph.nnef, which may lie in a folder."""

    def __init__(self, data: memoryview, label: str) -> None:
        with blaming(label):
            self._files = _files_of(data)
            graphs = sorted((name for name in self._files if posixpath.basename(name) == "graph.nnef"), key=len)
            if not graphs:
                raise ModelError("this tar archive holds no graph.nnef; if it holds another kind of model, unpack it")
            self._folder = posixpath.dirname(graphs[0])
            if others := [name for name in graphs if self._folder and not name.startswith(f"{self._folder}/")]:
                raise ModelError(f"this archive holds several models, such as {graphs[0]!r} and {others[0]!r}")

    def __contains__(self, name: str) -> bool:
        return self._path(name) in self._files

    def read(self, name: str) -> memoryview:
        if name not in self:
            raise ModelError(f"the archive lacks the file {name!r}")
        if (data := self._files[self._path(name)]) is None:
            raise ModelError(f"{name!r} is not a regular file in the archive; pack it with `tar --dereference`")
        return data

    def _path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder, name))


def _files_of(data: memoryview) -> dict[str, memoryview | None]:
    """A symbolic link has no contents, but it is listed, so that it is not taken for an absent file."""
    try:
        is_compressed = bytes(data[:2]) == b"\x1f\x8b"
        whole = gzip.decompress(data) if is_compressed else bytes(data)  # all of it, to verify its checksum
        with tarfile.open(fileobj=io.BytesIO(whole), mode="r:") as archive:
            files = {x.name: archive.extractfile(x) if x.isfile() or x.islnk() else None for x in archive}
            return {posixpath.normpath(name): memoryview(x.read()) if x else None for name, x in files.items()}
    except (tarfile.TarError, zlib.error, OSError, EOFError, KeyError) as error:
        raise ModelError(f"the archive is damaged or cut short ({error})") from None
