"""The benchmark of language models still runs. Chervil takes the place of its peers, which the tests lack."""

import pytest
from llm.vocabularies import save_chat_model

from benchmarks import language


@pytest.mark.parametrize("measure", ["speed", "start", "quality"])
def test_prints_a_row_of_ratios(measure, tmp_path, capsys, monkeypatch):
    save_chat_model(tmp_path)
    monkeypatch.setattr(language, "_runtimes", lambda path: ("chervil", "chervil"))
    flags = ["--threads=1", "--prompt=20", "--steps=3", "--rounds=1", "--vocabulary=300", f"--reference={tmp_path}"]
    language.main([measure, str(tmp_path), *flags])
    _, _, row = (line for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    ours, theirs = map(float, row.split("|")[-2].partition(":")[0].split("/"))
    assert ours == theirs < 1e-4 if measure == "quality" else min(ours, theirs) > 0
