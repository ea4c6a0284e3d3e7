"""ONNX Runtime's exception classes. What is raised belongs both to them and to Chervil's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from chervil.errors import ChervilError, DeviceError, InputError, ModelError, UnsupportedError


class Fail(ChervilError): ...


class InvalidArgument(ChervilError): ...


class InvalidGraph(ChervilError): ...


class RuntimeException(ChervilError): ...


class NoSuchFile(ModelError): ...


class InvalidProtobuf(ModelError): ...


class NotImplemented(UnsupportedError): ...


class EPFail(DeviceError): ...


class ModelLoadCanceled(ChervilError): ...


# Clients catch these, and Chervil has no cause to raise them.
class DeviceReset(ChervilError): ...


class EngineError(ChervilError): ...


class ModelLoaded(ChervilError): ...


class ModelRequiresCompilation(ChervilError): ...


class NoModel(ChervilError): ...


class NotFound(ChervilError): ...


class MissingInput(InputError, ValueError): ...


class InvalidInput(InvalidArgument, InputError): ...


class InvalidCall(InputError, RuntimeError):
    """ONNX Runtime reports a plain RuntimeError for faults in values, bindings and options."""


# For these, ONNX Runtime's class depends on the operator or on the check that fails, so each is all of them.
class InvalidModel(InvalidGraph, Fail, InvalidArgument, ModelError): ...


class Unsupported(NotImplemented, Fail, InvalidGraph): ...


class NodeFailed(Fail, RuntimeException, InvalidInput): ...


class RunFailed(Fail, RuntimeException, DeviceError): ...


class ProviderFailed(EPFail, RunFailed, RuntimeError):
    """A GPU refused a model or a run, and the session may not fall back to the CPU."""


def translated(error: ChervilError, input_error: type[ChervilError] = InvalidInput) -> ChervilError:
    if isinstance(error, InputError):
        return input_error(str(error))
    if isinstance(error, ModelError):
        return InvalidModel(str(error))
    return Unsupported(str(error)) if isinstance(error, UnsupportedError) else RunFailed(str(error))


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except (Fail, InvalidProtobuf):
        raise
    except ChervilError as error:
        raise translated(error) from None
