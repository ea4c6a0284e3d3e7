"""The names of what Chervil lacks. Clients import them for annotations and `isinstance`, so only their use fails."""

from enum import IntEnum
from typing import Any, ClassVar, NoReturn

from chervil.compat.errors import Unsupported

_PLUGINS = "provider libraries are built against ONNX Runtime itself"


class _UnsupportedClass:
    _reason: ClassVar[str]

    def __init__(self, *_: Any, **__: Any) -> None:
        self._refuse()

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(f"{cls.__name__} is not supported: {cls._reason}")


class SparseTensor(_UnsupportedClass):
    _reason = "give dense arrays"
    sparse_coo_from_numpy = sparse_csr_from_numpy = vars(_UnsupportedClass)["_refuse"]


class LoraAdapter(_UnsupportedClass):
    _reason = "give an adapter's weights as inputs"


class AdapterFormat(_UnsupportedClass):
    _reason = "give an adapter's weights as inputs"
    read_adapter = vars(_UnsupportedClass)["_refuse"]


class ModelCompiler(_UnsupportedClass):
    _reason = "compiled models are cached, and `chervil.Engine.save` writes one to a file"


class OrtExternalInitializerInfo(ModelCompiler): ...


class OrtSyncStream(_UnsupportedClass):
    _reason = "every call waits for the card's streams"


class OrtEpAssignedSubgraph(_UnsupportedClass):
    _reason = "`chervil inspect` shows where each node runs"


class OrtEpAssignedNode(OrtEpAssignedSubgraph): ...


class OrtSparseFormat(IntEnum):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class OrtCompileApiFlags(IntEnum):
    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


def register_execution_provider_library(name: str, path: str, /) -> NoReturn:
    raise Unsupported(f"cannot load the provider {name!r} from {path!r}: {_PLUGINS}")


def unregister_execution_provider_library(name: str, /) -> NoReturn:
    raise Unsupported(f"no provider {name!r} is registered: {_PLUGINS}")
