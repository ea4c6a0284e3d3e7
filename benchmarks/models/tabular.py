"""Classifiers of rows of numbers, fitted to seeded data."""

from pathlib import Path

import numpy as np

from benchmarks import cases

_FEATURES = 24


def _data() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    rows, labels = make_classification(2000, _FEATURES, n_informative=8, random_state=0)
    return rows.astype(np.float32), labels


def _feeds() -> dict[str, dict[str, np.ndarray]]:
    return {f"rows{count}": {"X": _data()[0][:count]} for count in (1, 1000)}


def logistic(folder: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    rows, labels = _data()
    cases.save(folder, to_onnx(LogisticRegression().fit(rows, labels), rows, options={"zipmap": False}), _feeds())


def lightgbm(folder: Path) -> None:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    trees = LGBMClassifier(random_state=0, n_jobs=1, verbose=-1).fit(*_data())
    model = convert_lightgbm(trees, initial_types=[("X", FloatTensorType([None, _FEATURES]))], zipmap=False)
    cases.save(folder, model, _feeds())
