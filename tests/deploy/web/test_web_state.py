"""JavaScript's state, against runs that are fed by hand."""

import re

import numpy as np
import pytest
from deploy.web.exported import every_backend, model_of, tensors
from formats.test_tflite_variables import feeds_and_sums, running_sum
from kernel_harness import assert_close, noise
from onnx.reference import ReferenceEvaluator

from benchmarks import networks
from chervil.deploy import web
from chervil.deploy.export_model import ExportModel

# A cache that grows, and a recurrent state whose width only a check tells.
STREAM = model_of("""g (int64[b, n] ids, float[b, 2, t, 4] past, float[b, width] h)
    => (float[b, 2, 1, 4] y, float[b, 2, all, 4] present, float[b, 3] next)
    <float[3, 8] table = {1, 2, 3, 4, 5, 6, 7, 8, 0, -1, -2, -3, -4, -5, -6, -7, 9, 7, 5, 3, 1, 2, 4, 6},
     float[3, 3] w = {0, 1, 0, 0, 0, 1, 0.5, 0, 0}, float[3] bias = {1, 2, 3}, int64[4] heads = {0, 0, 2, 4},
     int64[1] two = {2}> {
    rows = Gather(table, ids)
    split = Reshape(rows, heads)
    new = Transpose<perm = [0, 2, 1, 3]>(split)
    present = Concat<axis = 2>(past, new)
    y = ReduceSum(present, two)
    next = Gemm(h, w, bias) }""")
PAIRS = {"present": "past", "next": "h"}

STEPS = """async (folder, backend, pairs, steps) => {
  const model = await (await import(folder + "model.js")).load({ backend });
  const states = [model.state(pairs ?? undefined), model.state(pairs ?? undefined)];
  const answers = [];
  for (const [number, action] of steps) {
    const state = states[number];
    if (action === "reset") answers.push(await state.reset());
    else if (action === "read") answers.push(await state.read());
    else answers.push(await model.run(action, { state }).catch(String));
  }
  await model.dispose();
  return answers;
}"""


def arrays(answer):
    return {name: x["data"].reshape(x["shape"]) for name, x in answer.items()}


@pytest.fixture(scope="module")
def files():
    return web.export(ExportModel(STREAM, name="model"))


@every_backend
def test_states_carry_their_own_tensors(page, files, backend):
    reference, empty = ReferenceEvaluator(STREAM), {"past": np.zeros((2, 2, 0, 4), "f"), "h": np.zeros((2, 3), "f")}
    prompt, token, wrong = ({"ids": np.array(x)} for x in ([[0, 1, 2], [2, 2, 1]], [[1], [0]], [[3], [0]]))
    steps = [(0, prompt), (1, token), *[(0, token), (1, prompt)] * 4, (0, wrong), (0, "read"), (0, token)]
    steps += [(1, token | {"past": noise((2, 2, 5, 4))}), (1, "read"), (0, "reset"), (0, token), (1, token)]
    actions = [(number, x if isinstance(x, str) else tensors(x)) for number, x in steps]
    held = [empty, empty]
    for (number, action), answer in zip(steps, page.call(STEPS, page.serve(files), backend, PAIRS, actions)):
        if action is wrong:
            assert re.match("InputError: .*index 3 is out of range", answer)
        elif action == "reset":
            held[number] = empty
        elif action == "read":
            np.testing.assert_equal(arrays(answer), held[number])
        else:
            y, *carried = reference.run(None, held[number] | action)
            held[number] = dict(zip(("past", "h"), carried))
            assert list(answer) == ["y"]
            assert_close(arrays(answer)["y"], y)


@every_backend
def test_a_state_without_pairs_carries_the_models_variables(page, backend):
    files, (feeds, sums) = web.export(ExportModel(bytes(running_sum()), name="model"), [backend]), feeds_and_sums()
    steps = [
        *((0, tensors(x)) for x in feeds),
        (0, "read"),
        (1, tensors(feeds[0])),
        (0, "reset"),
        (0, tensors(feeds[0])),
    ]
    answers = page.call(STEPS, page.serve(files), backend, None, steps)
    got = [y for answer in answers if answer for y in arrays(answer).values()]
    assert_close(np.stack(got), sums[[0, 1, 2, 2, 0, 0]])


def test_a_decoder_gives_onnx_runtimes_tokens(page):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, prompt = networks.decoder(layers=2, heads=3, depth=8, vocabulary=64), [5, 9, 2]
    session, tokens = onnxruntime.InferenceSession(model.SerializeToString()), list(prompt)
    pairs = {x.name: x.name.replace("present", "past_key_values") for x in model.graph.output if x.name != "logits"}
    empty = dict.fromkeys(pairs.values(), np.zeros((1, 3, 0, 8), "f"))
    for _ in range(20):
        tokens.append(int(session.run(["logits"], {"input_ids": np.array([tokens]), **empty})[0][0, -1].argmax()))
    script = """async (folder, pairs, ids) => {
      const model = await (await import(folder + "model.js")).load();
      const [state, tokens] = [model.state(pairs), [...ids]];
      for (let n = 0; n < 20; n++, tokens.push(...ids)) {
        const { logits } = await model.run({ input_ids: { data: ids, shape: [1, ids.length] } }, { state });
        const last = logits.data.subarray(-logits.shape[2]);
        ids = [last.indexOf(Math.max(...last))];
      }
      return tokens;
    }"""
    assert (
        page.call(script, page.serve(web.export(ExportModel(model, name="model"), ["wasm"])), pairs, prompt) == tokens
    )
    assert len(set(tokens)) > 6


def test_misuse_is_named(page, files):
    script = """async (folder, pairs, ids) => {
      const { load } = await import(folder + "model.js");
      const [model, other] = [await load(), await load()];
      const state = model.state(pairs);
      await model.run({ ids }, { state });
      const tries = [undefined, { present: "cache" }, { present: "h" }, { present: "past", y: "past" }]
        .map((x) => async () => model.state(x));
      tries.push(() => other.run({ ids }, { state }), () => model.run({ ids: { ...ids, shape: [2, 1] } }, { state }));
      return Promise.all(tries.map((attempt) => attempt().catch(String)));
    }"""
    errors = page.call(script, page.serve(files), PAIRS, {"data": [0, 1], "shape": [1, 2]})
    patterns = ["needs pairs", "no input 'cache'", "cannot be fed", "two outputs", "of this model", "'past'.* 1 for b"]
    assert all(re.match(f"InputError: .*{x}", error) for x, error in zip(patterns, errors, strict=True)), errors
