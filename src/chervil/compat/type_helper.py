"""TypeHelper: between the types of a session's ports, and those of NumPy, PyTorch and ONNX."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from chervil.compat import elements
from chervil.compat.interface import NodeArg
from chervil.compat.session import InferenceSession

_T = TypeVar("_T")


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in elements.NUMBERS:
            raise ValueError(f"{ort_type!r} is not the type of a tensor")
        return elements.NUMBERS[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _numpy_type(elements.name_of(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(elements.name_of(TypeHelper.ort_type_to_onnx_type(ort_type)))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return _numpy_type(str(torch_type).removeprefix("torch."))

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _by_port(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return _by_port(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_port(ort_session, TypeHelper.ort_type_to_torch_type)


def _type_of(ports: Iterable[NodeArg], name: str, kind: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise ValueError(f"the model has no {kind} {name!r}")


def _by_port(session: InferenceSession, convert: Callable[[str], _T]) -> dict[str, _T]:
    return {port.name: convert(port.type) for port in (*session.get_inputs(), *session.get_outputs())}


def _numpy_type(name: str) -> type:
    if name == "object" or not isinstance(found := getattr(np, name, None), type):
        raise ValueError(f"NumPy has no numeric type {name}")
    return bool if name == "bool" else found


def _torch_type(name: str) -> Any:
    if (found := getattr(import_module("torch"), name, None)) is None:
        raise ValueError(f"PyTorch has no type {name}")
    return found
