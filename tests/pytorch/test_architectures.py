"""Whole networks and torch.nn's layers agree with eager PyTorch, with no part left to it."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from benchmarks import pytorch_models  # noqa: E402


@pytest.mark.parametrize("name", pytorch_models.ARCHITECTURES)
def test_one_compilation_serves_two_sizes(name, builds):
    case, breaks = pytorch_models.make(name, is_tiny=True), torch._dynamo.utils.counters["graph_break"]
    expected = [case.call(which) for which in range(2)]
    images = [x["pixel_values"] for x in case.inputs if "pixel_values" in x]
    # Where only the batch varies, symbolic sides would cost Dynamo a minute.
    is_batch_only = bool(images) and images[0].shape[1:] == images[1].shape[1:]
    if is_batch_only:
        torch._dynamo.mark_dynamic(images[0], 0)
    breaks.clear()
    case.compile(backend="chervil", dynamic=None if is_batch_only else True, options={"strict": True})
    counts = []
    for which in range(2):
        found = case.call(which)
        assert (found - expected[which]).abs().max() <= 1e-4 * expected[which].abs().max()
        counts.append(builds())
    assert counts == [2 if case.new_tokens else 1, 0]  # Dynamo has a graph for the prompt, and one for a token
    assert not breaks


def _padding(x):
    return torch.arange(5) >= torch.tensor([[5], [3]])


def _causal(x):
    return nn.Transformer.generate_square_subsequent_mask(5)


def _encoder(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options)


# Each is a layer, and a call of it on [2, 5, 4].
LAYERS = {
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), lambda f, x: f(x, x, x, _padding(x))),
    "heads": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        lambda f, x: f(x, x, x, attn_mask=_causal(x) < 0, average_attn_weights=False),
    ),
    "encoder": (lambda: _encoder(norm_first=True, activation="gelu"), lambda f, x: f(x, _causal(x) < 0, _padding(x))),
    "transformer": (
        lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True),
        lambda f, x: f(x, x, tgt_mask=_causal(x), tgt_is_causal=True),
    ),
    "rnn": (lambda: nn.RNN(4, 3, 2, "relu", bidirectional=True), lambda f, x: f(x)),
    "one step": (lambda: nn.RNN(4, 3), lambda f, x: f(x[:1, 0], x[:1, 1, :3])),
    "cells": (
        lambda: nn.ModuleList([nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 4)]),
        lambda f, x: f[2](x[0], f[1](x[1], f[0](x[0], (x[1], x[0]))[1])),
    ),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 3, 2)), lambda f, x: f(x)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, call = LAYERS[name]
    layer, x = make().eval(), torch.randn(2, 5, 4)
    fast = torch.compile(call, backend="chervil", fullgraph=True, options={"strict": True})
    torch.testing.assert_close(fast(layer, x), call(layer, x), rtol=1e-4, atol=1e-5)
