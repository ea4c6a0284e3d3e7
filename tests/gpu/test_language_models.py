"""A tiny decoder on each kind of GPU, from its file to its tokens."""

import gpus
import numpy as np
import pytest
from kernel_harness import on_each_kind
from llm_models import PROMPT, Type, assert_close, evaluated_logits, save_gguf, tiny_model

import chervil


@on_each_kind()
@pytest.mark.filterwarnings("error::RuntimeWarning")  # which a CPU fallback gives
@pytest.mark.parametrize(("family", "kind"), [("qwen2", Type.Q4_0), ("mistral", Type.Q5_1), ("llama", Type.F16)])
def test_a_decoder_gives_the_evaluators_logits_and_tokens(tmp_path, on, family, kind):
    driver = gpus.driver_for(on)
    path = save_gguf(tiny_model(family), tmp_path / "model.gguf", lambda name: kind)
    model = chervil.language_model(path, device=on)
    tokens = list(model.generate_ids(PROMPT, max_tokens=5, stop_ids=()))
    expected, built = evaluated_logits(path, PROMPT + tokens), driver.shaders_built
    assert tokens == np.argmax(expected[-6:-1], 1).tolist()
    assert_close(model.logits(PROMPT + tokens), expected)
    assert driver.shaders_built == built
