import pytest
from random_graphs import SIZES, assert_close, random_graph
from selection import seeds

import chervil
from chervil.ir.evaluate import evaluate


@pytest.mark.parametrize("seed", seeds(12))
def test_static_generic_and_bucketed_plans_agree_with_the_evaluator(seed):
    case = random_graph(seed, steps=8)
    generic = chervil.compile(case.graph)
    bucketed = chervil.compile(case.graph, buckets={"n": [1, 4], "m": [1, 8]})
    for position, sizes in enumerate(SIZES):
        arrays = case.inputs(sizes)
        feed = {info.name: array for info, array in zip(generic.inputs, arrays)}
        engines = [generic, bucketed]
        if (position + seed) % 2:  # static plans take most of the time
            engines.append(chervil.compile(case.graph, shapes={name: x.shape for name, x in feed.items()}))
        for engine in engines:
            assert_close(list(engine.run(feed).values()), evaluate(case.graph, arrays))
    assert generic.stats.compilations == 1
