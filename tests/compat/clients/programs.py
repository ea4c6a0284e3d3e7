"""A short program for each client, which knows nothing of Chervil: `python programs.py NAME PATHS...`.

Each is given local files, so no client downloads anything. The last line of output is JSON.
"""

import json
import os
import shutil
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np

TEXTS = ["Chervil is a herb.", "", "Le cerfeuil est une plante aromatique, très cultivée. " * 9, "x", "A compiler?"]
SENTENCE = "The quick brown fox jumps over the lazy dog."


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, folder, specific_model_path=folder, local_files_only=True)
    return {"vectors": [*model.embed(TEXTS, batch_size=3), *model.query_embed("Which herb?")]}


def silero_vad(audio):
    import torch
    from silero_vad import get_speech_timestamps, get_speech_timestamps_sequence, load_silero_vad

    audio = torch.from_numpy(np.load(audio))
    model, whole = load_silero_vad(onnx=True), load_silero_vad(sequence=True)
    spans = [get_speech_timestamps(audio[::step], model, sampling_rate=16000 // step) for step in (1, 2)]
    spans.append(get_speech_timestamps_sequence(audio.numpy(), whole))
    return {"spans": spans, "chances": model.audio_forward(torch.stack([audio, audio.flip(0)]), 16000)}


def faster_whisper(audio):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    audio = np.load(audio)
    spans = get_speech_timestamps(audio, VadOptions(min_silence_duration_ms=300, speech_pad_ms=30))
    return {"spans": spans, "chances": get_vad_model()(audio[: audio.size // 512 * 512])}


def magika():
    from magika import Magika

    rows = [{"id": n, "name": f"herb {n}", "edible": n % 2 == 0} for n in range(40)]
    table = "id,name,edible\n" + "".join(f"{x['id']},{x['name']},{x['edible']}\n" for x in rows)
    contents, model = [Path(json.decoder.__file__).read_text(), json.dumps(rows), table], Magika()
    results = [model.identify_bytes(text.encode()) for text in contents]
    return {"labels": [str(x.output.label) for x in results], "scores": [x.score for x in results]}


def nudenet(*images):
    from nudenet import NudeDetector

    detector = NudeDetector()
    found = [detector.detect(images[0]), *detector.detect_batch(images)]
    return {
        "boxes": [[(x["class"], x["box"]) for x in image] for image in found],
        "scores": [x["score"] for image in found for x in image],
    }


def insightface(folder, image):
    import pickle

    import cv2
    from insightface.app import FaceAnalysis

    app = FaceAnalysis(folder)
    app.prepare(ctx_id=-1)
    faces = app.get(cv2.imread(image), max_num=3)
    revived = pickle.loads(pickle.dumps(app.models["recognition"].session))  # its own subclass of the session
    return {
        "boxes": [face.bbox for face in faces],
        "scores": [face.det_score for face in faces],
        "vectors": [face.normed_embedding for face in faces],
        "shape": revived.get_outputs()[0].shape,
    }


def rembg(model, image):
    os.environ["U2NET_HOME"] = os.path.dirname(model)
    from PIL import Image
    from rembg import new_session, remove

    cutout = remove(Image.open(image), session=new_session("u2net_custom", model_path=model))
    return {"alpha": np.asarray(cutout.getchannel("A"))}


def chromadb(folder):
    import chromadb
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    with tempfile.TemporaryDirectory() as home:
        ONNXMiniLM_L6_V2.DOWNLOAD_PATH, own = Path(home), Path(home, "onnx")
        shutil.copytree(folder, own)
        shutil.move(own / "onnx" / "model.onnx", own)
        (own / "vocab.txt").touch()  # only looked for
        documents = chromadb.Client(chromadb.Settings(anonymized_telemetry=False)).create_collection("notes")
        documents.add(ids=["herb", "tool", "town"], documents=[TEXTS[0], "LLVM compiles code.", "Paris is a city."])
        found = documents.query(query_texts=["a plant for the kitchen"], n_results=3)
        return {"ids": found["ids"][0], "vectors": documents.get(include=["embeddings"])["embeddings"]}


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"file_name": "onnx/model.onnx"})
    return {"vectors": model.encode(TEXTS, batch_size=3, normalize_embeddings=True)}


def optimum_features(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    load = ORTModelForFeatureExtraction.from_pretrained
    models = [load(folder, subfolder="onnx", file_name="model.onnx", use_io_binding=x) for x in (False, True)]
    return {"states": [model(**tokens).last_hidden_state for model in models]}


def optimum_decoder(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")
    prompts = tokenizer(["The capital of France is", "Once"], padding=True, return_tensors="pt")
    model, texts = ORTModelForCausalLM.from_pretrained(folder), []
    for model.use_io_binding, beams in ((False, 1), (True, 1), (False, 3)):
        texts += tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=24, num_beams=beams, do_sample=False))
    return {"texts": texts, "logits": model(**prompts).logits[:, -1]}


def optimum_whisper(folder, speech):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    with wave.open(speech) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15, file.getframerate()
    audio = np.interp(np.arange(0, samples.size, rate / 16_000), np.arange(samples.size), samples)
    processor, texts = AutoProcessor.from_pretrained(folder), []
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    for merged, bound in ((True, False), (False, False), (False, True)):
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=merged, use_io_binding=bound)
        texts += processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)
    return {"texts": texts}


def onnx_asr(folder, speech):
    import onnx_asr

    model = onnx_asr.load_model("whisper", folder)
    return {"texts": [model.recognize(speech), *model.recognize([speech, speech], language="en")]}


def piper(voice, speech=None):
    from piper import PiperVoice, SynthesisConfig

    voice, steady = PiperVoice.load(voice), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    if speech:
        with wave.open(speech, "wb") as file:
            voice.synthesize_wav(SENTENCE, file, steady)
    chunks = voice.synthesize(f"{SENTENCE} Chervil is a herb. Is it?", steady)
    [noisy] = voice.synthesize(SENTENCE)  # its noise comes from the runtime
    return {"audio": np.concatenate([x.audio_float_array for x in chunks]), "loudness": noisy.audio_float_array.std()}


def _run(name, *paths):
    import onnxruntime

    def recorded(self, *arguments, **keywords):
        start(self, *arguments, **keywords)
        stores.append(self._model.store if hasattr(self, "_model") else None)

    start, stores = onnxruntime.InferenceSession.__init__, []
    onnxruntime.InferenceSession.__init__ = recorded
    results = globals()[name](*paths)
    report = {
        "runtime": onnxruntime.InferenceSession.__module__.partition(".")[0],
        "plans": [store and store.compilations + store.cache_hits for store in stores],
    }
    print("\n" + json.dumps([report, results], default=lambda x: x.tolist()))


if __name__ == "__main__":
    _run(*sys.argv[1:])
