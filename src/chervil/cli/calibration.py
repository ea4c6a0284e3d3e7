"""The feeds that --calibration names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chervil.cli.feeds import FeedOptions, make_feed
from chervil.cli.images import ImageOptions
from chervil.errors import InputError, listed
from chervil.formats.source import open_source


def calibration_feeds(model: str, paths: Sequence[str], image: ImageOptions) -> list[dict[str, Any]]:
    """One for each file, and for each file that lies directly in a folder."""
    parsed = open_source(model).model()
    feeds = []
    for file in (file for path in paths for file in _files(Path(os.path.expanduser(path)))):
        if not file.exists():
            raise InputError(f"--calibration: there is no file or folder {str(file)!r}")
        options = FeedOptions([os.path.join(".", file)], (), image, may_resize=True)
        feed = make_feed(parsed.inputs, parsed.optional_inputs, options)
        if missing := [name for name in feed.filled if feed.infos[name].kind != "optional"]:
            raise InputError(f"--calibration: {file} lacks the input {listed(map(repr, missing))}")
        feeds.append(feed.arrays)
    return feeds


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(x for x in path.iterdir() if not x.is_dir() and not x.name.startswith(".")):
        return files
    raise InputError(f"--calibration: the folder {str(path)!r} holds no files")
