"""Runs networks on a driver. Each is verified once, and in Q7.8 every run is checked for overflow."""

import os
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chervil.devices.openvx.network import MAX_RAW, ONE, LayerSum, Network, Origin, Piece, VxPort
from chervil.devices.openvx.process import CancelCheck, DriverFailure, Library, Process
from chervil.errors import DeviceError, InputError
from chervil.ir.dtypes import FLOAT32, Array
from chervil.ir.graph import describe_origin

_SATURATE, _WRAP = "VX_CONVERT_POLICY_SATURATE", "VX_CONVERT_POLICY_WRAP"
# Khronos's sample leaks the outputs of each run of an imported kernel. A process that has grown by this is replaced.
MAX_GROWTH = 256 << 20


def nnef_container() -> str:
    """The specification leaves this name to each vendor."""
    return os.environ.get("CHERVIL_OPENVX_NNEF_TYPE") or "nnef"


@dataclass
class _VerifiedGraph:
    process: Process
    number: int
    subgraph: Piece  # keeps its `id` taken
    has_run: bool = False


class Session:
    """One thread runs at a time. After a crash, a timeout or a fork, the next run starts the driver anew."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.verifications = 0
        self._graphs: dict[tuple[int, str], _VerifiedGraph] = {}
        self._locks: dict[int, threading.Lock] = {}

    def verify(self, subgraph: Piece, check: CancelCheck) -> None:
        with self._lock:
            self._graph(subgraph, _SATURATE, check)

    def run(self, subgraph: Piece, arrays: Sequence[Array], check: CancelCheck) -> list[Array]:
        network = subgraph.network
        inputs = [_encoded(network, port, array) for port, array in zip(network.inputs, arrays, strict=True)]
        with self._lock:
            wanted = [x.tensor for x in network.outputs] + [x.tensor for x in network.limits]
            wanted += [x.input for x in network.sums]
            given = {port.tensor: array.reshape(-1) for port, array in zip(network.inputs, inputs)}
            raw = given | self._tensors(subgraph, _SATURATE, inputs, [x for x in wanted if x not in given], check)
            overflowed = {x.tensor: x.origin for x in network.limits if _max_abs(raw[x.tensor]) >= x.threshold}
            if suspects := [x for x in network.sums if _bound(x, raw[x.input]) >= MAX_RAW]:
                # A sum that wraps is right whatever its partial sums do, so it differs if one of them saturated.
                results = [x.output for x in suspects]
                raw |= self._tensors(subgraph, _SATURATE, None, results, check)
                wrapped = self._tensors(subgraph, _WRAP, inputs, results, check)
                for x in suspects:
                    if _max_abs(raw[x.output]) >= MAX_RAW or (raw[x.output] != wrapped[x.output]).any():
                        overflowed[x.output] = x.origin
            for process in {x.process for x in self._graphs.values() if x.process.growth > MAX_GROWTH}:
                process.close()
        if overflowed:
            raise _overflow(overflowed[min(overflowed)], "a value")
        return [_decoded(network, port, raw[port.tensor]) for port in network.outputs]

    def close(self) -> None:
        with self._lock:
            self._graphs.clear()

    @property
    def _lock(self) -> threading.Lock:
        """One for each process: a fork may copy one that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _tensors(
        self, subgraph: Piece, policy: str, inputs: Sequence[Array] | None, wanted: Sequence[int], check: CancelCheck
    ) -> dict[int, Array]:
        """As a run on these inputs leaves them, or without any, as the last run did."""
        network, wanted = subgraph.network, list(dict.fromkeys(wanted))
        graph = self._graphs[id(subgraph), policy] if inputs is None else self._graph(subgraph, policy, check)
        written = [port.tensor for port in network.inputs]
        request = ["read", graph.number] if inputs is None else ["process", graph.number, written]
        try:
            growth, data = graph.process.call([*request, wanted], inputs or (), check)
        except DriverFailure as failure:
            raise self._device_error("run", network, failure) from failure
        graph.process.growth += growth * graph.has_run  # the first run may allocate what the others reuse
        graph.has_run = True
        ends = np.cumsum([network.tensors[x].size for x in wanted])
        return dict(zip(wanted, np.split(np.frombuffer(data, np.int16 if network.is_fixed else FLOAT32), ends)))

    def _graph(self, subgraph: Piece, policy: str, check: CancelCheck) -> _VerifiedGraph:
        if (graph := self._graphs.get((id(subgraph), policy))) and graph.process.is_alive:
            return graph
        self._graphs = {key: x for key, x in self._graphs.items() if x.process.is_alive}
        # A context holds only so many objects, so what does not fit beside the others gets a new one.
        for shared in [*(x.process for x in list(self._graphs.values())[-1:]), None]:
            try:
                number = _build(process := shared or Process(self.library.path), subgraph, policy, check)
                break
            except DriverFailure as failure:
                if shared is None:
                    raise self._device_error("build", subgraph.network, failure) from failure
        self.verifications += 1
        graph = self._graphs[id(subgraph), policy] = _VerifiedGraph(process, number, subgraph)
        return graph

    def _device_error(self, action: str, network: Network, failure: DriverFailure) -> DeviceError:
        driver = f"the OpenVX driver {self.library.implementation}"
        return DeviceError(f"{driver} cannot {action} the graph of {describe_origin(network.origin)}: {failure}")


def _build(process: Process, subgraph: Piece, policy: str, check: CancelCheck) -> int:
    network, weights = subgraph
    if not network.files:
        number, _ = process.call(["build", network.is_fixed, network.tensors, network.calls, policy], [weights], check)
        return int(number)
    try:
        with tempfile.TemporaryDirectory(prefix="chervil-") as folder:
            for name, start, end in network.files:
                Path(folder, name).write_bytes(weights[start:end].data)
            number, _ = process.call(["load", nnef_container(), folder, [x.size for x in network.tensors]], (), check)
    except OSError as error:
        raise DeviceError(f"cannot write the NNEF model that the OpenVX driver imports: {error}") from None
    return int(number)


def _encoded(network: Network, port: VxPort, array: Array) -> Array:
    if not network.is_fixed:
        return np.ascontiguousarray(array, FLOAT32)
    with np.errstate(over="ignore"):
        raw = np.rint(array * np.float32(port.scale * ONE))
    if np.isnan(raw).any():
        raise InputError(f"{describe_origin(port.origin)}: an operand holds NaN, which Q7.8 cannot")
    if _max_abs(raw) > MAX_RAW:
        raise _overflow(port.origin, f"an operand of {_max_abs(array):.4g}")
    return np.ascontiguousarray(raw, np.int16)


def _decoded(network: Network, port: VxPort, raw: Array) -> Array:
    factor = np.float32(1 / (port.scale * (ONE if network.is_fixed else 1)))
    return np.asarray((raw * factor).reshape(port.shape), port.dtype)


def _max_abs(array: Array) -> float:
    return max(float(array.max()), -float(array.min()))


def _bound(layer: LayerSum, raw: Array) -> float:
    """By the Cauchy-Schwarz inequality."""
    x = raw.reshape(-1, layer.channels, layer.pixels).astype(np.float64)
    return layer.gain * float(np.sqrt(np.einsum("ijk,ijk->ik", x, x).max())) + layer.bias


def _overflow(origin: Origin, what: str) -> InputError:
    advice = "give inputs like this one as calibration data, so that each layer is scaled to fit"
    return InputError(f"{describe_origin(origin)}: {what} is out of range for precision='q7.8'; {advice}")
