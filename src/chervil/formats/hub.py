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
_ADDRESS = re.compile(r"hf:([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?+/(.+)")


class _NotOnHub(ModelError):
    """The Hub answered that the revision has no such file."""


@frozen
class HubFile:
    repository: str
    revision: str | None
    name: str

    @classmethod
    def at(cls, address: str) -> HubFile:
        found = _ADDRESS.fullmatch(address)
        if not found or {"", ".", ".."} & {*f"{found[1]}/{unquote(found[2] or 'main')}/{found[3]}".split("/")}:
            raise ModelError(f"expected hf:OWNER/REPO/FILE or hf:OWNER/REPO@REVISION/FILE, but got {address!r}")
        return cls(found[1], found[2] and unquote(found[2]), found[3])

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
            advice = "The file changes the results, if it exists. If it does not, give the model by its local path."
            raise ModelError(f"{error}\n{advice}") from None
        return True
