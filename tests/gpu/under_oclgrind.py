"""Runs the samples with each buffer in memory of its own and of its exact size. oclgrind starts this."""

import dataclasses
import sys
from unittest import mock

import gpus
from gpu import host_graphs
from gpu.samples import SAMPLES, feeds
from kernel_harness import OnGpu, assert_close

from chervil.devices.gpu import driver
from chervil.ir.evaluate import evaluate
from chervil.lower.plan import memory

machine, fault = sys.argv[1:]
simulator = gpus.driver_for(machine)
assert "Oclgrind" in simulator.target.description
simulator.target = dataclasses.replace(simulator.target, tuning=dataclasses.replace(simulator.target.tuning, lanes=8))
render = simulator.render
if fault:
    simulator.render = lambda kernel: render(kernel).replace(
        *{"race": ("barrier(", "("), "stray": ("(0, m", "(1, m")}[fault]
    )

with (
    mock.patch.object(driver, "rounded", lambda nbytes: max(nbytes, 1)),
    mock.patch.object(memory.Buffers, "give_back"),
):
    for name in ["whole rows"] if fault else SAMPLES:
        for inputs in feeds(name):
            compiled = OnGpu(SAMPLES[name][0], machine)
            compiled.run(inputs) if fault else compiled.check(inputs, 1e-4)
    for graph, inputs in () if fault else host_graphs.samples():
        compiled = OnGpu(graph, machine)
        for got, wanted in zip(compiled.run(inputs), evaluate(graph, inputs), strict=True):
            assert_close(got, wanted)
print("checked")
