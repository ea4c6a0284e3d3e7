"""Opens a session's model, with the weights and the seed that its options give."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from chervil.compat import errors
from chervil.compat.environment import process
from chervil.compat.options import Config
from chervil.errors import ModelError
from chervil.formats.source import Source, beside, open_source

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def opened(model: object) -> Source:
    if not isinstance(model, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or bytes, but got {type(model).__name__}")
    try:
        return open_source(model)
    except ModelError as error:
        raise (errors.InvalidProtobuf if os.path.exists(model) else errors.NoSuchFile)(str(error)) from None


def configured(source: Source, config: Config) -> Source:
    if folder := config.entries.get(_WEIGHTS_FOLDER):
        source = replace(source, locate=partial(beside, Path(folder, "model.onnx").absolute()))
    if config.files:
        source = replace(source, external=source.external | config.files)
    if config.initializers:
        from chervil.compat.editing import with_initializers

        source = with_initializers(source, config.initializers, config.required_initializers)
    if process.seed is not None:
        from chervil.compat.editing import with_seed

        source = with_seed(source, process.seed)
    return source
