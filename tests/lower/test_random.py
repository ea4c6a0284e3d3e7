"""Seeded random graphs: compiled, fenced and on several threads, against the evaluator."""

import pytest
from kernel_harness import Compiled
from random_graphs import SIZES, assert_close, random_graph

from chervil.ir.evaluate import evaluate


@pytest.mark.parametrize("seed", range(120))
def test_compiled_graph_agrees_with_the_evaluator(seed):
    case = random_graph(seed, symbolic=seed % 3 > 0)
    compiled = Compiled(case.graph, ("avx512", "avx2", "sse2", None)[seed % 4])
    for number, sizes in enumerate(SIZES):
        inputs = case.inputs(sizes, special=number == 4 and seed % 2 == 0)
        expected = evaluate(case.graph, inputs)
        assert_close(compiled.run_fenced(inputs, number % 2, 2), expected)
        assert_close(compiled.run(inputs), expected)
