"""Language models beside each file's own runtime: llama.cpp for GGUF, and onnxruntime-genai for its folders."""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, groupby, islice, product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import language_runners as runners
from benchmarks import results
from benchmarks.results import Row, timing
from benchmarks.tables import numbers, print_table

_WORDS = [
    "the",
    "old",
    "man",
    "and",
    "his",
    "dog",
    "went",
    "down",
    "to",
    "the",
    "sea",
    "in",
    "a",
    "small",
    "boat",
]  # a token each
_WINDOW = 512
_PACKAGES = {"llama.cpp": "llama-cpp-python", "genai": "onnxruntime-genai"}


def speed(settings):
    """Tokens a second for a prompt of seeded ids and for greedy steps after it. The median of interleaved rounds."""
    for path, threads in product(settings.models, settings.threads):
        with _opened(path, threads, _context(settings)) as processes:
            turns = [[], []]
            for seed in range(settings.rounds + 1):  # a new prompt each time, so that no prefix is reused
                ids = np.random.default_rng(seed).integers(0, settings.vocabulary, settings.prompt).tolist()
                for process, own in zip(processes, turns):
                    time.sleep(0.2)  # until the other's threads have stopped spinning
                    own.append(process.submit(runners.rates, ids if seed else ids[:8], settings.steps).result())
        ours, theirs = ([statistics.median(x) for x in zip(*own[1:])] for own in turns)
        cells = (f"{a:.0f} / {b:.0f}: {a / b:.2f}" for a, b in zip(ours, theirs))
        row = _row(path) | {"Threads": threads} | dict(zip(("Prompt", "Decoding"), cells))
        kinds = (("prompt", settings.prompt), ("decoding", settings.steps))
        per_token = (_by_runtime(path, 1 / a, 1 / b) for a, b in zip(ours, theirs))
        yield Row(row, *(timing(row["File"], case, threads, x, tokens=n) for (case, n), x in zip(kinds, per_token)))


def start(settings):
    """From process start to the first token after a text, with a warm cache, and peak memory. Linux only."""
    text, context = " ".join(islice(cycle(_WORDS), settings.prompt)), _context(settings)
    for path, threads in product(settings.models, settings.threads):
        turns = [[], []]
        for _, (runtime, own) in product(range(settings.rounds + 1), zip(_runtimes(path), turns)):
            began, command = time.time(), [sys.executable, runners.__file__, runtime, path, f"{threads}", f"{context}"]
            ended, peak = subprocess.run([*command, text], check=True, stdout=subprocess.PIPE).stdout.split()
            own.append((float(ended) - began, int(peak) / 1e6))
        (seconds, size), (their_seconds, their_size) = (map(statistics.median, zip(*own[1:])) for own in turns)
        row = _row(path) | {"Threads": threads}
        row["Seconds"] = f"{seconds:.2f} / {their_seconds:.2f}: {seconds / their_seconds:.2f}"
        row["MB"] = f"{size:.0f} / {their_size:.0f}: {size / their_size:.2f}"
        times, sizes = _by_runtime(path, seconds, their_seconds), _by_runtime(path, 1e6 * size, 1e6 * their_size)
        yield Row(row, timing(row["File"], f"prompt{settings.prompt}", threads, times, bytes=sizes))


def quality(settings):
    """The mean KL divergence from transformers in float32, on windows of Python's language reference."""
    for checkpoint, paths in groupby(settings.models, lambda path: settings.reference or path.parent / "checkpoint"):
        if not (settings.reference or checkpoint.is_dir()):
            raise SystemExit(f"quality needs --reference, or the checkpoint in {checkpoint}")
        yield from _divergences(checkpoint, paths, settings)


def _divergences(checkpoint, paths, settings):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    texts = (tokenizer.encode(" ".join(text.split())) for _, text in sorted(topics.items()))
    windows = [ids[: settings.prompt] for ids in texts if len(ids) >= settings.prompt][: settings.rounds]
    reference = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        wanted = [reference(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in windows]

    def divergence(process, ids, log_p):
        log_q = torch.from_numpy(process.submit(runners.logits, ids).result()).log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()

    for path in paths:
        with _opened(path, max(settings.threads), settings.prompt + 1, True) as processes:
            ours, theirs = (statistics.mean(divergence(x, *pair) for pair in zip(windows, wanted)) for x in processes)
        row = _row(path) | {"Tokens": sum(map(len, windows))}
        row["KL divergence"] = f"{ours:.5f} / {theirs:.5f}: {ours / theirs:.2f}"
        yield Row(row, {"model": row["File"], "tokens": row["Tokens"], "divergence": _by_runtime(path, ours, theirs)})


def _context(settings):
    return -(-(settings.prompt + settings.steps + 1) // _WINDOW) * _WINDOW


def _runtimes(path):
    return "chervil", "genai" if path.is_dir() else "llama.cpp"


def _by_runtime(path, *values):
    return dict(zip(_runtimes(path), values))


def _models_in(path):
    """A folder that holds each model's files in a folder of its own stands for them all."""
    return sorted([*path.glob("*/*.gguf"), *(x.parent for x in path.glob("*/*/genai_config.json"))]) or [path]


def _row(path):
    return {"File": f"{path.parent.name}/{path.name}", "Peer": _runtimes(path)[1]}


@contextmanager
def _opened(path, *options):
    with ExitStack() as stack:
        processes = []
        for runtime in _runtimes(path):
            processes.append(stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
            processes[-1].submit(runners.open_model, runtime, path, *options).result()
        yield processes


def main(arguments=None):
    measures = {measure.__name__: measure for measure in (speed, start, quality)}
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument(
        "models", nargs="+", type=Path, help="GGUF files, onnxruntime-genai folders, or FOLDER/language"
    )
    parser.add_argument("--threads", type=numbers, default=[1, 2])
    parser.add_argument("--prompt", type=int, default=256, help="tokens, in a prompt or a window of text")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="or windows of text")
    parser.add_argument("--vocabulary", type=int, default=30000, help="seeded ids are below this")
    parser.add_argument(
        "--reference", help="the checkpoint that the files were made of; default: checkpoint/ beside them"
    )
    results.add_option(parser, "language_MEASURE")
    settings = parser.parse_args(arguments)
    settings.models = [model for path in settings.models for model in _models_in(path)]
    print(f"{measures[settings.measure].__doc__} Each cell is Chervil / the peer: their ratio.\n")
    rows = print_table(measures[settings.measure](settings))
    if settings.record:
        peers = results.versions(*sorted({_PACKAGES[row["Peer"]] for row in rows}))
        results.record(settings.record.replace("MEASURE", settings.measure), rows, peers)


if __name__ == "__main__":
    main()
