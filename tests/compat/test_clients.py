"""Real clients, unchanged, give the same answers under `python -m chervil.onnxruntime` as on ONNX Runtime.

The extra `test` has the light ones. `clients/run` installs and runs them all.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from compat.clients.programs import SENTENCE
from compat.models import described
from PIL import Image
from selection import exhaustive

import chervil.onnxruntime

PROGRAMS = Path(__file__).parent / "clients" / "programs.py"
LIGHT = ("fastembed", "faster_whisper", "magika", "nudenet", "silero_vad", "skimage", "torch")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ANONYMIZED_TELEMETRY": "False"}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), env=os.environ | OFFLINE, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def need(lacking):
    def need(*packages):
        for package in packages:
            if find_spec(package):
                continue
            is_expected = package in LIGHT or os.environ.get("CHERVIL_TEST_ALL_CLIENTS")
            (lacking if is_expected else pytest.skip)(f"{package} is not installed; tests/compat/clients/run has it")

    return need


@pytest.fixture(scope="module", params=["alone", exhaustive("beside_onnxruntime")])
def backend(request):
    """The interpreter that runs Chervil."""
    return request.getfixturevalue("python_without_onnxruntime") if request.param == "alone" else sys.executable


@pytest.fixture
def compare(backend):
    """Runs a program on each runtime, and gives ONNX Runtime's results. Those without a tolerance must be equal."""

    def compare(name, *paths, plans=1, **tolerances):
        commands = [sys.executable], [backend, "-m", "chervil.onnxruntime"]
        (their_report, theirs), (report, ours) = (
            json.loads(output_of(*command, PROGRAMS, name, *paths).splitlines()[-1]) for command in commands
        )
        assert (their_report["runtime"], report["runtime"]) == ("onnxruntime", "chervil")
        assert 0 < max(report["plans"]) <= plans, "a session compiles again for new shapes"
        for key, expected in theirs.items():
            if key in tolerances:
                assert np.shape(ours[key]) == np.shape(expected)
                print(f"{name}: {key} differ by {np.abs(np.subtract(ours[key], expected)).max():.1e}")
                np.testing.assert_allclose(ours[key], expected, rtol=0, atol=tolerances[key], equal_nan=False)
            else:
                assert ours[key] == expected
        return theirs

    return compare


@pytest.fixture(scope="module")
def download(lacking):
    """`download(repository, *names)` is the folder that holds these files."""
    from huggingface_hub import hf_hub_download

    def download(repository, *names):
        try:
            paths = [Path(hf_hub_download(repository, name)) for name in names]
        except Exception as error:
            lacking(f"{repository} cannot be downloaded: {error}")
        return paths[0].parent

    return download


@pytest.fixture(scope="module")
def minilm(download):
    names = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx")
    return download("Xenova/all-MiniLM-L6-v2", *names)


@pytest.fixture(scope="module")
def voice(need, download):
    need("piper")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return download("rhasspy/piper-voices", name, f"{name}.json") / Path(name).name


@pytest.fixture(scope="module")
def speech(voice, tmp_path_factory):
    """SENTENCE, as piper speaks it on ONNX Runtime."""
    output_of(sys.executable, PROGRAMS, "piper", voice, path := tmp_path_factory.mktemp("speech") / "speech.wav")
    return path


@pytest.fixture(scope="module")
def export(need, download, tmp_path_factory):
    def export(repository, task, *names):
        need("optimum")
        source = download(repository, "config.json", "model.safetensors", "tokenizer.json", "vocab.json", *names)
        folder = tmp_path_factory.mktemp("exported")
        output_of(sys.executable, "-m", "optimum.exporters.onnx", "--model", source, "--task", task, folder)
        return folder

    return export


@pytest.fixture(scope="module")
def distilgpt2(export):
    return export("distilbert/distilgpt2", "text-generation-with-past", "merges.txt", "generation_config.json")


@pytest.fixture(scope="module")
def whisper(export):
    names = [f"{x}_config.json" for x in ("generation", "preprocessor", "tokenizer")]
    names += ["merges.txt", "added_tokens.json", "normalizer.json", "special_tokens_map.json"]
    return export("openai/whisper-tiny", "automatic-speech-recognition-with-past", *names)


@pytest.fixture
def photo(need):
    """Of an astronaut, from scikit-image."""
    need("skimage")
    return Path(find_spec("skimage").origin).parent / "data" / "astronaut.png"


@pytest.fixture
def audio(tmp_path):
    np.save(path := tmp_path / "audio.npy", vowels())
    return path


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


def words(text):
    return "".join(x for x in text.lower() if x.isalpha() or x == " ").split()


def test_fastembed(need, compare, minilm):
    need("fastembed")
    assert np.shape(compare("fastembed", minilm, vectors=1e-5)["vectors"]) == (6, 384)


def test_silero_vad(need, compare, audio):
    need("silero_vad", "torch")
    assert all(compare("silero_vad", audio, chances=1e-4)["spans"])


def test_magika(need, compare):
    need("magika")
    assert compare("magika", scores=1e-4)["labels"] == ["python", "json", "csv"]


def test_nudenet(need, compare, photo, tmp_path):
    need("nudenet")
    Image.open(photo).crop((100, 0, 380, 400)).save(portrait := tmp_path / "portrait.png")
    found = compare("nudenet", photo, portrait, scores=1e-4)["boxes"]
    assert [boxes[0][0] for boxes in found] == ["FACE_FEMALE"] * 3


def test_faster_whisper(need, compare, audio):
    need("faster_whisper")
    assert len(compare("faster_whisper", audio, chances=1e-4)["spans"]) == 2


def test_insightface(need, compare, photo, tmp_path):
    need("insightface", "torch")
    from compat.clients.seeded import write_face_models

    write_face_models(tmp_path)
    found = compare("insightface", tmp_path, photo, boxes=1e-2, scores=1e-5, vectors=1e-3)
    assert np.shape(found["vectors"]) == (3, 512)


def test_rembg(need, compare, photo, tmp_path):
    need("rembg", "torch")
    from compat.clients.seeded import write_saliency_model

    write_saliency_model(path := tmp_path / "u2net.onnx")
    assert np.std(compare("rembg", path, photo, alpha=2)["alpha"]) > 10


def test_chromadb(need, compare, minilm):
    need("chromadb")
    assert compare("chromadb", minilm, vectors=1e-5)["ids"][0] == "herb"


def test_sentence_transformers(need, compare, minilm):
    need("sentence_transformers", "optimum")
    assert np.shape(compare("sentence_transformers", minilm, vectors=1e-5)["vectors"]) == (5, 384)


def test_optimum_feature_extraction(need, compare, minilm):
    need("optimum")
    assert np.shape(compare("optimum_features", minilm, states=1e-3)["states"])[::3] == (2, 384)


def test_optimum_decoder(compare, distilgpt2):
    texts = compare("optimum_decoder", distilgpt2, logits=1e-3)["texts"]
    assert texts[:2] == texts[2:4] != texts[4:]


def test_optimum_whisper(compare, whisper, speech):
    assert [words(text) for text in compare("optimum_whisper", whisper, speech, plans=2)["texts"]] == [
        words(SENTENCE)
    ] * 3


def test_onnx_asr(need, compare, whisper, speech):
    need("onnx_asr")
    assert [words(text) for text in compare("onnx_asr", whisper, speech, plans=2)["texts"]] == [words(SENTENCE)] * 3


def test_piper(compare, voice):
    assert np.std(compare("piper", voice, audio=1e-3, loudness=0.08)["audio"]) > 0.05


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
