"""Real clients give the same answers with only the module swapped."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from compat.models import described

import chervil.onnxruntime

SWAP = 'import sys, chervil.onnxruntime; sys.modules["onnxruntime"] = chervil.onnxruntime\n'
FASTEMBED = """
import json, sys
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

repository, folder = sys.argv[1:]
TextEmbedding.add_custom_model(repository, PoolingType.MEAN, True, ModelSource(hf=repository), 384)
model = TextEmbedding(repository, folder, specific_model_path=folder, local_files_only=True)
texts = ["Chervil is a herb.", "", "Le cerfeuil est une plante aromatique, très cultivée. " * 9, "x", "A compiler?"]
vectors = [*model.embed(texts, batch_size=3), *model.query_embed("Which herb?")]
print(json.dumps([type(model.model.model).__module__, [vector.tolist() for vector in vectors]]))
"""
SILERO = """
import json, sys, numpy, torch
from silero_vad import get_speech_timestamps, get_speech_timestamps_sequence, load_silero_vad

audio = torch.from_numpy(numpy.load(sys.argv[1]))
model, whole = load_silero_vad(onnx=True), load_silero_vad(sequence=True)
spans = [get_speech_timestamps(audio[::step], model, sampling_rate=16000 // step) for step in (1, 2)]
spans.append(get_speech_timestamps_sequence(audio.numpy(), whole))
chances = model.audio_forward(torch.stack([audio, audio.flip(0)]), 16000)
print(json.dumps([type(model.session).__module__, spans, chances.tolist()]))
"""


def with_each_runtime(script, *arguments):
    """What a script prints under ONNX Runtime and under Chervil. Its first item is its session's module."""
    theirs, ours = (
        json.loads(subprocess.check_output([sys.executable, "-c", prelude + script, *arguments]))
        for prelude in ("", SWAP)
    )
    assert (theirs[0].split(".")[0], ours[0].split(".")[0]) == ("onnxruntime", "chervil")
    return theirs[1:], ours[1:]


def vowels():
    """Two stretches of a synthetic voice between silences, at 16 kHz."""
    time = np.arange(20_000) / 16_000
    pitch = 125 + 25 * np.sin(5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / 16_000
    formants = 500 + 230 * np.sin(23 * time), 1500 + 500 * np.sin(17 * time), 2500
    voice = sum(np.sin(k * phase) / (1 + ((k * pitch - f) / 70) ** 2) / k for k in range(1, 30) for f in formants)
    voice *= np.sin(13 * time) ** 2 + 0.2
    audio = np.concatenate([np.zeros(8000), voice, np.zeros(16_000), voice[::-1], np.zeros(8000)])
    return (audio + np.random.default_rng(0).normal(0, 1e-3, audio.size)).astype(np.float32)


def test_fastembed(lacking):
    from huggingface_hub import hf_hub_download

    if not find_spec("fastembed"):
        lacking("fastembed is not installed")
    repository = "Xenova/all-MiniLM-L6-v2"
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx")
    try:
        paths = [Path(hf_hub_download(repository, name)) for name in names]
    except Exception as error:
        lacking(f"MiniLM cannot be downloaded: {error}")
    [theirs], [ours] = with_each_runtime(FASTEMBED, repository, paths[0].parent)
    assert np.shape(theirs) == (6, 384)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def test_silero_vad(tmp_path, lacking):
    if not (find_spec("silero_vad") and find_spec("torch")):
        lacking("silero-vad or PyTorch is not installed")
    np.save(tmp_path / "audio.npy", vowels())
    (their_spans, their_chances), (spans, chances) = with_each_runtime(SILERO, tmp_path / "audio.npy")
    assert all(their_spans)
    assert spans == their_spans
    np.testing.assert_allclose(chances, their_chances, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["silero_vad.onnx", "silero_vad_16k_op15.onnx"])
def test_the_models_of_silero_vad(name, lacking):
    """This needs only the package's files, and so no PyTorch."""
    package = find_spec("silero_vad") or lacking("silero-vad is not installed")
    path, audio = Path(package.origin).parent / "data" / name, vowels()

    def listen(session):
        state, rate = np.zeros((2, 1, 128), np.float32), np.array(16_000)
        for start in range(0, audio.size - 576, 512):
            chance, state = session.run(None, {"input": audio[None, start : start + 576], "state": state, "sr": rate})
            yield chance.item()

    theirs, ours = (module.InferenceSession(path) for module in (onnxruntime, chervil.onnxruntime))
    assert described(ours) == described(theirs)
    expected = list(listen(theirs))
    assert min(expected) < 0.1 < 0.9 < max(expected)
    np.testing.assert_allclose(list(listen(ours)), expected, rtol=0, atol=1e-4)
