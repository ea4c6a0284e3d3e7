"""Keras networks with seeded weights, and their export as a SavedModel, a frozen graph and TFLite."""

from pathlib import Path

import numpy as np

APPLICATIONS = ("MobileNetV2", "ResNet50", "EfficientNetB0")


def images(count, size=224, seed=0):
    """Smooth random images from -1 to 1. Plain noise averages out, so that all would get the same logits."""
    random = np.random.default_rng(seed)
    coarse = random.uniform(-0.8, 0.8, (count, 4, 4, 3)).repeat(size // 4, 1).repeat(size // 4, 2)
    return (coarse + random.uniform(-0.2, 0.2, coarse.shape)).astype(np.float32)


def application(name, size=224, **options):
    """It gives logits. Its batch norms are calibrated, since activations would otherwise vanish."""
    import keras

    keras.utils.set_random_seed(0)
    build = getattr(keras.applications, name)
    model = build(weights=None, input_shape=(size, size, 3), classifier_activation=None, **options)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images(8, size, seed=1), training=True)
    return model


def dequantized_mobilenet_v2(path):
    """Keras's MobileNetV2 with the trained weights of an int8 TFLite file. It takes pixels from -1 to 1."""
    import keras
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    details = {x["index"]: x["quantization_parameters"] for x in interpreter.get_tensor_details()}

    def real(index):
        codes = np.moveaxis(interpreter.get_tensor(index), axis := details[index]["quantized_dimension"], -1)
        return np.moveaxis(codes * details[index]["scales"], -1, axis).astype(np.float32)

    found = [x["inputs"][1:] for x in interpreter._get_ops_details() if x["op_name"].endswith("CONV_2D")]
    *hidden, (matrix, bias) = ([real(index) for index in pair] for pair in found)
    model = keras.applications.MobileNetV2(weights=None, classes=len(bias))
    convolutions = [x for x in model.layers if isinstance(x, keras.layers.Conv2D | keras.layers.DepthwiseConv2D)]
    norms = [x for x in model.layers if isinstance(x, keras.layers.BatchNormalization)]
    for convolution, norm, (weights, shift) in zip(convolutions, norms, hidden, strict=True):
        convolution.set_weights([np.moveaxis(weights, 0, -1)])
        norm.set_weights([np.ones_like(shift), shift, np.zeros_like(shift), np.ones_like(shift) - norm.epsilon])
    model.layers[-1].set_weights([matrix.reshape(len(bias), -1).T, bias])
    return model


def lstm_classifier(steps=20):
    """Tokens in, five logits out, at a batch size of 1."""
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(100, 32, embeddings_initializer="he_normal"), keras.layers.LSTM(64)]
    return keras.Sequential([keras.Input((steps,), 1, "int32", name="tokens"), *layers, keras.layers.Dense(5)])


def frozen(function, lower_control_flow=True):
    """The GraphDef of a concrete function, with its variables as constants."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function, lower_control_flow=lower_control_flow).graph.as_graph_def()


def export(model, folder: Path, formats=("saved_model", "frozen.pb", "model.tflite")):
    """Writes the SavedModel, and those of the other files that `formats` names."""
    import tensorflow as tf

    saved = str(folder / "saved_model")
    shapes = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
    model.export(saved, input_signature=shapes, verbose=False)
    if "frozen.pb" in formats:
        function = tf.function(lambda *x: model(*x)).get_concrete_function(*shapes)
        (folder / "frozen.pb").write_bytes(frozen(function).SerializeToString())
    if "model.tflite" in formats:
        (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(saved).convert())


def int8_tflite(saved_model: Path):
    """An image model, quantised after training with a scale for each channel. It still takes and gives float32."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None]] for x in images(8, seed=1))
    return converter.convert()
