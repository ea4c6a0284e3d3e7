"""The measured limits of a GPU."""

import gpus
import numpy as np
import pytest

from chervil.devices.gpu import peak

pytestmark = pytest.mark.gpu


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
