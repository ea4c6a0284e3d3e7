"""Writes models that assign variables or take Fourier transforms. The answers are those of consecutive runs."""

import keras
import tensorflow as tf

from benchmarks.keras_models import frozen
from tensorflow_oracle import save_answers
from tensorflow_oracle.cases import FROZEN, LITE, SAVED, reals


def _write(folder, module, function, shape, formats, steps=4):
    """TensorFlow's answers serve every format."""
    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, name="x"))
    tf.saved_model.save(module, str(folder / SAVED), concrete)
    if LITE in formats:
        (folder / LITE).write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder / SAVED)).convert())
    if FROZEN in formats:
        (folder / FROZEN).write_bytes(frozen(concrete).SerializeToString())
    runs = [([x], [y.numpy() for y in concrete(tf.constant(x))]) for x in reals(steps, *shape)]
    for form in formats:
        save_answers(folder / form, runs)


def assignments(root):
    module = tf.Module()
    module.table, module.count = tf.Variable(reals(4, 3)), tf.Variable(0)

    def step(x):
        table, seen = module.table, []
        rows, places = [module.count % 2, 3], [[1, 2], [module.count % 3, 0]]
        for kind in ("update", "add", "sub", "min", "max"):
            getattr(table, f"scatter_{kind}")(tf.IndexedSlices(x * (len(seen) - 2.5), tf.stack(rows)))
            getattr(table, f"scatter_nd_{kind}")(places, x[:, len(seen) % 3])
            seen.append(tf.gather(table, [0, 1, 3]))
        table[1:, ::-2].assign(tf.transpose(x))
        module.count.assign_add(1)
        return [tf.stack(seen), table.assign_sub(table * 0.5) + 0]

    _write(root / "assignments", module, step, (2, 3), [SAVED])


def control_flow(root):
    module = tf.Module()
    module.sum, module.count = tf.Variable(tf.ones(3)), tf.Variable(0)

    def step(x):
        def body(i):
            module.sum.assign_sub(x * 0.1)
            module.count.assign_add(1)
            return [i + 1]

        tf.cond(module.count % 4 == 0, lambda: module.sum.assign_add(x), lambda: module.sum.assign(module.sum * 0.5))
        tf.while_loop(lambda i: i < 2, body, [0])
        return [module.sum * 2, module.count + 1]

    _write(root / "control_flow", module, step, (3,), [SAVED, LITE])


def stateful_layer(root):
    model = keras.Sequential([keras.Input(batch_shape=(1, 3, 5)), keras.layers.GRU(4, stateful=True)])
    (folder := root / "stateful_layer").mkdir(exist_ok=True)
    model.export(str(folder / SAVED), verbose=False, input_signature=[tf.TensorSpec((1, 3, 5))])
    save_answers(folder / SAVED, [([x], [model(x)]) for x in reals(3, 1, 3, 5)])


def frames(root):
    """TensorFlow 1's loop, whose body assigns a variable."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, total = v1.placeholder(tf.float32, [3]), tf.Variable(tf.zeros(3))
        v1.disable_control_flow_v2()
        _, y = v1.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, total.assign_add(y) + 0), [0, x])
        v1.enable_control_flow_v2()
        session.run(total.initializer)
        v1.saved_model.simple_save(session, str(root / "frames"), {"x": x}, {"y": y})


def spectrogram(root):
    def features(x):
        z = tf.signal.stft(x, 40, 16, 64)
        return [tf.abs(z), tf.math.real(z) * tf.math.imag(z)]

    _write(root / "spectrogram", tf.Module(), features, (2, 200), [SAVED, FROZEN, LITE], steps=1)


def transforms(root):
    def others(x):
        signal, z, c = tf.signal, tf.signal.rfft(x, [16]), tf.complex(x, x[::-1])
        return [
            signal.mfccs_from_log_mel_spectrograms(x),
            signal.irfft(tf.concat([z[:, :4], tf.square(z)[:, 1::2]], 1), [15]),
            signal.irfft2d(signal.rfft2d(x, [6, 8]), [3, 11]),
            tf.math.angle(signal.ifft(signal.fft2d(c) * tf.math.conj(c) / (c + 3j))),
            tf.cond(x[0, 0] > 0, lambda: tf.abs(tf.transpose(z)), lambda: tf.transpose(tf.math.imag(z))),
        ]

    _write(root / "transforms", tf.Module(), others, (4, 12), [SAVED], steps=1)


def streams(root):
    for writer in (assignments, control_flow, stateful_layer, frames, spectrogram, transforms):
        writer(root / "streams")
