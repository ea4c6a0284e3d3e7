"""The domain ai.onnx.ml, as scikit-learn's, LightGBM's and XGBoost's converters write it. Importing registers it."""

from chervil.formats.building.converters import import_converters

import_converters(__name__)
