"""A language model in Chervil, llama.cpp or onnxruntime-genai. Each runs in a process of its own.

Nothing but NumPy is imported until it is asked for, so that a runtime's start-up time and memory are its own.
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np


class Chervil:
    def __init__(self, path, threads, context, keeps_logits=False):
        import chervil

        self._model = chervil.language_model(path, threads=threads, context=context)
        self.logits = self._model.logits

    def tokens(self, ids):
        return self._model.generate_ids(ids, temperature=0, stop_ids=())

    def first_text(self, text):
        return next(self._model.generate(text, temperature=0))


class LlamaCpp:
    def __init__(self, path, threads, context, keeps_logits=False):
        from llama_cpp import Llama

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "logits_all": keeps_logits}
        self._model = Llama(str(path), n_ctx=context, verbose=False, **options)

    def tokens(self, ids):
        """The package's sampler is slow, so this takes the logits from the library."""
        import llama_cpp

        self._model.reset()
        while True:
            self._model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).argmax())]
            yield ids[0]

    def first_text(self, text):
        return self._model.detokenize([next(self.tokens(self._model.tokenize(text.encode())))])

    def logits(self, ids):
        self._model.reset()
        self._model.eval(ids)
        return self._model.scores[: len(ids)].copy()


class GenAi:
    def __init__(self, path, threads, context, keeps_logits=False):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai

        self._genai, self._context, config = onnxruntime_genai, context, onnxruntime_genai.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = onnxruntime_genai.Model(config)

    def _generator(self, ids):
        options = self._genai.GeneratorParams(self._model)
        options.set_search_options(max_length=self._context, min_length=self._context, do_sample=False)
        generator = self._genai.Generator(self._model, options)
        generator.append_tokens(np.array(ids, np.int32))
        return generator

    def tokens(self, ids):
        generator = self._generator(ids)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def first_text(self, text):
        tokenizer = self._genai.Tokenizer(self._model)
        return tokenizer.decode(np.array([next(self.tokens(tokenizer.encode(text)))], np.int32))

    def logits(self, ids):
        return self._generator(ids).get_output("logits")[0].astype(np.float32)


RUNTIMES = {"chervil": Chervil, "llama.cpp": LlamaCpp, "genai": GenAi}
_opened = []


def open_model(runtime, *arguments):
    _opened.append(RUNTIMES[runtime](*arguments))


def logits(ids):
    return _opened[0].logits(ids)


def rates(ids, count):
    """Tokens a second, of the prompt and of `count` steps after it."""
    began, tokens = time.perf_counter(), _opened[0].tokens(ids)
    next(tokens)
    first = time.perf_counter()
    steps = len(list(islice(tokens, count)))
    return len(ids) / (first - began), steps / (time.perf_counter() - first)


if __name__ == "__main__":  # prints the time of the first token, and the peak memory in bytes
    runtime, path, threads, context, prompt = sys.argv[1:]
    RUNTIMES[runtime](path, int(threads), int(context)).first_text(prompt)
    now, status = time.time(), Path("/proc/self/status").read_text()
    print(now, 1024 * int(status.partition("VmHWM:")[2].split()[0]))
