"""The networks of networks.py as they would be written for speed in PyTorch, with the ONNX model's weights.

Attention is PyTorch's fused operator with one projection for queries, keys and values. Batch norms are folded, and
filters are channels-last. Whatever their precision, they take and give float32, as Chervil's engines do.
"""

import torch
from onnx import TensorProto, numpy_helper
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from benchmarks.networks import RESNET50_STAGES


def weights_of(model):
    """In the order in which the builder used them."""
    tensors = (x for x in model.graph.initializer if x.dims and x.data_type != TensorProto.INT64)
    return (torch.tensor(numpy_helper.to_array(x)) for x in tensors)


def _holding(module, weight, bias=None):
    module.weight, module.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return module


def _linear(weights, count=1, bias=True):
    """One layer for `count` that read the same input."""
    matrices, biases = zip(*[(next(weights).T, next(weights) if bias else None) for _ in range(count)])
    weight = torch.cat(matrices).contiguous()
    return _holding(nn.Linear(*weight.T.shape, device="meta"), weight, torch.cat(biases) if bias else None)


def _classifier(weights):
    weight = next(weights)
    return _holding(nn.Linear(*weight.T.shape, device="meta"), weight, next(weights))


def _norm(weights):
    scale = next(weights)
    return _holding(nn.LayerNorm(len(scale), 1e-12), scale, next(weights))


def _conv(weight, bias, stride):
    outputs, inputs, taps, _ = weight.shape
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2 if taps % 2 else 0, device="meta")
    return _holding(conv, weight.contiguous(memory_format=torch.channels_last), bias)


def _conv_and_norm(weights, stride=1):
    weight, gamma, beta, mean, variance = (next(weights) for _ in range(5))
    return _conv(*fuse_conv_bn_weights(weight, None, mean, variance, 1e-5, gamma, beta), stride)


def _heads(x):
    """Queries, keys and values, each as [batch, heads, length, 64]."""
    return x.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4).unbind()


def _attend(*operands):
    return functional.scaled_dot_product_attention(*operands).transpose(1, 2).flatten(2)


class _Bottleneck(nn.Module):
    def __init__(self, weights, stride, projects):
        super().__init__()
        convs = [_conv_and_norm(weights, each) for each in (1, stride, 1)]
        self.branch = nn.Sequential(convs[0], nn.ReLU(), convs[1], nn.ReLU(), convs[2])
        self.shortcut = _conv_and_norm(weights, stride) if projects else nn.Identity()

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, weights, stages=RESNET50_STAGES, pixels=None):
        super().__init__()
        layers = [_conv_and_norm(weights, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for _, blocks, stride in stages:
            layers += [_Bottleneck(weights, 1 if block else stride, not block) for block in range(blocks)]
        self.layers, self.classifier = nn.Sequential(*layers), _classifier(weights)

    def forward(self, pixel_values):
        return self.classifier(self.layers(pixel_values.to(self.classifier.weight.dtype)).mean((2, 3))).float()


class _Attention(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.project, self.output = _linear(weights, 3), _linear(weights)

    def forward(self, x, mask=None):
        return self.output(_attend(*_heads(self.project(x)), mask))


def _feed_forward(weights):
    return nn.Sequential(_linear(weights), nn.GELU(), _linear(weights))


class Vit(nn.Module):
    def __init__(self, weights, layers=12, **_):
        super().__init__()
        self.patches = _conv(next(weights), next(weights), 16)
        self.token, self.positions = nn.Parameter(next(weights)), nn.Parameter(next(weights))
        self.branches = nn.ModuleList(
            nn.Sequential(_norm(weights), make(weights)) for make in (_Attention, _feed_forward) * layers
        )
        self.norm, self.classifier = _norm(weights), _classifier(weights)

    def forward(self, pixel_values):
        x = self.patches(pixel_values.to(self.token.dtype)).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        for branch in self.branches:
            x = x + branch(x)
        return self.classifier(self.norm(x)[:, 0]).float()


class Bert(nn.Module):
    def __init__(self, weights, layers=12, **_):
        super().__init__()
        self.words, self.types, self.positions = (nn.Parameter(next(weights)) for _ in range(3))
        self.norm = _norm(weights)
        self.layers = nn.ModuleList(
            nn.ModuleList(make(weights) for make in (_Attention, _norm, _feed_forward, _norm)) for _ in range(layers)
        )

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = functional.embedding(input_ids, self.words) + functional.embedding(token_type_ids, self.types)
        x, mask = self.norm(x + self.positions[: x.shape[1]]), attention_mask[:, None, None].bool()
        for attention, first_norm, feed_forward, second_norm in self.layers:
            x = first_norm(x + attention(x, mask))
            x = second_norm(x + feed_forward(x))
        return x.float()


def _rms_norm(weights):
    scale = next(weights)
    (norm := nn.RMSNorm(len(scale), 1e-5)).weight = nn.Parameter(scale)
    return norm


class _DecoderLayer(nn.Module):
    def __init__(self, weights, keys, values):
        super().__init__()
        self.first_norm, self.project = _rms_norm(weights), _linear(weights, 3, bias=False)
        self.output, self.second_norm = _linear(weights, bias=False), _rms_norm(weights)
        self.gate_and_up, self.down = _linear(weights, 2, bias=False), _linear(weights, bias=False)
        self.register_buffer("keys", keys)
        self.register_buffer("values", values)

    def forward(self, x, position, cosines, sines, mask):
        def rotated(y):
            low, high = y.chunk(2, -1)
            return y * cosines + torch.cat([-high, low], -1) * sines

        key, value, query = _heads(self.project(self.first_norm(x)))
        self.keys[:, :, position], self.values[:, :, position] = rotated(key), value
        x = x + self.output(_attend(rotated(query), self.keys, self.values, mask))
        gate, up = self.gate_and_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Decoder(nn.Module):
    """A CUDA graph needs fixed shapes, so the KV cache has a fixed capacity, and a mask hides its unused part."""

    def __init__(self, weights, past, capacity):
        """`past` has each layer's keys and then its values."""
        super().__init__()
        angles = torch.arange(capacity)[:, None] * next(weights)
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())
        self.words = nn.Parameter(next(weights))
        caches = [functional.pad(x, (0, 0, 0, capacity - x.shape[2])) for x in past]
        self.layers = nn.ModuleList(_DecoderLayer(weights, *pair) for pair in zip(caches[::2], caches[1::2]))
        self.norm, self.classifier = _rms_norm(weights), _linear(weights, bias=False)

    def forward(self, input_ids, position):
        mask = (torch.arange(len(self.sines), device=position.device) <= position)[None, None, None]
        x = functional.embedding(input_ids, self.words)
        for layer in self.layers:
            x = layer(x, position, self.cosines[position], self.sines[position], mask)
        return self.classifier(self.norm(x)).float()
