"""The measured limits of a GPU."""

from itertools import count

import gpus
import numpy as np
import pytest

from chervil.devices.gpu import peak

pytestmark = pytest.mark.gpu


def test_each_instruction_has_a_peak(gpu, monkeypatch):
    device, clock = gpus.gpu_for(gpu), count()
    monkeypatch.setattr(peak, "_TRIPS", 1)
    monkeypatch.setattr(peak, "perf_counter", lambda: next(clock))  # 64 workgroups then take a second
    target, tuning = device.target, device.target.tuning
    for name, k in (("float32", 1), ("int32", 1), *((x.opcode, x.k) for x in target.dot_instructions[:1])):
        assert device.peak_flops(1, name) == 2 * 64 * 12 * tuning.threads_m * tuning.threads_n * tuning.lanes * k
    for x in target.tensor_cores.instructions[::3] if target.tensor_cores else ():
        assert device.peak_flops(1, x.opcode) == 2 * 64 * 12 * 4 * x.m * x.n * x.k


def test_the_bandwidth_counts_what_is_read_within_the_budget(gpu, monkeypatch):
    device, written, launched = gpus.gpu_for(gpu, budget=1 << 18), [], []
    write, launch = device.driver.write, device.driver.launch

    def write_with_a_mark(block, data):
        written.append(data.size)
        data.view(np.float32)[-device.target.tuning.lanes :] = -1e30  # which the kernel stores, if it reads so far
        write(block, data)

    def record(program, blocks, arguments):
        launched.append(blocks)
        launch(program, blocks, arguments)

    monkeypatch.setattr(device.driver, "write", write_with_a_mark)
    monkeypatch.setattr(device.driver, "launch", record)
    monkeypatch.setattr(peak, "perf_counter", lambda: len(launched) / 32)
    assert device.peak_bandwidth(1) == 32 * written[0]
    assert 1 << 17 < written[0] <= 1 << 18
    with device.driver as driver:
        assert driver.read([(launched[0][1], 4)])[0].view(np.float32) == np.float32(-1e30)
