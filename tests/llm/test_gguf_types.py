"""GGUF's block types against the gguf package, and the quantisation of float weights."""

import gguf
import numpy as np
import pytest
from llm_models import (
    PROMPT,
    Type,
    assert_close,
    empty_caches,
    evaluated_logits,
    feed_for,
    graph_for,
    read_decoder,
    reference_logits,
    save_checkpoint,
    save_gguf,
    tiny_model,
    torch,
)

from chervil.errors import InputError, ModelError
from chervil.formats.llm import weights
from chervil.formats.llm.weights import BLOCK_TYPES, Tensor, matrix
from chervil.ir import ops
from chervil.ir.composites import Dequantize
from chervil.ir.evaluate import evaluate
from chervil.ir.graph import Graph


def values_of(matrix):
    return evaluate(Graph((), (matrix,)), [])[0]


def float_tensor(x):
    return Tensor("x", "f32", x.shape, np.float32(x).view(np.uint8).ravel())


def nodes_of(path, kind, weights=None):
    decoder = read_decoder(path, weights)
    return [x for x in graph_for(decoder, feed_for(PROMPT) | empty_caches(decoder)).nodes if isinstance(x.op, kind)]


@pytest.mark.parametrize("kind", sorted({*BLOCK_TYPES} - {"q8_k"}))
def test_a_type_decodes_as_the_gguf_package_does(kind, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK", 2000)
    block, size = gguf.GGML_QUANT_SIZES[Type[kind.upper()]]
    data = np.random.default_rng(0).integers(0, 256, (23, 512 // block * size), np.uint8)
    result = matrix([Tensor("x", kind, (len(part), 512), part.ravel()) for part in (data[:9], data[9:])])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[kind.upper()])
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(values_of(result), expected)
    codes, scales, *offsets = result.node.inputs
    assert result.op.int8_activations and bool(offsets) != bool(result.op.zero)
    assert codes.shape[1] == {"q2": 128, "q3": 256, "q4": 256}.get(kind[:2], 512)
    assert scales.dtype == (np.float16 if block == 32 else np.float32)


def test_q8_k_which_the_gguf_package_does_not_decode():
    blocks = np.zeros(2, [("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)])
    blocks["scale"], blocks["codes"] = [1e-9, -3], np.arange(-128, 128)
    result = matrix([Tensor("x", "q8_k", (2, 256), blocks.view(np.uint8))])
    np.testing.assert_array_equal(values_of(result), blocks["scale"][:, None] * blocks["codes"])


def test_a_model_of_mixed_types_equals_transformers_on_the_decoded_weights(tmp_path):
    types = {"attn_q": Type.Q4_0, "attn_k": Type.Q4_0, "attn_v": Type.Q8_0, "attn_output": Type.Q5_1}
    types |= {"ffn_gate": Type.Q5_0, "ffn_up": Type.BF16, "ffn_down": Type.Q4_1, "token_embd": Type.F16}
    names, model = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), tiny_model(tie_word_embeddings=True)

    def type_of(name):
        return types[name.split(".")[-2]]

    path = save_gguf(model, tmp_path / "model.gguf", type_of)
    for name, x in model.named_parameters():
        if x.ndim == 2:
            kind = type_of(names.get_name(name, [".weight"]))
            x.data = torch.from_numpy(gguf.dequantize(gguf.quantize(x.data.numpy(), kind), kind).copy())
    assert_close(evaluated_logits(path, PROMPT), reference_logits(model, PROMPT))
    assert len(nodes_of(path, ops.MatMul)) == 2 * 6 + 1  # q and k are one
    stored = {x.output.dtype.name for x in nodes_of(path, ops.Constant) if x.output.shape == (96, 64)}
    assert stored == {"float16", "bfloat16", "uint8"}


@pytest.mark.parametrize("is_saved_twice", [False, True])
def test_a_tied_embedding_is_one_matrix(tmp_path, is_saved_twice):
    def edit(writer, tensors):
        tensors |= {"output.weight": tensors["token_embd.weight"]} if is_saved_twice else {}

    path = save_gguf(tiny_model("qwen2"), tmp_path / "model.gguf", lambda name: Type.Q8_0, edit)
    assert len(nodes_of(path, Dequantize)) == 2 * 5 + 1


@pytest.mark.parametrize(("bits", "peer", "share"), [(8, Type.Q8_0, 1.01), (4, Type.Q4_0, 0.93)])
def test_quantising_loses_no_more_than_gguf_does(bits, peer, share):
    x = np.random.default_rng(0).normal(0, 0.05, (64, 512)).astype(np.float32)
    x[0], x[1], x[2] = 0, 1e-30, -0.25
    errors = values_of(matrix([float_tensor(x)], bits)) - x
    assert np.square(errors).sum() < share * np.square(gguf.dequantize(gguf.quantize(x, peer), peer) - x).sum()
    assert np.abs(errors[:3]).max() < 2e-4


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("number", [np.nan, np.inf, 1e9])
def test_what_no_scale_holds_is_not_quantised(number, bits):
    x = np.ones((2, 32))
    x[1, 5] = number
    with pytest.raises(ModelError, match="cannot quantise the tensor 'x'"):
        matrix([float_tensor(x)], bits)


@pytest.mark.parametrize("save", [save_checkpoint, save_gguf])
@pytest.mark.parametrize(("choice", "bits", "error"), [("int8", 8, 0.03), ("int4", 4, 0.4)])
def test_weights_quantises_a_float_model(tmp_path, save, choice, bits, error):
    model = tiny_model(intermediate_size=80)  # no whole blocks, so the down projection stays as it is
    path, expected = save(model, tmp_path / "model"), reference_logits(model, PROMPT)
    assert sorted(x.op.bits for x in nodes_of(path, Dequantize, choice)) == [bits] * 8 + [8, 8]
    assert error / 10 < np.std(evaluated_logits(path, PROMPT, weights=choice) - expected) / np.std(expected) < error


def test_weights_is_refused_where_it_cannot_apply(tmp_path):
    path = save_gguf(tiny_model(), tmp_path / "model.gguf", lambda name: Type.Q8_0)
    with pytest.raises(InputError, match=r"model.gguf: weights='int4' is for float models.*Q8_0"):
        read_decoder(path, "int4")
    with pytest.raises(InputError, match="weights must be None, 'int8' or 'int4', not 'q4'"):
        read_decoder(path, "q4")
    (tmp_path / "genai_config.json").write_text("{}")
    with pytest.raises(InputError, match="does not apply to an onnxruntime-genai folder"):
        read_decoder(tmp_path, "int8")
