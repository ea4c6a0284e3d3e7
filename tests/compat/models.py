import numpy as np
import onnx.parser

X = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


def proto(text, ir_version=9):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": 19, "mine": 1]> g {text}')


def model(text, ir_version=9):
    return proto(text, ir_version).SerializeToString()


SHIFT = model("""
    (float[n, 2] x, float[2] w) => (float[n, 2] y, int64[2] size) <float[2] w = {10, 20}> {
        y = Add(x, w) size = Shape(x)
    }
""")
SHIFTED = [[11, 22], [13, 24], [15, 26]]
OBJECTS = model("""
    (seq(float[n]) items, optional(int64[2]) maybe, string[2] words)
    => (seq(float[n]) items2, bool has, string[2] words2, optional(int64[2]) maybe2) {
        items2 = Identity(items) has = OptionalHasElement(maybe) words2 = Identity(words) maybe2 = Identity(maybe)
    }
""")


def errors_of(ort):
    return ort.capi.onnxruntime_pybind11_state


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(port.name, port.type, port.shape, str(port)) for port in ports] for ports in groups]
