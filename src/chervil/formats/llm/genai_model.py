"""Gives the ONNX decoder of an onnxruntime-genai folder the inputs and outputs of `ports.py`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chervil.errors import ModelError, UnsupportedError, listed
from chervil.formats.building.common import full
from chervil.formats.building.messages import blaming, unknown_tensor
from chervil.formats.building.model_graph import model_graph, parameters
from chervil.formats.building.region import Region
from chervil.formats.llm import ports
from chervil.formats.llm.genai_rewrites import append_as_stored, last_rows
from chervil.formats.model import Signature, TensorInfo
from chervil.formats.onnx.definitions import NodeDef
from chervil.formats.onnx.model import OnnxModel
from chervil.ir import build
from chervil.ir.dtypes import BOOL, FLOAT32, INT64
from chervil.ir.graph import Graph, Value


class GenaiModel:
    """`layout` has the names and sizes from genai_config.json."""

    optional_inputs: Sequence[TensorInfo] = ()

    def __init__(
        self, data: memoryview, open_external: Callable[[str], memoryview], label: str, layout: Mapping[str, Any]
    ) -> None:
        self._onnx, self._label, self._layout = OnnxModel(data, open_external, label), label, layout
        self._declared = {x.name: x for x in self._onnx.inputs}
        results = {x.name: x for x in self._onnx.outputs}
        with blaming(label):
            self._pasts = [_port(self._declared, name, "input") for name in self._cache_names("past")]
            self._results = [
                _port(results, x, "output").name for x in (layout["logits"], *self._cache_names("present"))
            ]
            fed = {layout[key] for key in ("input_ids", "attention_mask", "position_ids")}
            if others := sorted(self._declared.keys() - fed - {x.name for x in self._pasts}):
                raise UnsupportedError(f"it is not a plain decoder, since it also takes {listed(map(repr, others))}")
            _port(self._declared, layout["input_ids"], "input")
            caches = list(map(self._cache, range(len(self._pasts))))
        ids, rows = TensorInfo(ports.IDS, INT64, (1, "tokens")), TensorInfo(ports.ROWS, BOOL, ("rows", 0))
        self.inputs: Sequence[TensorInfo] = [ids, rows, *caches]
        self.outputs: Sequence[TensorInfo] = [
            TensorInfo(ports.LOGITS, FLOAT32, ("rows", layout["vocab_size"])),
            *(
                TensorInfo(ports.present(n), x.dtype, x.shape and (*x.shape[:2], None, x.shape[3]))
                for n, x in enumerate(caches)
            ),
        ]

    def check(self, outputs: Sequence[str] | None = None) -> None:
        known = [x.name for x in self.outputs]
        if unknown := [name for name in outputs or () if name not in known]:
            raise unknown_tensor(unknown[0], known, known)
        self._onnx.check()

    def graph(self, signature: Signature) -> Graph:
        self.check(signature.outputs)
        inputs, names = parameters(signature), [x.name for x in self.outputs]
        with blaming(self._label):
            graph = model_graph(signature, inputs, names, self._convert)
            if not graph.outputs:  # it only finds out whether a speculation holds
                return graph
            graph = last_rows(append_as_stored(graph), inputs[ports.ROWS].shape[0])
        results, chosen = dict(zip(names, graph.outputs)), tuple(signature.outputs or names)
        return replace(graph, outputs=tuple(results[name] for name in chosen), output_names=chosen)

    def _cache_names(self, kind: str) -> Iterator[str]:
        for layer in range(self._layout["num_hidden_layers"]):
            yield from (self._layout[f"{kind}_{part}_names"].replace("%d", str(layer)) for part in ("key", "value"))

    def _cache(self, number: int) -> TensorInfo:
        """A float32 cache is stored in float16. Any other type is as narrow already."""
        past = self._pasts[number]
        shape = (None,) * 4 if past.shape is None else past.shape
        if len(shape) != 4:
            raise UnsupportedError(f"its KV cache {past.name!r} has {len(shape)} axes, where 4 are supported")
        heads = shape[1] if isinstance(shape[1], int) else self._layout["num_key_value_heads"]
        packed = 2 if past.dtype == np.uint8 else 1
        head_dim = shape[3] if isinstance(shape[3], int) else self._layout["head_size"] // packed
        dtype = np.dtype(np.float16) if past.dtype == FLOAT32 else past.dtype
        return TensorInfo(ports.past(number), dtype, (1, heads, "past", head_dim))

    def _convert(self, region: Region, given: dict[str, Value]) -> list[Value]:
        ids, caches = given[ports.IDS], [given[ports.past(n)] for n in range(len(self._pasts))]
        tokens, rows, past = ids.shape[1], given[ports.ROWS].shape[0], caches[0].shape[ports.CACHE_AXIS]
        region.require(rows, "at_most", tokens, "the rows of logits and the tokens")
        for cache in caches:
            region.require(cache.shape[ports.CACHE_AXIS], "equals", past, "the lengths of the KV caches")
        feed = {x.name: build.cast(cache, x.dtype) for x, cache in zip(self._pasts, caches)}
        makers: dict[str, Callable[[Any], Value]] = {
            "input_ids": lambda dtype: build.cast(ids, dtype),
            "attention_mask": lambda dtype: full((1, past + tokens), 1, dtype),
            "position_ids": lambda dtype: build.cast(build.add(build.iota(tokens, 1, 2), past), dtype),
        }
        for key, make in makers.items():
            if port := self._declared.get(self._layout[key]):
                feed[port.name] = make(port.dtype)
        logits, *presents = self._onnx.convert(region, feed, self._results, _with_growing_cache)
        vocabulary = self._layout["vocab_size"]
        if logits.shape not in ((1, tokens, vocabulary), (1, 1, vocabulary)):
            raise ModelError(f"its logits are {logits.type}, but must be [1, tokens, {vocabulary}]")
        if logits.shape[1] != tokens:
            region.forbid(rows - 1, UnsupportedError(f"{self._label} gives logits only for the last token"), False)
            logits = build.broadcast(logits, (1, tokens, logits.shape[2]))
        return [logits, *presents]


def _port(declared: Mapping[str, TensorInfo], name: str, what: str) -> TensorInfo:
    if name not in declared:
        raise ModelError(f"genai_config.json names the {what} {name!r}, but there are {listed(map(repr, declared))}")
    return declared[name]


def _with_growing_cache(node: NodeDef) -> NodeDef:
    """A cache that evicts its oldest tokens could not be cut back to a prefix. The attention keeps its window."""
    return replace(node, attributes={k: x for k, x in node.attributes.items() if k != "sliding_window_cache"})
