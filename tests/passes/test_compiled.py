"""Seeded random graphs through the whole compiler: optimised and unoptimised kernels both agree with the evaluator."""

import pytest
from kernel_harness import Compiled
from random_graphs import FOCUS, SIZES, assert_close, random_graph
from selection import seeds

from chervil.ir.evaluate import evaluate
from chervil.passes import optimize


@pytest.mark.parametrize("seed", seeds(5, first=1000))
@pytest.mark.parametrize("focus", FOCUS)
def test_optimised_and_plain_kernels_agree_with_the_evaluator(focus, seed):
    case = random_graph(seed, symbolic=seed % 3 > 0, **FOCUS[focus])
    isa = (None, "avx2", "avx512", "sse2")[seed % 4]
    plain = Compiled(case.graph, isa)
    optimised = Compiled(optimize(case.graph, plain.cpu.target), isa)
    for number, (sizes, special) in enumerate([(SIZES[0], True), (SIZES[-1], True), *((s, False) for s in SIZES)]):
        inputs = case.inputs(sizes, special)
        expected = evaluate(case.graph, inputs)
        assert_close(plain.run(inputs), expected)
        assert_close(optimised.run_fenced(inputs, number % 2, 2), expected)
        assert_close(optimised.run(inputs), expected)
