"""Seeded programs of views, changes in place and cuts give what eager PyTorch gives."""

import random
import warnings

import pytest
from selection import seeds

import chervil

torch = pytest.importorskip("torch")

# Each takes two tensors. Those that do not fit them are drawn again.
STEPS = [
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a[1:],
    lambda a, b: a[..., ::2],
    lambda a, b: a[-1],
    lambda a, b: a.unsqueeze(1),
    lambda a, b: a.reshape(-1),
    lambda a, b: a.reshape(2, -1),
    lambda a, b: a.flatten(-2),
    lambda a, b: a.view_as(b),
    lambda a, b: a.contiguous(),
    lambda a, b: a.float(),
    lambda a, b: a.chunk(2, -1)[1],
    lambda a, b: a.diagonal(),
    lambda a, b: a.clone(),
    lambda a, b: a + b.sum(),
    lambda a, b: a.mul_(-2),
    lambda a, b: a.add_(b.max()),
    lambda a, b: a.copy_(b + 1),
    lambda a, b: a.clamp_(max=5),
    lambda a, b: a.fill_(3),
]
# PyTorch runs these, so the segments on both sides pass tensors and views through it.
CUTS = [lambda a, b: a.cummax(0)[0], lambda a, b: a.copysign_(b.min() - 1)]


def inputs():
    return [torch.arange(24.0).view(4, 6) - 7, torch.arange(24.0).view(2, 4, 3).transpose(1, 2)]


class Program(torch.nn.Module):
    def __init__(self, seed, steps):
        super().__init__()
        draw, values, self.steps = random.Random(seed), inputs(), []
        while len(self.steps) < 16:
            step, a, b = draw.choice(steps), draw.randrange(len(values)), draw.randrange(len(values))
            try:
                value = step(values[a], values[b])
            except (RuntimeError, IndexError):
                continue
            if value.numel():
                values.append(value)
                self.steps.append((step, a, b))
        self.results = draw.sample(range(len(values)), 5)

    def forward(self, x, y):
        values = [x, y]
        for step, a, b in self.steps:
            values.append(step(values[a], values[b]))
        return [values[i] for i in self.results]


@pytest.mark.parametrize("seed", seeds(6))
def test_the_back_end(seed):
    program, found = Program(seed, STEPS + 2 * CUTS * (seed % 2)), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if seed % 2 else "error", ".*PyTorch runs")
        for function in (torch.compile(program, backend="chervil", dynamic=seed % 3 == 0, fullgraph=True), program):
            results = function(*(given := inputs()))
            for position, x in enumerate(results):  # which shows in all that share its memory
                x += position + 1
            found.append((given, results))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("seed", seeds(3))
def test_an_exported_program(seed):
    program, given = Program(seed, STEPS), inputs()
    found = chervil.compile(program, example_inputs=inputs()).run(dict(zip("xy", inputs())))
    expected = {f"output_{position}": x for position, x in enumerate(program(*given))}
    expected |= {f"{name}.updated": x for name, x in zip("xy", given)}
    before = {f"{name}.updated": x for name, x in zip("xy", inputs())}
    torch.testing.assert_close(before | {name: torch.from_numpy(x) for name, x in found.items()}, expected)
