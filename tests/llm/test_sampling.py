"""The sampler against transformers' logits processors."""

import numpy as np
import pytest

from chervil import ModelError
from chervil.llm.sampling import Sampler, Sampling, candidates, penalized, recommended

torch, oracle = map(pytest.importorskip, ("torch", "transformers.generation.logits_process"))

PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
OPTIONS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 3000},
    {"top_k": 10**9},
    {"top_p": 0.0},
    {"top_p": 0.5, "temperature": 0.5},
    {"top_p": 0.9, "temperature": 2.0},
    {"min_p": 0.01},
    {"min_p": 1.0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.3},
]


def probabilities(logits, sampling, seen):
    steps = [
        oracle.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        oracle.TemperatureLogitsWarper(sampling.temperature),
        oracle.TopKLogitsWarper(sampling.top_k or len(logits)),
        oracle.TopPLogitsWarper(sampling.top_p),
        oracle.MinPLogitsWarper(sampling.min_p),
    ]
    scores = oracle.LogitsProcessorList(steps)(torch.tensor(seen)[None], torch.tensor(logits).double()[None])
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize("size", [7, 1030, 151_936])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_distribution(options, size):
    logits, sampling = np.random.default_rng(0).normal(0, 3, size).astype(np.float32), Sampling(**PLAIN | options)
    logits[0], logits[-1] = -np.inf, logits.max() + 0.5  # the last lies beyond the whole groups
    seen = np.argsort(logits)[[1, -1, -3]]
    ids, weights = candidates(penalized(logits, seen, sampling.repetition_penalty), sampling)
    found = np.zeros(size)
    found[ids] = weights / weights.sum(dtype=np.float64)
    assert np.abs(found - probabilities(logits, sampling, seen)).sum() < 1e-4


def test_draws_follow_the_distribution_and_the_seed():
    logits, sampling = np.array([1, -np.inf, 2, 0, -3, 1.5], np.float32), Sampling(**PLAIN | {"top_k": 4})

    def draws(seed):
        sample = Sampler(sampling, seed, [0])
        return [sample(logits) for _ in range(2000)]

    shares = np.bincount(first := draws(1), minlength=6) / 2000
    np.testing.assert_allclose(shares, probabilities(logits, sampling, [0]), rtol=0.2)
    assert first == draws(1) != draws(2)
    assert draws(None) != draws(None)


def test_the_penalty_covers_the_prompt_and_the_reply():
    sample = Sampler(Sampling(temperature=0, repetition_penalty=2), None, [0, 0])
    assert [sample(np.array([5, 4, 3, 1], np.float32)) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"temperature": 5e-324}, {"repetition_penalty": 1e-300}, {"temperature": 1e300}])
def test_extreme_options(options):
    logits = np.array([-np.inf, 9, -np.inf], np.float32)
    assert Sampler(Sampling(**PLAIN | options), 0, [1])(logits) == 1


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[3, np.nan, 9], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_no_numbers(logits, temperature):
    with pytest.raises(ModelError, match="logits hold"):
        Sampler(Sampling(temperature), 0, [0])(np.array(logits, np.float32))


def test_what_a_generation_config_recommends():
    assert recommended({"do_sample": True, "temperature": 0.6, "top_p": None, "pad": 2}) == {"temperature": 0.6}
    assert recommended({"do_sample": False, "temperature": 0.6, "top_k": -1}) == {"temperature": 0, "top_k": 0}
