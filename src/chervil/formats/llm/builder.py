"""The graph of a decoder, from its configuration and its tensors. `ports.py` describes the inputs and outputs."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from chervil.errors import InputError
from chervil.formats.building.common import merged, reshape_axis, split
from chervil.formats.graph import GraphModel
from chervil.formats.llm import ports
from chervil.formats.llm.config import DecoderConfig, Layer
from chervil.formats.llm.fields import naming
from chervil.formats.llm.rope import rotate
from chervil.formats.llm.tensors import EMBEDDING, HEAD, MLP, NORM, QKV, deinterleaved
from chervil.formats.llm.weights import FLOATS, Tensor, matrix
from chervil.formats.model import Signature, TensorInfo
from chervil.ir import build
from chervil.ir.composites import Attention, Normalize
from chervil.ir.dims import Dim, Symbol
from chervil.ir.dtypes import BOOL, FLOAT32, INT64
from chervil.ir.graph import Graph, TensorType, Value, originating

_FLOAT16 = np.dtype(np.float16)
_BITS = {"int8": 8, "int4": 4}


class DecoderModel:
    """It converts no weight until its graph is asked for. `metadata` is a GGUF file's."""

    optional_inputs: Sequence[TensorInfo] = ()

    def __init__(
        self,
        config: DecoderConfig,
        tensors: Mapping[str, Tensor],
        weights: str,
        label: str,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if weights and (kinds := sorted({x.kind.upper() for x in tensors.values() if x.kind not in FLOATS})):
            raise InputError(f"weights={weights!r} is for float models, but this is quantised ({', '.join(kinds)})")
        self.config, self.metadata = config, metadata
        self._tensors, self._bits, self._label = tensors, _BITS.get(weights), label
        tokens, rows, past, caches = Symbol("tokens"), Symbol("rows"), Symbol("past"), range(2 * len(config.layers))
        before, after = (TensorType(_FLOAT16, (1, config.kv_heads, n, config.head_dim)) for n in (past, past + tokens))
        self._types = {ports.IDS: TensorType(INT64, (1, tokens)), ports.ROWS: TensorType(BOOL, (rows, 0))}
        self._types |= {ports.past(number): before for number in caches}
        self.inputs = [TensorInfo.of(name, x) for name, x in self._types.items()]
        self.outputs = [TensorInfo.of(ports.LOGITS, TensorType(FLOAT32, (rows, config.vocabulary)))]
        self.outputs += [TensorInfo.of(ports.present(number), after) for number in caches]

    def check(self, outputs: Sequence[str] | None = None) -> None:
        if unknown := sorted({*(outputs or ())} - {info.name for info in self.outputs}):
            raise InputError(f"{self._label} has no output {unknown[0]!r}")

    def graph(self, signature: Signature) -> Graph:
        inputs = tuple(build.parameter(name, x.dtype, x.shape) for name, x in self._types.items())
        with naming(self._label):
            outputs = _Builder(self.config, self._tensors, self._bits, inputs).outputs()
        return GraphModel(Graph(inputs, outputs, tuple(info.name for info in self.outputs))).graph(signature)


class _Builder:
    """Activations are [tokens, features]."""

    def __init__(
        self, config: DecoderConfig, tensors: Mapping[str, Tensor], bits: int | None, inputs: Sequence[Value]
    ) -> None:
        self._config, self._tensors, self._bits = config, tensors, bits
        self._ids, rows, *self._pasts = inputs
        self._rows, past, tokens = rows.shape[0], self._pasts[0].shape[ports.CACHE_AXIS], self._ids.shape[1]
        with originating("rope"):
            ropes = dict.fromkeys(layer.rope for layer in config.layers)
            self._tables = {rope: rope.tables(past, tokens) for rope in ropes if rope}
        self._presents: list[Value] = []

    def outputs(self) -> tuple[Value, ...]:
        config, embedding, head = self._config, self._tensors[EMBEDDING], self._tensors.get(HEAD)
        table_bits = self._bits and 8  # 4 bits cost most accuracy here
        with originating("token_embd"):
            table = matrix([embedding], table_bits)
            x = build.gather(table, [reshape_axis(self._ids, 0)])
            x = x if config.embedding_scale == 1 else build.mul(x, config.embedding_scale)
        for number, layer in enumerate(config.layers):
            # After the last layer's keys and values, only the rows that give logits matter.
            rows = self._rows if number == len(config.layers) - 1 else x.shape[0]
            with originating(f"blk.{number}.attention"):
                x = build.add(_last(x, rows), self._attention(x, f"blk.{number}.", layer, rows))
            with originating(f"blk.{number}.mlp"):
                x = build.add(x, self._mlp(x, f"blk.{number}."))
        with originating("output"):
            table = table if head is None or head.equals(embedding) else matrix([head], table_bits)
            logits = build.matmul(self._norm(x, NORM), build.transpose(table, (1, 0)))
            if cap := config.logit_cap:
                logits = build.mul(build.elementwise("tanh", build.div(logits, cap)), cap)
        return logits, *self._presents

    def _attention(self, x: Value, block: str, layer: Layer, rows: Dim) -> Value:
        config = self._config
        projected = self._linears(self._norm(x, f"{block}attn_norm.weight"), [block + role for role in QKV])
        q, k, v = (reshape_axis(y, 1, y.shape[1] // config.head_dim, config.head_dim) for y in projected)
        if config.qk_norms:
            q, k = self._norm(q, f"{block}attn_q_norm.weight"), self._norm(k, f"{block}attn_k_norm.weight")
        if layer.rope:
            q, k = (rotate(y, *self._tables[layer.rope]) for y in (q, k))
        op = Attention(config.attention_scale, groups=config.heads // config.kv_heads, causal=True, window=layer.window)
        y = build.apply(op, _heads_first(_last(q, rows)), self._cached(k), self._cached(v))
        (y,) = self._linears(merged(build.transpose(reshape_axis(y, 0), (1, 0, 2)), 1), [f"{block}attn_output"])
        return self._norm(y, f"{block}post_attention_norm.weight") if config.post_norms else y

    def _cached(self, new: Value) -> Value:
        """Appends to the next cache, and gives all of it. Values saturate, since an infinity would turn into NaN."""
        limit = float(np.finfo(_FLOAT16).max)
        new = build.cast(build.clamp(_heads_first(new), -limit, limit), _FLOAT16)
        self._presents.append(build.concat([self._pasts[len(self._presents)], new], ports.CACHE_AXIS))
        return build.cast(self._presents[-1], FLOAT32)

    def _mlp(self, x: Value, block: str) -> Value:
        activation, x = self._config.activation, self._norm(x, f"{block}ffn_norm.weight")
        # As two matmuls, whose epilogues hold the activation and the product.
        (gate,), (up,) = (self._linears(x, [block + role]) for role in MLP[:2])
        is_silu = activation == "silu"
        gate = build.mul(gate, build.elementwise("sigmoid", gate)) if is_silu else build.elementwise(activation, gate)
        (y,) = self._linears(build.mul(gate, up), [block + MLP[2]])
        return self._norm(y, f"{block}post_ffw_norm.weight") if self._config.post_norms else y

    def _linears(self, x: Value, names: Sequence[str]) -> list[Value]:
        """Neighbours of one type are one matmul."""
        results, tensors = [], self._tensors
        kinds = groupby(names, lambda name: (tensors[f"{name}.weight"].kind, f"{name}.bias" in tensors))
        for (_, has_bias), members in kinds:
            group = list(members)
            parts = [self._stored(name, "weight") for name in group]
            y = build.matmul(x, build.transpose(matrix(parts, self._bits), (1, 0)))
            if has_bias:
                biases = [self._stored(name, "bias").array().astype(FLOAT32) for name in group]
                y = build.add(y, build.constant(np.concatenate(biases)))
            results += split(y, 1, [part.shape[0] for part in parts])
        return results

    def _stored(self, name: str, suffix: str) -> Tensor:
        tensor, is_rotated = self._tensors[f"{name}.{suffix}"], name.endswith(QKV[:2])
        return deinterleaved(tensor, self._config.head_dim) if is_rotated and self._config.interleaves_pairs else tensor

    def _norm(self, x: Value, name: str) -> Value:
        weight = self._tensors[name].array().astype(FLOAT32) + np.float32(self._config.norm_offset)
        normalized = build.apply(Normalize(x.rank - 1, self._config.epsilon, centred=False), x)
        return build.mul(normalized, build.constant(weight))


def _last(x: Value, rows: Dim) -> Value:
    return build.slice_axis(x, 0, x.shape[0] - rows, rows)


def _heads_first(x: Value) -> Value:
    return build.with_rank(build.transpose(x, (1, 0, 2)), 4)
