"""Writes a small ONNX model to the path that it is given."""

import sys

import onnx

# WGSL has no 64-bit integers, so the indices need the helpers that the wheel holds as a data file.
TEXT = """<ir_version: 10, opset_import: ["" : 18]>
tiny (float[n, 4] x, int64[2] picks) => (float[n, 2] y) <float[4, 3] w = {1, -2, 3, -4, 5, -6, 7, -8, 9, 1, 2, 3}> {
    product = MatMul(x, w)
    shares = Softmax(product)
    y = Gather<axis = 1>(shares, picks)
}"""

onnx.save(onnx.parser.parse_model(TEXT), sys.argv[1])
