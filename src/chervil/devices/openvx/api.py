"""The OpenVX 1.3 C API, and the program that calls it.

This file runs as a process of its own, with only the standard library, so a driver that crashes, hangs, prints or
leaks harms nothing else. A request is a JSON list that names a method of `VxContext`, and some bytes; so is a reply.
"""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_float, c_int8, c_int32, c_size_t, c_uint32, c_void_p, sizeof
from math import prod
from typing import IO, Any

CONSTANTS = {
    "VX_TYPE_INT16": 0x4,
    "VX_TYPE_FLOAT32": 0xA,
    "VX_MAX_IMPLEMENTATION_NAME": 64,
    "VX_CONVERT_POLICY_WRAP": 0xA000,
    "VX_CONVERT_POLICY_SATURATE": 0xA001,
    "VX_MEMORY_TYPE_HOST": 0xE001,
    "VX_READ_ONLY": 0x11001,
    "VX_WRITE_ONLY": 0x11002,
    "VX_ROUND_POLICY_TO_ZERO": 0x12001,
    "VX_ROUND_POLICY_TO_NEAREST_EVEN": 0x12002,
    "VX_NN_DS_SIZE_ROUNDING_FLOOR": 0x1A000,
    "VX_NN_DS_SIZE_ROUNDING_CEILING": 0x1A001,
    "VX_NN_POOLING_MAX": 0x1B000,
    "VX_NN_POOLING_AVG": 0x1B001,
    "VX_NN_ACTIVATION_LOGISTIC": 0x1D000,
    "VX_NN_ACTIVATION_HYPERBOLIC_TAN": 0x1D001,
    "VX_NN_ACTIVATION_RELU": 0x1D002,
    "VX_NN_ACTIVATION_BRELU": 0x1D003,
    "VX_CONTEXT_VERSION": 0x80101,
    "VX_CONTEXT_IMPLEMENTATION": 0x80105,
    "VX_PARAMETER_META_FORMAT": 0x80505,
    "VX_TENSOR_NUMBER_OF_DIMS": 0x81500,
    "VX_TENSOR_DIMS": 0x81501,
}
# The status -1 and those below it.
ERRORS = (
    "VX_FAILURE",
    *("VX_ERROR_" + x for x in ("NOT_IMPLEMENTED", "NOT_SUPPORTED", "NOT_SUFFICIENT", "NOT_ALLOCATED")),
    *("VX_ERROR_" + x for x in ("NOT_COMPATIBLE", "NO_RESOURCES", "NO_MEMORY", "OPTIMIZED_AWAY")),
    *("VX_ERROR_INVALID_" + x for x in ("PARAMETERS", "MODULE", "REFERENCE", "LINK", "FORMAT", "DIMENSION")),
    *("VX_ERROR_INVALID_" + x for x in ("VALUE", "TYPE", "GRAPH", "NODE", "SCOPE")),
    *("VX_ERROR_" + x for x in ("GRAPH_SCHEDULED", "GRAPH_ABANDONED", "MULTIPLE_WRITERS", "REFERENCE_NONZERO")),
)

_object = _pointer = c_void_p
_status = _enum = c_int32
_size = c_size_t
_QUERY = (_status, _object, _enum, _pointer, _size)
# Each function's result, and then its parameters.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "vxCreateContext": (_object,),
    "vxReleaseContext": (_status, _pointer),
    "vxQueryContext": _QUERY,
    "vxGetStatus": (_status, _object),
    "vxCreateGraph": (_object, _object),
    "vxVerifyGraph": (_status, _object),
    "vxProcessGraph": (_status, _object),
    "vxCreateScalar": (_object, _object, _enum, _pointer),
    "vxCreateTensor": (_object, _object, _size, _pointer, _enum, c_int8),
    "vxCreateVirtualTensor": (_object, _object, _size, _pointer, _enum, c_int8),
    "vxCopyTensorPatch": (_status, _object, _size, _pointer, _pointer, _pointer, _pointer, _enum, _enum),
    "vxTensorAddNode": (_object, _object, _object, _object, _enum, _object),
    "vxTensorSubtractNode": (_object, _object, _object, _object, _enum, _object),
    "vxTensorMultiplyNode": (_object, _object, _object, _object, _object, _enum, _enum, _object),
    "vxTensorTransposeNode": (_object, _object, _object, _object, _size, _size),
    "vxConvolutionLayer": (_object, _object, _object, _object, _object, _pointer, _size, _object),
    "vxFullyConnectedLayer": (_object, _object, _object, _object, _object, _enum, _enum, _object),
    "vxPoolingLayer": (_object, _object, _object, _enum, _size, _size, _size, _size, _enum, _object),
    "vxActivationLayer": (_object, _object, _object, _enum, c_float, c_float, _object),
    "vxSoftmaxLayer": (_object, _object, _object, _object),
    "vxImportKernelFromURL": (_object, _object, c_char_p, c_char_p),
    "vxCreateGenericNode": (_object, _object, _object),
    "vxSetParameterByIndex": (_status, _object, c_uint32, _object),
    "vxGetKernelParameterByIndex": (_object, _object, c_uint32),
    "vxQueryParameter": _QUERY,
    "vxQueryMetaFormatAttribute": _QUERY,
}
# A function that only this extension has. The context's own list of extensions is not to be relied on.
EXTENSIONS = {"vx_khr_nn": "vxConvolutionLayer", "vx_khr_import_kernel": "vxImportKernelFromURL"}

_LENGTHS = struct.Struct("<QQ")


class ConvolutionParameters(ctypes.Structure):
    """vx_nn_convolution_params_t"""

    _fields_ = (
        *(("padding_x", _size), ("padding_y", _size)),
        *(("overflow_policy", _enum), ("rounding_policy", _enum), ("down_scale_size_rounding", _enum)),
        *(("dilation_x", _size), ("dilation_y", _size)),
    )


class VxError(Exception):
    """The driver returned an error."""


class VxContext:
    """One context. Its objects last as long as the process, and a graph is known by its number."""

    def __init__(self, library: str) -> None:
        before = _mapped_files()
        try:
            self._library = getattr(ctypes, "WinDLL", ctypes.CDLL)(library)  # VX_API_CALL is stdcall on Windows
        except OSError as error:
            raise VxError(f"it cannot be loaded ({error})") from None
        self._context = self._call("vxCreateContext")
        self._files = sorted({library, *_mapped_files()} - before)
        self._graphs: list[tuple[int, list[tuple[int, Sequence[int], int]]]] = []
        self._peak = 0

    def describe(self, _: bytearray) -> tuple[Any, bytes]:
        name, version = ctypes.create_string_buffer(CONSTANTS["VX_MAX_IMPLEMENTATION_NAME"]), ctypes.c_uint16()
        self._call("vxQueryContext", self._context, "VX_CONTEXT_IMPLEMENTATION", name, sizeof(name))
        self._call("vxQueryContext", self._context, "VX_CONTEXT_VERSION", byref(version), sizeof(version))
        extensions = [extension for extension, function in EXTENSIONS.items() if hasattr(self._library, function)]
        return [name.value.decode(errors="replace"), divmod(version.value, 256), extensions, self._files], b""

    def build(self, weights: bytearray, is_fixed: bool, tensors: Any, calls: Any, policy: str) -> tuple[Any, bytes]:
        """A graph of nodes. The arguments are those of a `Network`."""
        graph, made = self._call("vxCreateGraph", self._context), []
        element, position, itemsize = ("VX_TYPE_INT16", 8, 2) if is_fixed else ("VX_TYPE_FLOAT32", 0, 4)
        for dims, offset, is_virtual in tensors:
            create = ("vxCreateVirtualTensor", graph) if is_virtual else ("vxCreateTensor", self._context)
            made.append((self._call(*create, len(dims), _sizes(dims), element, position), dims, itemsize))
            if offset is not None:
                self._copy([made[-1]], memoryview(weights)[offset:], "VX_WRITE_ONLY")

        def converted(argument: Any) -> list[Any]:
            match argument:
                case {"tensor": number}:
                    return [made[number][0]]
                case {"scalar": number}:
                    return [self._call("vxCreateScalar", self._context, "VX_TYPE_FLOAT32", byref(c_float(number)))]
                case {"convolution": fields}:
                    parameters = ConvolutionParameters(*(x for field in fields for x in converted(field)))
                    return [byref(parameters), sizeof(parameters)]
            return [CONSTANTS[policy] if argument == "policy" else CONSTANTS.get(argument, argument)]

        for function, arguments in calls:
            self._call(function, graph, *(x for argument in arguments for x in converted(argument)))
        return self._verified(graph, made)

    def load(self, _: bytearray, container: str, folder: str, sizes: Sequence[int]) -> tuple[Any, bytes]:
        """A graph of one imported kernel, whose parameters have so many floats each."""
        kernel = self._call("vxImportKernelFromURL", self._context, container.encode(), os.fsencode(folder))
        graph, made = self._call("vxCreateGraph", self._context), []
        node = self._call("vxCreateGenericNode", graph, kernel)
        for index, size in enumerate(sizes):
            # Drivers list the dimensions in either order, so they are asked for.
            parameter, meta, rank = self._call("vxGetKernelParameterByIndex", kernel, index), _object(), _size()
            self._call("vxQueryParameter", parameter, "VX_PARAMETER_META_FORMAT", byref(meta), sizeof(meta))
            self._call("vxQueryMetaFormatAttribute", meta, "VX_TENSOR_NUMBER_OF_DIMS", byref(rank), sizeof(rank))
            dims = (_size * rank.value)()
            self._call("vxQueryMetaFormatAttribute", meta, "VX_TENSOR_DIMS", dims, sizeof(dims))
            if prod(dims) != size:
                raise VxError(f"parameter {index} of the imported kernel is {list(dims)}, and not of {size} elements")
            tensor = self._call("vxCreateTensor", self._context, rank, dims, "VX_TYPE_FLOAT32", 0)
            self._call("vxSetParameterByIndex", node, index, tensor)
            made.append((tensor, list(dims), 4))
        return self._verified(graph, made)

    def process(self, data: bytearray, number: int, inputs: Sequence[int], wanted: Sequence[int]) -> tuple[Any, Any]:
        graph, tensors = self._graphs[number]
        self._copy([tensors[x] for x in inputs], memoryview(data), "VX_WRITE_ONLY")
        self._call("vxProcessGraph", graph)
        return self.read(data, number, wanted)

    def read(self, _: bytearray, number: int, wanted: Sequence[int]) -> tuple[Any, Any]:
        """The tensors one after another. With them goes the rise in the process's peak memory since the last read."""
        tensors = [self._graphs[number][1][x] for x in wanted]
        data = bytearray(sum(prod(dims) * itemsize for _, dims, itemsize in tensors))
        self._copy(tensors, memoryview(data), "VX_READ_ONLY")
        before, self._peak = self._peak, _peak_bytes()
        return self._peak - before, data

    def close(self) -> None:
        self._call("vxReleaseContext", byref(_object(self._context)))

    def _verified(self, graph: int, tensors: Any) -> tuple[Any, bytes]:
        self._call("vxVerifyGraph", graph)
        self._graphs.append((graph, tensors))
        return len(self._graphs) - 1, b""

    def _copy(self, tensors: Sequence[tuple[int, Sequence[int], int]], memory: memoryview, usage: str) -> None:
        for tensor, dims, itemsize in tensors:
            *strides, nbytes = (itemsize * prod(dims[:axis]) for axis in range(len(dims) + 1))
            block = (ctypes.c_char * nbytes).from_buffer(memory)
            patch = len(dims), _sizes([0] * len(dims)), _sizes(dims), _sizes(strides)
            self._call("vxCopyTensorPatch", tensor, *patch, block, usage, "VX_MEMORY_TYPE_HOST")
            memory = memory[nbytes:]

    def _call(self, name: str, *arguments: Any) -> int:
        """Going on with an object that failed may crash a driver, so each one's status is asked for."""
        result = self._raw(name, *(CONSTANTS[x] if isinstance(x, str) else x for x in arguments))
        if SIGNATURES[name][0] is _object and not result:
            raise VxError(f"{name} gave no object")
        if status := self._raw("vxGetStatus", result) if SIGNATURES[name][0] is _object else result:
            raise VxError(f"{name} gave {ERRORS[-status - 1] if 0 < -status <= len(ERRORS) else status}")
        return result

    def _raw(self, name: str, *arguments: Any) -> int:
        if (function := getattr(self._library, name, None)) is None:
            raise VxError(f"it has no function {name}")
        function.restype, *function.argtypes = SIGNATURES[name]
        result: int = function(*arguments)
        return result


def send(pipe: IO[bytes], message: Any, parts: Sequence[Any] = ()) -> None:
    text = json.dumps(message).encode()
    for part in (_LENGTHS.pack(len(text), sum(memoryview(x).nbytes for x in parts)) + text, *parts):
        rest = memoryview(part).cast("B")
        while rest:
            rest = rest[pipe.write(rest) :]


def receive(pipe: Any) -> tuple[Any, bytearray]:
    """Raises EOFError if the other side is gone."""

    def exactly(count: int) -> bytearray:
        rest = memoryview(data := bytearray(count))
        while rest:
            if not (taken := pipe.readinto(rest)):
                raise EOFError
            rest = rest[taken:]
        return data

    text, data = map(exactly, _LENGTHS.unpack(exactly(_LENGTHS.size)))
    return json.loads(text), data


def _sizes(numbers: Sequence[int]) -> Any:
    return (_size * len(numbers))(*numbers)


def _mapped_files() -> set[str]:
    """A driver's kernels may lie in libraries that it loads itself."""
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as lines:
        return {line[line.index("/") : -1] for line in lines if ".so" in line and "/" in line}
    return set()


def _peak_bytes() -> int:
    """0 where the system does not say."""
    with suppress(OSError), open("/proc/self/status", "rb") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(b"VmHWM"))
    return 0


def _serve(library: str) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the probe expects crashes
    driver = None
    with open(0, "rb", 0) as requests, open(os.dup(1), "wb", 0) as replies, suppress(EOFError):
        os.dup2(2, 1)  # drivers print
        while True:
            (method, *arguments), data = receive(requests)
            try:
                driver = driver or VxContext(library)
                result, reply = getattr(driver, method)(data, *arguments)
                send(replies, {"result": result}, [reply])
            except VxError as failure:
                with suppress(OSError, TypeError):
                    ctypes.CDLL(None).fflush(None)  # what it printed may say why
                send(replies, {"failure": str(failure)})
    if driver:
        driver.close()


if __name__ == "__main__":
    _serve(sys.argv[1])
