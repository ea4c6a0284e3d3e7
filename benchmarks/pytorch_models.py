"""Twelve architectures from transformers and torch.nn, with seeded weights: at their usual size, or tiny for tests."""

from dataclasses import dataclass

import torch
import transformers
from torch import nn
from torch.nn import functional


@dataclass
class Case:
    """`inputs` has the keyword arguments of two calls, whose sizes differ."""

    module: nn.Module
    inputs: list[dict]
    new_tokens: int = 0  # a call is `generate`, for this many

    def call(self, which=0):
        if self.new_tokens:
            options = {"max_new_tokens": self.new_tokens, "min_new_tokens": self.new_tokens, "do_sample": False}
            reply = self.module.generate(
                **self.inputs[which], **options, output_logits=True, return_dict_in_generate=True
            )
            return torch.stack(reply.logits)
        result = self.module(**self.inputs[which])
        return result if torch.is_tensor(result) else result[0]

    def compile(self, **options):
        self.module.forward = torch.compile(self.module.forward, **options)


def _from_config(name, kind, tiny, usual, is_tiny):
    config = getattr(transformers, f"{name}Config")(**{**usual, **(tiny if is_tiny else {})})
    return getattr(transformers, f"{name}{kind}")(config)


def _images(name, is_tiny, tiny, sides=(32, 48)):
    module = _from_config(name, "ForImageClassification", tiny, {"num_labels": 1000}, is_tiny)
    shapes = zip((2, 3), sides) if is_tiny else ((1, 224), (2, 224))
    return Case(module, [{"pixel_values": torch.randn(batch, 3, side, side)} for batch, side in shapes])


def _tokens(is_tiny, length=128):
    """Ids and a mask for each size. The last row of a batch is padded."""
    for batch, count in ((3, 7), (5, 10)) if is_tiny else ((1, length), (2, length // 2)):
        mask = torch.ones(batch, count, dtype=torch.int64)
        mask[1:, :2] = 0
        yield {"input_ids": torch.randint(3, 90, (batch, count)), "attention_mask": mask}


def resnet(is_tiny):
    return _images("ResNet", is_tiny, {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8})


def mobilenet(is_tiny):
    tiny = {"depth_multiplier": 0.1, "finegrained_output": False, "tf_padding": False}
    return _images("MobileNetV2", is_tiny, tiny, (64, 64))


def convnext(is_tiny):
    return _images(
        "ConvNext", is_tiny, {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "layer_scale_init_value": 0.5}
    )


def vit(is_tiny):
    tiny = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return _images("ViT", is_tiny, tiny | {"image_size": 32, "patch_size": 8}, (32, 32))


def swin(is_tiny):
    tiny = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "image_size": 64}
    return _images("Swin", is_tiny, tiny, (64, 64))


def bert(is_tiny):
    tiny = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "vocab_size": 99,
    }
    return Case(_from_config("Bert", "Model", tiny, {}, is_tiny), list(_tokens(is_tiny)))


def t5(is_tiny):
    tiny = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 99}
    module = _from_config("T5", "ForConditionalGeneration", tiny, {"use_cache": False}, is_tiny)
    return Case(module, [x | {"decoder_input_ids": x["input_ids"][:, 2:34].clone()} for x in _tokens(is_tiny)])


def whisper(is_tiny):
    tiny = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 32))
    }
    tiny |= {"d_model": 24, "max_source_positions": 20, "num_mel_bins": 8, "vocab_size": 99, "pad_token_id": 0}
    tiny |= {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    module = _from_config("Whisper", "ForConditionalGeneration", tiny, {"use_cache": False}, is_tiny)
    shape = module.config.num_mel_bins, 2 * module.config.max_source_positions
    tokens = (x["input_ids"] for x in _tokens(is_tiny, 32))
    return Case(module, [{"input_features": torch.randn(len(x), *shape), "decoder_input_ids": x} for x in tokens])


def llama(is_tiny):
    """The usual size is that of SmolLM2-135M."""
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    usual = dict(zip(names, (576, 1536, 30, 9, 3, 49152)), tie_word_embeddings=True, pad_token_id=0)
    module = _from_config("Llama", "ForCausalLM", dict(zip(names, (32, 48, 1, 4, 2, 99))), usual, is_tiny)
    return Case(module, list(_tokens(is_tiny, 32)), 4 if is_tiny else 32)


class UNet(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1]))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in pairs)
        self.up = nn.ModuleList(self._block(2 * narrow, narrow) for _, narrow in pairs)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs, outputs):
        layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()) for n in (inputs, outputs)]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(functional.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


def unet(is_tiny):
    shapes = ((2, 16, 24), (3, 20, 12)) if is_tiny else ((1, 256, 256), (2, 128, 192))
    return Case(
        UNet((8, 12) if is_tiny else (32, 64, 128, 256)), [{"x": torch.randn(n, 3, *rest)} for n, *rest in shapes]
    )


class Tagger(nn.Module):
    def __init__(self, width, cell=nn.LSTM):
        super().__init__()
        self.embed, self.head = nn.Embedding(99, width), nn.Linear(2 * width, 17)
        self.recurrent = cell(width, width, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        return self.head(self.recurrent(self.embed(input_ids))[0])


def lstm(is_tiny):
    return Case(Tagger(8 if is_tiny else 256), [{"input_ids": x["input_ids"]} for x in _tokens(is_tiny)])


def transformer(is_tiny):
    width, heads, layers = (16, 2, 1) if is_tiny else (512, 8, 6)
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True)
    module = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    masks = (x["attention_mask"] == 0 for x in _tokens(is_tiny))
    return Case(module, [{"src": torch.randn(*x.shape, width), "src_key_padding_mask": x} for x in masks])


ARCHITECTURES = {
    x.__name__: x for x in (resnet, mobilenet, convnext, vit, swin, bert, t5, whisper, llama, unet, lstm, transformer)
}


def make(name, is_tiny=False):
    """Batch norms take their statistics from the inputs, or the activations would vanish or explode."""
    torch.manual_seed(0)
    case = ARCHITECTURES[name](is_tiny)
    if norms := [x for x in case.module.modules() if isinstance(x, nn.BatchNorm2d)]:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            case.module.train()(**case.inputs[1])
    case.module.eval()
    return case
