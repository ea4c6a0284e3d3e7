"""Files on the Hugging Face Hub, by an address such as hf:OWNER/REPO@REVISION/FILE."""

from __future__ import annotations

import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from chervil.errors import ModelError
from chervil.frozen import frozen

# As in the Hub's own hf:// paths, a revision's slashes are written %2F, except in the likes of refs/pr/1.
_ADDRESS = re.compile(r"hf:([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?+(?:/(.*))?")


class _NotOnHub(ModelError):
    """The Hub answered that the revision has no such file."""


@frozen
class HubFile:
    repository: str
    revision: str | None
    name: str

    @classmethod
    def at(cls, address: str, may_be_folder: bool = False) -> HubFile:
        """The name of a repository's top folder is empty."""
        if found := _ADDRESS.fullmatch(address.removesuffix("/") if may_be_folder else address):
            repository, revision, name = found[1], found[2] and unquote(found[2]), found[3] or ""
            parts = [repository, revision or "main", *([name] if name or not may_be_folder else [])]
            if not {"", ".", ".."} & {*"/".join(parts).split("/")}:
                return cls(repository, revision, name)
        file = "[/FILE]" if may_be_folder else "/FILE"
        raise ModelError(f"expected hf:OWNER/REPO{file} or hf:OWNER/REPO@REVISION{file}, but got {address!r}")

    def __str__(self) -> str:
        return f"hf:{self.repository}{f'@{self.revision}' if self.revision else ''}/{self.name}"

    def fetch(self) -> Path:
        """Into the Hub's cache, unless it is there."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repository, self.name, revision=self.revision))
        except Exception as error:  # the hub, its HTTP client and the disk share no narrower base
            # The local kind of this error means only that the Hub could not be asked.
            is_local = isinstance(error, errors.LocalEntryNotFoundError)
            kind = _NotOnHub if isinstance(error, errors.EntryNotFoundError) and not is_local else ModelError
            raise kind(f"cannot fetch {self}: {' '.join(str(error).split())}") from None

    def find(self) -> Path | None:
        """Like `fetch`, but None if the Hub has no such file, or had none when it could last be asked."""
        from huggingface_hub import try_to_load_from_cache

        try:
            return self.fetch()
        except _NotOnHub:
            return None
        except ModelError:
            known = try_to_load_from_cache(self.repository, self.name, revision=self.revision)
            if isinstance(known, str | None) and not self._is_unlisted():
                raise
            return None

    def listing(self, suffix: str) -> list[str]:
        """The names of all the repository's files. If the Hub cannot be asked, those in the cache with this suffix."""
        import huggingface_hub as hub

        try:
            return list(hub.HfApi().list_repo_files(self.repository, revision=self.revision))
        except Exception as error:  # as in `fetch`
            with suppress(Exception):
                top = Path(hub.snapshot_download(self.repository, revision=self.revision, local_files_only=True))
                if names := [x.relative_to(top).as_posix() for x in top.rglob(f"*{suffix}")]:
                    return names
            raise ModelError(f"cannot list hf:{self.repository}: {' '.join(str(error).split())}") from None

    def inside(self, name: str) -> HubFile:
        """Of a folder."""
        return replace(self, name=posixpath.join(self.name, name))

    def pinned(self, fetched: Path) -> HubFile:
        """At the commit that `fetch` took it from, after which the snapshot's folder is named."""
        return replace(self, revision=fetched.parents[self.name.count("/")].name)

    def beside(self, location: str) -> HubFile:
        return replace(self, name=posixpath.normpath(posixpath.join(posixpath.dirname(self.name), location)))

    def exists(self) -> bool:
        """Of a pinned file. If neither the Hub nor its cache can tell, that is an error."""
        import huggingface_hub as hub

        known = hub.try_to_load_from_cache(self.repository, self.name, revision=self.revision)
        if known is not None:  # a path, or the note of an earlier 404
            return isinstance(known, str)
        with suppress(Exception):  # only a whole download by a recent release of the library leaves a listing
            if all(x.path != self.name for x in hub.get_cached_repo_tree(self.repository, revision=self.revision)):
                return False
        try:
            self.fetch()
        except _NotOnHub:
            return False
        except ModelError as error:
            if self._is_unlisted():
                return False
            advice = "The file changes the results, if it exists. If it does not, give the model by its local path."
            raise ModelError(f"{error}\n{advice}") from None
        return True

    def _is_unlisted(self) -> bool:
        """A mirror's bare 404 proves nothing, but its listing does."""
        from huggingface_hub import HfApi

        with suppress(Exception):
            return self.name not in HfApi().list_repo_files(self.repository, revision=self.revision)
        return False
