"""A tiny decoder on each kind of GPU, from its file to its tokens."""

from contextlib import ExitStack
from unittest import mock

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
    steps = model.generate_ids(PROMPT, max_tokens=5, stop_ids=())
    tokens = [next(steps) for _ in range(3)]
    names = ["cuGraphLaunch", "cuStreamSynchronize", "cuLaunchKernel", "cuGraphExecKernelNodeSetParams"]
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(driver.api, name, wraps=getattr(driver.api, name)))
            for name in names * (on == "cuda")
        ]
        tokens += steps
    if spies:  # a step is one graph and one wait, and updates only the nodes that take the length
        *counts, updates = (spy.call_count / 2 for spy in spies)
        assert counts == [1, 1, 0] and updates <= 1 + 2 * 4
    expected, built = evaluated_logits(path, PROMPT + tokens), driver.shaders_built
    assert tokens == np.argmax(expected[-6:-1], 1).tolist()
    assert_close(model.logits(PROMPT + tokens), expected)
    assert driver.shaders_built == built
