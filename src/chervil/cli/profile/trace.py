"""One profiled run as a timeline, in Chrome's trace event format."""

import json
from pathlib import Path

from chervil.cli.profile import files
from chervil.cli.profile.measure import Profile
from chervil.cli.profile.text import shape_text
from chervil.cli.terminal import printable
from chervil.runtime.trace_events import complete_event, event, in_order


def write(profile: Profile, model: str, device: str, path: Path) -> None:
    run = profile.typical

    def interval(began: float, seconds: float) -> tuple[float, float]:
        return round((began - run.began) * 1e6, 3), round((began + seconds - run.began) * 1e6, 3)

    left_out = sum(x.calls - len(x.spans) for x in run.timings)
    events = [
        event("M", "process_name", {"name": printable(model)}),
        event("M", "thread_name", {"name": device}),
        complete_event("run", "run", *interval(run.began, run.seconds), {"calls_left_out": left_out}),
    ]
    for position, span in in_order(run.timings):
        launch, last = run.timings[position].launch, run.timings[position].spans[-1]
        layer = profile.layers[position] if span.sizes == last.sizes else profile.source.find(launch, span.sizes)
        details = {"kind": layer.kind, "shape": shape_text(layer.shape)}
        details |= {"input_shapes": ", ".join(map(shape_text, layer.input_shapes))}
        details |= {"nodes": printable(", ".join(launch.origin)), "operators": launch.label, "kernel": launch.kernel}
        events.append(complete_event(layer.kind, printable(layer.name), *interval(span.began, span.seconds), details))
    lines = ",\n".join(map(json.dumps, events))
    files.write(path, f'{{"displayTimeUnit": "ms", "traceEvents": [\n{lines}\n]}}\n')
