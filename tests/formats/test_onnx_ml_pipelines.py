"""Models as scikit-learn's, LightGBM's and XGBoost's converters write them, against those libraries themselves."""

import json
import warnings

import lightgbm
import numpy as np
import onnxmltools
import pytest
import xgboost
from kernel_harness import noise
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing, svm
from typer.testing import CliRunner

import chervil
from chervil.cli.app import app

X = noise((300, 6))
NUMBERS = X[:, 0] * X[:, 1] + X[:, 2]
TARGETS = {"binary": np.where(NUMBERS > 0, "yes", "no"), "three": np.digitize(NUMBERS, [-0.5, 0.5]), "numbers": NUMBERS}
GAPS = np.where(noise(X.shape, seed=1) > 1.5, np.float32("nan"), X)
SCALED = preprocessing.StandardScaler
MODELS = {
    "logistic": (
        "binary",
        lambda: pipeline.make_pipeline(impute.SimpleImputer(), SCALED(), linear_model.LogisticRegression()),
    ),
    "forest": ("three", lambda: ensemble.RandomForestClassifier(9, random_state=0)),
    "binary forest": ("binary", lambda: ensemble.ExtraTreesClassifier(9, max_depth=6, random_state=0)),
    "boosting": ("binary", lambda: ensemble.GradientBoostingClassifier(n_estimators=9)),
    "support vectors": ("three", lambda: svm.SVC(probability=True, random_state=0)),
    "LightGBM": ("three", lambda: lightgbm.LGBMClassifier(n_estimators=9, n_jobs=1, verbose=-1)),
    "XGBoost": ("three", lambda: xgboost.XGBClassifier(n_estimators=9, n_jobs=1)),
    "XGBoost's regressor": ("numbers", lambda: xgboost.XGBRegressor(n_estimators=9, n_jobs=1)),
}


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_predictions(name):
    target, make = MODELS[name]
    convert = {"Lig": onnxmltools.convert_lightgbm, "XGB": onnxmltools.convert_xgboost}.get(name[:3])
    x = GAPS if convert or name == "logistic" else X
    model = make().fit(x[:200], TARGETS[target][:200])
    proto = convert(model, initial_types=[("X", FloatTensorType([None, 6]))]) if convert else to_onnx(model, x[:1])
    engine = chervil.compile(proto)
    for rows in (x, x[-1:]):
        first, *rest = engine.run({"X": rows}).values()
        if target == "numbers":
            np.testing.assert_allclose(first[:, 0], model.predict(rows), atol=1e-5)
            continue
        probabilities = [[row[x] for x in model.classes_] for row in rest[0]] if isinstance(rest[0], list) else rest[0]
        np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=2e-5)
        assert first.tolist() == model.predict(rows).tolist()


def test_a_table_with_text_through_a_saved_engine_and_the_command_line(tmp_path):
    import pandas

    table = pandas.DataFrame({"colour": np.array(["red", "green", "blue"], object)[TARGETS["three"]], "size": X[:, 0]})
    columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["colour"]), (SCALED(), ["size"]))
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(table, TARGETS["binary"])
    feed = {"colour": table[["colour"]].to_numpy(str), "size": X[:, :1]}
    (tmp_path / "m.onnx").write_bytes(to_onnx(model, table.astype({"colour": object})[:1]).SerializeToString())
    chervil.compile(tmp_path / "m.onnx").save(tmp_path / "m.chv")
    _, rows = chervil.load(tmp_path / "m.chv").run(feed).values()
    np.testing.assert_allclose([row["yes"] for row in rows], model.predict_proba(table)[:, 1], atol=1e-5)
    np.savez(tmp_path / "x.npz", **feed)
    result = CliRunner().invoke(app, ["verify", str(tmp_path / "m.onnx"), "--input", str(tmp_path / "x.npz"), "--json"])
    assert result.exit_code == 0 and "output_probability" in json.dumps(json.loads(result.stdout))
