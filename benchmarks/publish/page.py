"""The page's tables. Each stands between `<!-- results: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks.publish.figures import mean_speed_up, model_title, rank, speed_up, title, where
from benchmarks.results import Measurement

Rows = Sequence[Measurement]
Cells = list[dict[str, str]]


def filled(text: str, tables: Mapping[str, Any]) -> str:
    def block(match: re.Match[str]) -> str:
        name = match[1]
        if name == "losses":
            body = _markdown(_losses(tables), aligned="---")
        elif name in tables:
            body = f"{_markdown(_LAYOUTS.get(name, list)(tables[name]['rows']))}\n\n{_origin(tables[name])}"
        else:
            body = "This table has not been recorded."
        return f"<!-- results: {name} -->\n\n{body}\n\n<!-- end -->"

    return re.sub(r"<!-- results: (\w+) -->.*?<!-- end -->", block, text, flags=re.DOTALL)


def _markdown(rows: Cells, aligned: str = "---:") -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---", *[aligned] * (len(columns) - 1)],
        *([str(row.get(x, "")) for x in columns] for row in rows),
    ]
    # A column's name may begin with a qualifier and a colon, which tells it from its like and is not shown.
    lines[0] = [column.rpartition(": ")[2] for column in columns]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _origin(table: Mapping[str, Any]) -> str:
    peers = ", ".join(f"{name} {version}" for name, version in table["peers"].items())
    parts = [table["machine"], peers, f"commit {table['commit']}", table["command"] and f"`{table['command']}`"]
    return f"<sub>{' · '.join(filter(None, parts))}</sub>"


def _number(x: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{x:,.0f}" if x >= 999.5 else f"{x:#.3g}".rstrip(".")


def _ratio(x: float | None) -> str:
    return "**failed**" if x is None else f"**{x:.2f}**"


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def _grouped(rows: Rows, key: Callable[[Measurement], str] = title) -> dict[str, list[Measurement]]:
    groups: dict[str, list[Measurement]] = {}
    for row in sorted(rows, key=rank):
        groups.setdefault(key(row), []).append(row)
    return groups


def _times(row: Measurement, runtimes: Sequence[str]) -> str:
    return " / ".join(_number(1e3 * row["seconds"][x]) if x in row["seconds"] else "-" for x in runtimes)


def _races(rows: Rows, by: str = "threads", has_mean: bool = True, ours: Sequence[str] = ("chervil",)) -> Cells:
    """A case in each row, with its times and speed-up for each value of the field `by`."""
    peers = list(dict.fromkeys(x for row in rows for x in row.get("seconds", ()) if not x.startswith("chervil")))
    table = []
    for name, own in _grouped(rows).items():
        table.append({"Case": name})
        for row in own:
            setting = _threads(row[by]) if by == "threads" else f"`{row[by]}`"
            if "seconds" in row:
                table[-1][f"{setting}, ms"] = _times(row, [*ours, *peers])
            table[-1][f"{row[by]}: Speed-up" if "seconds" in row else setting] = _ratio(speed_up(row))
        if differences := [row["difference"] for row in own if row.get("difference") is not None]:
            table[-1]["Difference"] = f"{max(differences):.0e}" if max(differences) else "0"
    if has_mean:
        table.append({"Case": "Geometric mean"})
        for row in rows:
            column = f"{row[by]}: Speed-up" if "seconds" in row else _threads(row[by])
            table[-1][column] = _ratio(mean_speed_up(where(rows, **{by: row[by]})))
    return table


def _summary(rows: Rows) -> Cells:
    table = []
    for name, own in _grouped(rows, lambda row: _threads(row["threads"])).items():
        worst, best = min(own, key=speed_up), max(own, key=speed_up)
        table.append({"Setting": name, "Geometric mean": _ratio(mean_speed_up(own))})
        table[-1] |= {x: f"{title(row)}: {speed_up(row):.2f}" for x, row in (("Worst", worst), ("Best", best))}
    return table


def _language(rows: Rows) -> Cells:
    def column(row: Measurement) -> str:
        return f"{row['case'].capitalize()} {row['tokens']} tokens, {_threads(row['threads'])}".replace("pt ", "pt of ")

    table = []
    for name, own in _grouped(rows, lambda row: model_title(row["model"])).items():
        table.append({"File": name})
        for row in sorted(own, key=lambda row: row["case"], reverse=True):
            rates = " / ".join(f"{1 / x:,.0f}" for x in row["seconds"].values())
            table[-1][column(row)] = f"{rates}: {_ratio(speed_up(row))}"
    means = {name: _ratio(mean_speed_up(own)) for name, own in _grouped(rows, column).items()}
    return [*table, {"File": "Geometric mean", **means}]


def _language_quality(rows: Rows) -> Cells:
    return [
        {"File": model_title(row["model"]), "Tokens": f"{row['tokens']:,}"}
        | {name: f"{x:.4f}" for name, x in zip(("Chervil", "The peer"), row["divergence"].values())}
        for row in rows
    ]


def _starts(rows: Rows, columns: Sequence[str], name: Callable[[Measurement], str]) -> Cells:
    table, ours = [], [x for x in rows[0]["seconds"] if x.startswith("chervil")]
    for row in sorted(rows, key=rank):
        costs = (f"{seconds:.2f} s, {row['bytes'][x] / 1e6:,.0f} MB" for x, seconds in row["seconds"].items())
        speed_ups = " / ".join(_ratio(speed_up(row, x)) for x in ours)
        table.append({"Model": name(row), **dict(zip(columns, costs)), "Speed-up": speed_ups})
    return [*table, {"Model": "Geometric mean", "Speed-up": " / ".join(_ratio(mean_speed_up(rows, x)) for x in ours)}]


def _pytorch(rows: Rows) -> Cells:
    table = _races(rows)
    for cells, (row, *_) in zip(table, _grouped(rows).values()):
        firsts = (row["first_answer"][x] for x in ("chervil", "inductor") if x in row["first_answer"])
        cells["First answer, s"] = " / ".join(f"{x:.1f}" for x in firsts)
    return table


def _precisions(rows: Rows) -> Cells:
    return [
        {
            "Model": model_title(row["model"]),
            "Precision": row["precision"],
            "Device": f"`{row['device']}`",
            "Speed-up": _ratio(row["seconds"]["chervil exact"] / row["seconds"]["chervil"]) if row["seconds"] else "",
            "Difference": f"{row['difference']:.0e}",
            "Cosine": f"{row['cosine']:.6f}",
            "Same top label": f"{row['same_label']} of {row['samples']}" if "samples" in row else "",
        }
        for row in rows
    ]


def _web(rows: Rows) -> Cells:
    table = _races(rows, ours=("chervil", "chervil plain SIMD"))
    for cells, (row, *_) in zip(table, _grouped(rows).values()):
        cells["Gzipped code, kB"] = " / ".join(f"{size / 1e3:,.0f}" for size in row["code_bytes"].values())
    return table


def _native(rows: Rows) -> Cells:
    table = []
    for name, own in _grouped(rows).items():
        table.append({"Case": name})
        for row in own:
            exported, engine = (row["seconds"][x] for x in ("chervil export", "chervil"))
            table[-1][f"{_threads(row['threads'])}, ms"] = _number(1e3 * exported)
            table[-1][f"{row['threads']}: Speed-up"] = _ratio(engine / exported)
    return table


# A table that has no layout here is shown as its benchmark printed it.
_LAYOUTS: dict[str, Callable[[Rows], Cells]] = {
    "cpu": _races,
    "cpu_avx2": _summary,
    "other": _races,
    "other_amx": partial(_races, has_mean=False),
    "language_speed": _language,
    "language_quality": _language_quality,
    "startup": partial(
        _starts, columns=("Cold", "Warm", "ONNX Runtime", "OpenVINO"), name=lambda row: model_title(row["model"])
    ),
    "language_start": partial(_starts, columns=("Warm", "The peer"), name=lambda row: model_title(row["model"])),
    "pytorch": _pytorch,
    "pytorch_intel_mkl": _races,
    "tensorflow": partial(_races, has_mean=False),
    "jax": _races,
    "precisions": _precisions,
    "web": _web,
    "native": _native,
    "h100": partial(_races, by="device", has_mean=False),
}

# The table, which of Chervil's times in it, and the heading that it stands under, with a qualifier.
_CONTESTS = (
    ("cpu", "chervil", "CPU", ""),
    ("cpu_avx2", "chervil", "CPU", ", with AVX2"),
    ("other", "chervil", "Quantised and other models", ""),
    ("other_amx", "chervil", "Quantised and other models", ", with AMX"),
    ("language_speed", "chervil", "Language models", ""),
    ("startup", "chervil cold", "Starting", ", cold"),
    ("startup", "chervil warm", "Starting", ", warm"),
    ("language_start", "chervil", "Starting", " a language model"),
    ("pytorch_intel_mkl", "chervil", "PyTorch", ""),
    ("pytorch", "chervil", "PyTorch", ", as installed"),
    ("tensorflow", "chervil", "TensorFlow and TFLite", ""),
    ("jax", "chervil", "JAX", ""),
    ("web", "chervil", "WebAssembly", ""),
    ("h100", "chervil", "On an H100", ""),
)


def _losses(tables: Mapping[str, Any]) -> Cells:
    table = []
    for name, ours, heading, qualifier in _CONTESTS:
        rows = tables[name]["rows"] if name in tables else []
        if lost := [row for row in rows if round(speed_up(row, ours) or 0, 2) < 1]:
            link = f"[{heading}](#{heading.lower().replace(' ', '-')}){qualifier}"
            names = _loss_titles(sorted(lost, key=rank), is_start=heading == "Starting")
            table.append({"Table": link, "Slower": f"{len(lost)} of {len(rows)}", "Which": "; ".join(names)})
    return table or [{"Table": "None"}]


def _loss_titles(rows: Rows, is_start: bool) -> Iterable[str]:
    if is_start:
        return dict.fromkeys(model_title(row["model"]) for row in rows)
    groups = _grouped(rows).items()
    return (f"{name} ({', '.join(x.get('device') or _threads(x['threads']) for x in own)})" for name, own in groups)
