"""Rewrites the tables of docs/reference/performance.md, and the chart docs/speed.svg, from benchmarks/results.json."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.publish import chart, page

_DOCS = Path(__file__).parents[2] / "docs"
PAGE, CHART = _DOCS / "reference" / "performance.md", _DOCS / "speed.svg"


def documents() -> dict[Path, str]:
    """Each file with the text that it should have."""
    tables = results.load()
    return {PAGE: page.filled(PAGE.read_text("utf-8"), tables), CHART: chart.svg(tables)}


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__).parse_args()
    for path, text in documents().items():
        path.write_text(text, "utf-8", newline="\n")
