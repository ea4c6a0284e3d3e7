"""`chervil.language_model` on a tiny model, against transformers."""

import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import pytest
import transformers
from llm.vocabularies import CHATML, byte_level, byte_level_metadata, save_chat_model
from llm_models import assert_close, reference_logits, save_checkpoint, save_gguf, tiny_model, torch

import chervil
from chervil import InputError, ModelError, UnsupportedError
from chervil.llm import kv_cache
from chervil.runtime.model import CompiledModel

IDS = np.random.default_rng(0).integers(3, 320, 1100).tolist()
HELLO = [{"role": "user", "content": "the cat 🦙"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint")


@pytest.fixture(scope="module")
def oracle(folder):
    return save_chat_model(folder)


@pytest.fixture(scope="module")
def gguf_file(oracle, tmp_path_factory):
    """Its BOS is to be added, and its template writes one too."""

    def add_tokenizer(writer, tensors):
        metadata = byte_level_metadata(byte_level(size=320), "gpt-2")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        for key in ("tokens", "token_type", "merges"):
            writer.add_array(f"tokenizer.ggml.{key}", metadata[f"tokenizer.ggml.{key}"])
        writer.add_bos_token_id(0)
        writer.add_add_bos_token(True)
        writer.add_chat_template("{{ bos_token }}" + CHATML)
        writer.add_sampling_top_k(1)

    return save_gguf(oracle, tmp_path_factory.mktemp("gguf") / "m.gguf", edit=add_tokenizer)


@pytest.fixture
def model(folder, oracle):
    return chervil.language_model(folder, threads=1)


@pytest.fixture
def copy(folder, oracle, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def runs(monkeypatch):
    """The number of tokens, and of rows of logits, in each run of a decoder."""
    seen, run = [], CompiledModel.run

    def counted(self, feed, state):
        seen.append((feed["ids"].size, len(feed["rows"])))
        return run(self, feed, state)

    monkeypatch.setattr(CompiledModel, "run", counted)
    return seen


def assert_greedy(oracle, prompt, reply):
    """Each token is the likeliest, as far as the float16 KV cache can tell."""
    logits = reference_logits(oracle, prompt + reply)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(logits[range(len(reply)), reply], logits.max(axis=1), atol=0.01)


def greedy(model, prompt, length=8):
    reply = list(model.generate_ids(prompt, length, stop_ids=()))
    assert len(reply) == length
    return reply


def test_a_long_prompt_runs_in_chunks(model, oracle, runs):
    assert_close(logits := model.logits(np.array(IDS)), reference_logits(oracle, IDS))
    assert logits.dtype == np.float32
    assert_greedy(oracle, IDS[1:], greedy(model, IDS[1:], 2))
    assert runs == [(512, 512), (512, 512), (76, 76), (512, 1), (512, 1), (75, 1), (1, 1)]


def test_only_what_is_read_is_computed(model, runs):
    reply = model.generate_ids(IDS[:5], stop_ids=())
    assert list(model.generate_ids(IDS[:5], max_tokens=0)) == runs == []
    assert list(islice(reply, 3)) == reply.ids
    assert (runs, reply.finish_reason) == ([(5, 1), (1, 1), (1, 1)], None)


def test_a_later_call_reuses_the_common_prefix(model, oracle, runs):
    abandoned = model.generate_ids(IDS[:30], stop_ids=())
    turn = IDS[:30] + list(islice(abandoned, 4)) + IDS[40:45]
    for prompt, new in ((turn, 6), (IDS[:20] + IDS[50:53], 3), (IDS[:10], 1), (IDS[100:107], 7)):
        runs.clear()
        assert_greedy(oracle, prompt, greedy(model, prompt))
        assert runs == [(new, 1)] + [(1, 1)] * 7


@pytest.mark.rotate("webgpu", "opencl", "cuda")
def test_a_prefix_is_reused_on_a_gpu(folder, oracle, gpu):
    model = chervil.language_model(folder, gpu)
    for prompt in (IDS[:20], IDS[:9] + IDS[50:53], IDS[:9] + IDS[100:200]):
        assert_greedy(oracle, prompt, greedy(model, prompt, 4))


def test_replies_that_take_turns(model, oracle, runs):
    prompts = [IDS[:9], IDS[:6] + IDS[20:30], IDS[40:44]]
    replies = [model.generate_ids(prompt, stop_ids=()) for prompt in prompts]
    for _ in range(10):
        list(map(next, replies))
    assert sum(tokens > 1 for tokens, _ in runs) == 5  # each runs its prompt again at most once
    assert_close(model.logits(IDS[60:70]), reference_logits(oracle, IDS[60:70]))
    for prompt, reply in zip(prompts, replies):
        next(reply)
        assert_greedy(oracle, prompt, reply.ids)


def test_threads(model, oracle):
    prompts = [IDS[:4] + IDS[10 * n : 11 * n] for n in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        for prompt, reply in zip(prompts, pool.map(lambda prompt: greedy(model, prompt, 30), prompts)):
            assert_greedy(oracle, prompt, reply)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a generator that is being freed
def test_an_interrupt_at_any_moment(model):
    """Python takes a signal when a function starts, or when one in C returns."""
    first, second = IDS[:12], IDS[:6] + IDS[20:24]
    expected = [greedy(model, prompt, 3) for prompt in (second, first)]

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:
            raise KeyboardInterrupt

    for moment in count():
        reply, events = model.generate_ids(second, 2, stop_ids=()), count()
        try:
            sys.setprofile(interrupt)
            list(reply)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            break
        assert greedy(model, second + expected[0][:2], 1) == expected[0][2:], moment
        assert greedy(model, first, 3) == expected[1], moment
    assert moment > 100


def test_longrope_changes_the_whole_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "CHUNK", 4)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
    oracle = tiny_model("phi3", rope_scaling=rope, original_max_position_embeddings=12, sliding_window=None)
    model, ids = chervil.language_model(save_checkpoint(oracle, tmp_path)), [x % 96 for x in IDS[:20]]
    for prompt in (ids[:10], ids, ids[:14], ids[:3] + ids, ids[:5]):
        reply = greedy(model, prompt, 6)
        expected = [reference_logits(oracle, prompt + reply[:length])[-1].argmax() for length in range(6)]
        assert reply == expected
    assert_close(model.logits(ids), reference_logits(oracle, ids))


@pytest.mark.parametrize("prompt", ["the cat 🦙", HELLO], ids=["text", "messages"])
def test_text(model, oracle, folder, prompt):
    own = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    encoded = own(prompt) if isinstance(prompt, str) else own.apply_chat_template(prompt, add_generation_prompt=True)
    ids = encoded["input_ids"]
    options = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": [0, 2], "repetition_penalty": 1.5}
    expected = oracle.generate(torch.tensor([ids]), **options)[0, len(ids) :]
    reply = model.generate(prompt, max_tokens=20, temperature=0, repetition_penalty=1.5)
    assert "".join(reply) == own.decode(expected, skip_special_tokens=True)
    assert reply.prompt_ids == ids


def test_a_gguf_file_brings_its_tokenizer_template_and_sampling(gguf_file, model):
    from_gguf = chervil.language_model(gguf_file)
    for prompt in ("the cat", HELLO):
        reply = from_gguf.generate(prompt, 10)
        assert reply.prompt_ids == [0, *model.generate(prompt).prompt_ids]
        assert "".join(reply) == byte_level(size=320).decode(list(model.generate_ids(reply.prompt_ids, 10)))
    ends = set()
    for seed in range(8):
        flat = {"temperature": 100, "top_k": 0, "top_p": 1, "seed": seed}
        ids = list(from_gguf.generate_ids([5], **flat))
        ends.add(list(from_gguf.generate_ids([5], len(ids) + 1, stop_ids=(), **flat))[-1])
    assert ends == {0, 2}  # the file names only the first, and the other is <|im_end|>


def test_stops(model):
    options = {"max_tokens": 20, "temperature": 0}
    text = "".join(whole := model.generate("camelCase", **options))
    assert whole.finish_reason == "max_tokens"
    cut = model.generate("camelCase", stop=["never", stop := text[4:10]], **options)
    assert ("".join(cut), cut.finish_reason) == (text[: text.index(stop)], "stop")
    assert len(cut.ids) < 15
    assert "".join(model.generate("camelCase", stop=stop, **options)) == text[: text.index(stop)]
    reply = model.generate_ids(whole.prompt_ids, stop_ids=[end := whole.ids[5]])
    assert (list(reply), reply.finish_reason) == (whole.ids[: whole.ids.index(end)], "stop")


def test_the_tokenizers_eos_and_a_special_token_as_a_stop_string(model):
    flat, ends = {"temperature": 100, "top_k": 0, "top_p": 1}, set()
    for seed in range(12):
        reply = model.generate("a", stop="<|im_start|>", seed=seed, **flat)
        list(reply)
        endless = list(model.generate_ids(reply.prompt_ids, len(reply.ids) + 1, stop_ids=(), seed=seed, **flat))
        assert endless[:-1] == reply.ids and min(reply.ids) > 2
        ends.add(endless[-1])
    assert ends == {0, 1, 2}


def test_the_generation_config(model, copy):
    ids = model.generate("the cat").prompt_ids
    expected = greedy(model, ids)
    assert len({"".join(model.generate("the cat", 8, seed=seed)) for seed in (1, 1, 2)}) == 2
    (copy / "generation_config.json").write_text(json.dumps({"do_sample": False, "eos_token_id": [0, expected[6]]}))
    list(reply := chervil.language_model(copy).generate("the cat"))
    assert reply.ids == expected[: expected.index(expected[6])]


def test_the_cache_forgets_a_stop_token_that_the_generation_config_drops(model, copy, tmp_path, monkeypatch):
    monkeypatch.setenv("CHERVIL_CACHE_DIR", str(tmp_path / "own cache"))
    expected = greedy(model, model.generate("the cat").prompt_ids)
    for ends, ids in ([0, expected[6]], expected[: expected.index(expected[6])]), ([0], expected[:8]):
        (copy / "generation_config.json").write_text(json.dumps({"do_sample": False, "eos_token_id": ends}))
        list(reply := chervil.language_model(copy).generate("the cat", 8))
        assert reply.ids == ids


def test_the_context(folder, oracle):
    model = chervil.language_model(folder, context=12)
    with pytest.warns(RuntimeWarning, match="context of 12 tokens is full"):
        ids = list(reply := model.generate_ids(IDS[:10], stop_ids=()))
    assert (len(ids), reply.finish_reason) == (3, "context")
    assert greedy(model, IDS[:10], 3) == ids
    for call in (model.generate_ids, model.logits):
        with pytest.raises(InputError, match="has 13 tokens, but the context holds 12"):
            call(IDS[:13])
    with pytest.raises(InputError, match="context=1201 is beyond the 1200 tokens"):
        chervil.language_model(folder, context=1201)
    with pytest.raises(InputError, match="context must be a positive integer"):
        chervil.language_model(folder, context=0)


@pytest.mark.parametrize(
    ("method", "prompt", "options", "message"),
    [
        ("generate", "", {}, "the prompt is empty"),
        ("generate", [], {}, "the prompt is empty"),
        ("generate_ids", [], {}, "the prompt is empty"),
        ("generate", HELLO[0], {}, "a string or a list of messages"),
        ("generate", [1, 2], {}, "a message needs a role and a content"),
        ("generate", [{"role": "user", "content": None}], {}, "a message needs a role and a content"),
        ("generate", [{"role": "robot", "content": "Hi"}], {}, "refuses these messages: Unknown role"),
        ("generate", "a", {"temperature": -1}, "temperature must be a number from 0 up"),
        ("generate", "a", {"temperature": float("nan")}, "temperature must be"),
        ("generate", "a", {"top_k": 0.5}, "top_k must be an integer"),
        ("generate", "a", {"top_p": 95}, "top_p must be a number from 0 to 1"),
        ("generate", "a", {"min_p": "0.1"}, "min_p must be"),
        ("generate", "a", {"repetition_penalty": 0}, "repetition_penalty must be a positive"),
        ("generate", "a", {"max_tokens": -1}, "max_tokens must be"),
        ("generate", "a", {"seed": True}, "seed must be"),
        ("generate", "a", {"stop": [""]}, "stop must be"),
        ("generate", "a", {"stop": [2]}, "stop must be"),
        ("generate_ids", "text", {}, "ids must be a flat sequence of integers"),
        ("generate_ids", [1.0], {}, "ids must be a flat sequence of integers"),
        ("logits", np.ones((1, 3), int), {}, "ids must be a flat sequence of integers"),
        ("logits", [5, -1], {}, "token id -1 is outside the vocabulary"),
        ("generate_ids", [320], {}, "token id 320 is outside the vocabulary .* 0 to 319"),
        ("generate_ids", [3], {"stop_ids": 2}, "stop_ids must be a flat sequence"),
    ],
)
def test_bad_arguments_fail_at_the_call(model, method, prompt, options, message):
    with pytest.raises(InputError, match=message):
        getattr(model, method)(prompt, **options)


def test_ids_need_neither_a_tokenizer_nor_a_template(copy, oracle):
    (copy / "tokenizer_config.json").unlink()
    with pytest.raises(ModelError, match="has no chat template"):
        chervil.language_model(copy).generate(HELLO)
    (copy / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        (model := chervil.language_model(copy)).generate("a")
    assert_greedy(oracle, IDS[:5], greedy(model, IDS[:5]))


@pytest.mark.parametrize(("package", "module"), [("tokenizers", "tokenizer"), ("jinja2", "templates")])
def test_without_the_extra(model, monkeypatch, package, module):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"chervil.llm.{module}", raising=False)
    with pytest.raises(UnsupportedError, match=r"pip install 'chervil\[llm\]'"):
        model.generate(HELLO)


def test_a_release_of_tokenizers_with_another_api(model, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    monkeypatch.delitem(sys.modules, "chervil.llm.tokenizer", raising=False)
    with pytest.raises(UnsupportedError, match=r"tokenizers is at 1.0.1.*pip install 'chervil\[llm\]'"):
        model.generate(HELLO)


def test_a_nan_in_the_weights(tmp_path):
    damaged = tiny_model(vocab_size=320, max_position_embeddings=1200)
    damaged.lm_head.weight.data[7, 0] = np.nan
    model = chervil.language_model(save_checkpoint(damaged, tmp_path))
    for call in (model.logits, lambda ids: next(model.generate_ids(ids))):
        with pytest.raises(ModelError, match="logits hold nan"):
            call([1, 2])


def test_a_model_is_freed_without_the_garbage_collector(folder, oracle, no_gc):
    model = chervil.language_model(folder)
    next(model.generate(HELLO))
    cache = weakref.ref(model._kv_cache)
    del model
    assert cache() is None


WARM_START = """import sys, chervil
def loaded():
    heavy = "gguf onnx ml_dtypes chervil.lower chervil.passes chervil.formats.llm.builder tokenizers jinja2"
    print(*(name for name in heavy.split() if name in sys.modules))
for path in sys.argv[1:]:
    next(chervil.language_model(path).generate_ids([5, 6], stop_ids=()))
loaded()
for path in sys.argv[1:]:
    list(chervil.language_model(path).generate([{"role": "user", "content": "Hi"}], 2))
loaded()"""


def test_a_warm_start_imports_only_what_it_needs(folder, gguf_file):
    for path in (folder, gguf_file):
        list(chervil.language_model(path).generate(HELLO, 2))
    result = subprocess.run([sys.executable, "-c", WARM_START, folder, gguf_file], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["", "tokenizers jinja2"], result.stderr
