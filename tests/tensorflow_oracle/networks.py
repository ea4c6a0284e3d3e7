"""Writes whole models, and the files that are mistaken for them, with the answers of TensorFlow or LiteRT."""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import keras_models
from tensorflow_oracle import TRAINED, litert, save_answers
from tensorflow_oracle.cases import FROZEN, LITE, SAVED, reals, whole
from tensorflow_oracle.streams import streams

v1 = tf.compat.v1


def write(model, folder, feeds, formats=(SAVED, FROZEN, LITE)):
    folder.mkdir(exist_ok=True)
    keras_models.export(model, folder, formats)
    for form in formats:
        save_answers(folder / form, [([x], [model(x if x.dtype != object else tf.constant(x))]) for x in feeds])


def write_lite(folder, name, feeds, types=(), operators=(), ends=None):
    """With `operators`, the feeds also calibrate."""
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / SAVED))
    converter.optimizations, converter.target_spec.supported_types = [tf.lite.Optimize.DEFAULT], types
    if operators:
        converter.representative_dataset = lambda: ([x] for x in feeds)
        converter.target_spec.supported_ops = operators
    if ends:
        converter.inference_input_type = converter.inference_output_type = ends
    (folder / name).write_bytes(converter.convert())
    feeds = [(x * 100).astype(ends.as_numpy_dtype) for x in feeds] if ends else feeds
    save_answers(folder / name, [([x], litert(folder / name, [x])) for x in feeds])


def applications(root):
    feeds = [keras_models.images(1, seed=2), keras_models.images(2, seed=3)]
    for name in keras_models.APPLICATIONS:
        write(keras_models.application(name), root / name, feeds)
    write(keras_models.lstm_classifier(), root / "lstm", [whole(1, 20, low=0, high=100) for _ in range(2)])


def mobilenet(root):
    """With the trained weights, where they are at hand."""
    if TRAINED.exists():
        model = keras_models.dequantized_mobilenet_v2(TRAINED)
    else:
        model = keras_models.application("MobileNetV2", size=96, alpha=0.35)
    pixels = np.rint((keras_models.images(1, model.input_shape[1]) + 1) * 127.5) / 127.5 - 1  # as a file holds them
    write(model, root / "mobilenet", [pixels], [SAVED])
    if TRAINED.exists():
        # Keras's cache, as it would be after a download. Keras has no class for the background.
        own, (*others, matrix, bias) = keras.applications.MobileNetV2(weights=None), model.get_weights()
        own.set_weights([*others, matrix[:, 1:], bias[1:]])
        for folder in ("models", "datasets"):
            (root / "keras" / folder).mkdir(parents=True, exist_ok=True)
        own.save(root / "keras/models/mobilenet_v2_weights_tf_dim_ordering_tf_kernels_1.0_224.h5")
        shutil.copy(TRAINED.with_name("imagenet_labels.txt"), root / "keras/datasets/ImageNetLabels.txt")


def blocks(root):
    """A block of each of the three applications."""
    picture = keras.Input((16, 16, 3), name="picture")
    x = layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[0.5, 1, 2])(layers.Rescaling(0.5)(picture))
    x = layers.Conv2D(16, 3, 2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D()(layers.ReLU()(layers.BatchNormalization(momentum=0)(x))))
    y = layers.Conv2D(96, 1, activation="swish")(x)
    y = layers.ReLU(6)(layers.BatchNormalization(momentum=0)(layers.DepthwiseConv2D(3, padding="same")(y)))
    y *= layers.Conv2D(96, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    x = layers.AveragePooling2D(2)(x + layers.Dropout(0.2)(layers.Conv2D(16, 1)(y)))
    x = layers.Conv2DTranspose(8, 3, 2, "same")(x)
    model = keras.Model(picture, layers.Dense(10)(layers.Flatten()(x)))
    feeds = [keras_models.images(count, 16, seed=count) for count in (1, 8)]
    model(feeds[1], training=True)
    write(model, folder := root / "blocks", feeds)
    sets = tf.lite.OpsSet
    write_lite(folder, "float16.tflite", feeds, [tf.float16])
    write_lite(folder, "dynamic.tflite", feeds)
    write_lite(folder, "int8.tflite", feeds, operators=[sets.TFLITE_BUILTINS_INT8], ends=tf.int8)
    write_lite(
        folder, "int16.tflite", feeds, operators=[sets.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
    )
    model.save(root / "model.keras")
    model.save(root / "model.h5")


def sequences(root):
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(20, 8, "he_normal", mask_zero=True)(tokens)
    x = layers.SimpleRNN(8, return_sequences=True)(layers.Bidirectional(layers.GRU(4, return_sequences=True))(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.GlobalAveragePooling1D()(layers.Dense(6, "gelu")(x))
    feeds = [np.array([[3, 7, 1, 0, 0], [9, 2, 2, 5, 19]], np.int32), whole(1, 9, low=1, high=20)]
    write(keras.Model(tokens, x), folder := root / "sequences", feeds, [SAVED, FROZEN])
    # With free sizes, TFLite leaves the lists to TensorFlow's own operators.
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / SAVED))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    converter._experimental_lower_tensor_list_ops = False
    (folder / LITE).write_bytes(converter.convert())
    (folder / f"{LITE}.npz").write_bytes((folder / f"{SAVED}.npz").read_bytes())


def text(root):
    words = layers.TextVectorization(vocabulary=["the", "film", "was", "great", "dull"], output_sequence_length=6)
    encoder = [layers.Embedding(7, 4, "he_normal"), layers.Conv1D(5, 3), layers.GlobalMaxPooling1D()]
    model = keras.Sequential([keras.Input((1,), dtype="string", name="text"), words, *encoder])
    feeds = [np.array([["The film was GREAT!"], ["dull, very dull"], [""]], object), np.array([["the " * 9]], object)]
    write(model, root / "text", feeds, [SAVED])


def modules(root):
    """SavedModels that Keras would not write."""
    (root / "words.txt").write_text("zero\none\ntwo\n")
    module, vector = tf.Module(), tf.TensorSpec([None, 3], name="x")
    module.w, module.count, module.tags = (
        tf.Variable(np.eye(3, dtype="f") * 2),
        tf.Variable(0.0),
        tf.Variable(["a", "é"]),
    )
    module.file = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(root / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    module.mutable = tf.lookup.experimental.MutableHashTable(tf.int64, tf.string, "?")
    module.mutable.insert(tf.constant([1, 2], tf.int64), ["I", "II"])

    def tables(x):
        numbers = module.file.lookup(x)
        sizes = tf.raw_ops.VariableShape(input=module.w.handle)
        return {
            "e": sizes,
            "a": numbers,
            "b": module.mutable.lookup(numbers),
            "c": module.tags[1:],
            "d": module.file.size(),
        }

    def stateful(x):
        module.count.assign_add(1.0)
        return x * module.count

    functions = {
        "double": lambda x: {"y": tf.add(tf.matmul(x, module.w, name="product"), 0.0)},
        "rows": lambda x: {"y": tf.gather(module.w, tf.argmax(x, 1))},
        "stateful": stateful,
        "inserting": lambda x: (module.mutable.insert(tf.constant([3], tf.int64), ["III"]), x + 1)[1],
        "foreign": lambda x: {"y": tf.math.digamma(tf.linalg.cholesky(x)) + tf.math.real(tf.complex(x, x))},
    }
    signatures = {name: tf.function(f, autograph=False).get_concrete_function(vector) for name, f in functions.items()}
    signatures["tables"] = tf.function(tables, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.string, "x")
    )
    tf.saved_model.save(module, str(root / "several"), signatures)
    words = np.array(["two", "six", "one"], object)
    save_answers(
        root / "several#tables", [([words], [y for _, y in sorted(signatures["tables"](tf.constant(words)).items())])]
    )
    converter = tf.lite.TFLiteConverter.from_saved_model(str(root / "several"), ["double", "rows", "stateful"])
    (root / "several.tflite").write_bytes(converter.convert())
    module.w.assign(module.w * 5)
    tf.saved_model.save(module, str(root / "retrained"), signatures)
    tf.train.Checkpoint(module).save(str(root / "checkpoints" / "step"))


def from_jax(root):
    """With a free batch size and several platforms. As in Keras, the variable is assigned what JAX returns for it."""
    import jax
    from jax.experimental import jax2tf

    module, options = tf.Module(), {"native_serialization_platforms": ("cuda", "cpu"), "with_gradient": False}
    module.w = tf.Variable(reals(3, 4))

    def scores(w, x):
        return jax.nn.softmax(jax.numpy.cumsum(x @ w, 0))

    def signature(update):
        converted = jax2tf.convert(lambda w, x: (scores(w, x), update(w)), polymorphic_shapes=[None, "b, 3"], **options)

        def serve(x):
            y, w = converted(module.w, x)
            module.w.assign(w)
            return y

        return tf.function(serve, autograph=False).get_concrete_function(tf.TensorSpec([None, 3], name="x"))

    signatures = {"serving_default": signature(lambda w: w), "stateful": signature(lambda w: w + 1)}
    tf.saved_model.save(module, str(root / "jax"), signatures)
    save_answers(root / "jax", [([x], [scores(module.w.numpy(), x)]) for x in (reals(1, 3), reals(5, 3))])


def tensorflow_1(root):
    """Reference variables, dataflow loops and TensorArrays, in a SavedModel and frozen."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, None, 3], "x")
        training = v1.placeholder_with_default(False, [], "training")
        w, u = (v1.Variable(reals(3, 3), use_resource=kind) for kind in (False, True))
        state = tf.scan(lambda h, row: tf.tanh(h @ w + row @ u), tf.transpose(x, [1, 0, 2]), tf.zeros_like(x[:, 0]))
        dropped = tf.cond(training, lambda: tf.nn.dropout(state, 0.5), lambda: state)
        y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.map_fn(tf.nn.softmax, dropped), lambda: -dropped)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [2, 1]), 0)
        row = table.lookup(v1.TensorArray(tf.float32, tf.shape(x)[0], dynamic_size=True).size())
        y = tf.identity(y + tf.gather(u, row) + tf.gather_nd(u, [row, 0]), "y")
        session.run([v1.global_variables_initializer(), loading := v1.tables_initializer()])
        runs = [([feed], [session.run(y, {x: feed})]) for feed in (reals(2, 4, 3) + 1, reals(1, 2, 3) - 1)]
        folder = root / "version1"
        folder.mkdir(exist_ok=True)
        for name in (SAVED, "text_model"):
            builder = v1.saved_model.Builder(str(folder / name))
            signature = {"predict": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
            builder.add_meta_graph_and_variables(
                session, ["serve"], signature, main_op=loading if name == SAVED else None
            )
            builder.save(as_text=name != SAVED)
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y", loading.name])
        for name, written in ((FROZEN, frozen), ("frozen.pbtxt", frozen), ("unfrozen.pb", graph.as_graph_def())):
            tf.io.write_graph(written, str(folder), name, as_text=name.endswith("txt"))
        v1.train.Saver().save(session, str(folder / "model.ckpt"))
    for name in (SAVED, "text_model", FROZEN, "frozen.pbtxt"):
        save_answers(folder / name, runs)


WRITERS = applications, mobilenet, blocks, sequences, text, modules, from_jax, streams, tensorflow_1

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for writer in WRITERS:
        writer(Path(sys.argv[1]))
