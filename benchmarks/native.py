"""Times a native export from a C program."""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

import numpy as np

from chervil.deploy.export_model import ExportModel
from chervil.deploy.native import files_of
from chervil.deploy.native.platforms import platform_for
from chervil.devices.cpu import host
from chervil.ir.dtypes import Array

_ROUNDS = 8
# Prints a thread count and the seconds of one run on each line. The first run after a change of count is a warm-up.
_PROGRAM = Template(r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

static void check(chervil_status status, const char *detail) {
    if (status != CHERVIL_OK) fprintf(stderr, "%s: %s\n", model_status_text(status), detail), exit(1);
}

static void *contents(const char *path, size_t size) {
    FILE *file = fopen(path, "rb");
    void *data = malloc(size + 1);
    if (!file || !data || fread(data, 1, size, file) != size) perror(path), exit(1);
    fclose(file);
    return data;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    const int counts[] = {$counts};
    model_inputs inputs = {$inputs};
    model_outputs outputs;
    model_engine *engine;
    check(model_load("model.weights", &engine), "model_load");
    for (int turn = 0; turn < $turns; turn++) {
        int count = counts[turn % (sizeof counts / sizeof *counts)];
        check(model_set_threads(engine, count, NULL, NULL), "model_set_threads");
        check(model_run(engine, &inputs, &outputs), model_error(engine));
        double end = now() + $seconds_per_turn;
        do {
            double start = now();
            check(model_run(engine, &inputs, &outputs), model_error(engine));
            printf("%d %.9f\n", count, now() - start);
        } while (now() < end);
    }
    model_unload(engine);
    return 0;
}
""")


def times(
    model_path: str | os.PathLike[str], feed: Mapping[str, Array], threads: list[int], seconds: float
) -> dict[int, float]:
    """The median seconds of a run for each thread count. The counts take turns, and each gets `seconds` in all.

    The export is for `--target host` with the feed's shapes, and the best instruction set that an export can use here.
    """
    platform = platform_for("host", next(isa for isa in host.instruction_sets() if isa != "amx"))
    model = ExportModel(model_path, name="model", shapes={name: x.shape for name, x in feed.items()})
    lowered = model.lowered(platform.target)
    model.expect_standalone(lowered.plan, "host")
    files, members = files_of(lowered, platform, model.name), []
    for number, port in enumerate(lowered.plan.inputs):
        array = np.asarray(feed[port.name], port.type.dtype)
        files[f"input{number}"] = array.tobytes()
        shape = f", {{{', '.join(map(str, array.shape))}}}" if array.ndim else ""
        members.append(f'{{contents("input{number}", {array.nbytes}){shape}}}')
    files["main.c"] = _PROGRAM.substitute(
        counts=", ".join(map(str, threads)),
        inputs=", ".join(members),
        turns=_ROUNDS * len(threads),
        seconds_per_turn=seconds / _ROUNDS,
    ).encode()
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        subprocess.run(["cc", "-O2", "-pthread", "main.c", "model.o", "-lm", "-o", "main"], cwd=folder, check=True)
        rows = [line.split() for line in subprocess.check_output([Path(folder, "main")], cwd=folder).splitlines()]
    return {count: statistics.median(float(time) for n, time in rows if int(n) == count) for count in threads}
