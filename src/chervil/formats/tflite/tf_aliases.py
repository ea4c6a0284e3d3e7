"""The builtin operators that are TensorFlow's under another name."""

from collections.abc import Mapping
from typing import Any

_ALIKE = """
    ABS ADD ADD_N ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BROADCAST_TO BUCKETIZE CEIL COS CUMSUM
    DEPTH_TO_SPACE DIV ELU EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_MOD GATHER GATHER_ND GREATER GREATER_EQUAL
    IF LEAKY_RELU LESS LESS_EQUAL LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR MATRIX_DIAG MATRIX_SET_DIAG
    MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT PACK PAD POW
    RANDOM_STANDARD_NORMAL RANDOM_UNIFORM RANGE RANK RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE
    REVERSE_V2 RIGHT_SHIFT ROUND RSQRT SCATTER_ND SEGMENT_SUM SELECT SELECT_V2 SHAPE SIGN SIN SLICE SOFTMAX
    SPACE_TO_DEPTH SPARSE_TO_DENSE SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TILE
    TRANSPOSE UNIQUE UNPACK UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM WHERE
    WHILE ZEROS_LIKE COMPLEX_ABS IMAG REAL
"""
TF_ALIASES: Mapping[str, str] = {
    **{name: name.title().replace("_", "") for name in _ALIKE.split()},
    **{f"REDUCE_{name.upper()}": name for name in ("All", "Any", "Max", "Min", "Prod")},
    "ASSIGN_VARIABLE": "AssignVariableOp",
    "AVERAGE_POOL_2D": "AvgPool",
    "BATCH_MATMUL": "BatchMatMulV2",
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "DENSIFY": "Identity",  # a sparse tensor is made dense as it is parsed
    "DEQUANTIZE": "Cast",  # parsing surrounds every operator with dequantisation and quantisation
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "HASHTABLE": "HashTableV2",
    "HASHTABLE_FIND": "LookupTableFindV2",
    "HASHTABLE_IMPORT": "LookupTableImportV2",
    "LOCAL_RESPONSE_NORMALIZATION": "LRN",
    "LOGISTIC": "Sigmoid",
    "MAX_POOL_2D": "MaxPool",
    "PADV2": "PadV2",
    "QUANTIZE": "Identity",
    "READ_VARIABLE": "ReadVariableOp",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "STABLEHLO_COMPOSITE": "PartitionedCall",
    "TOPK_V2": "TopKV2",
    "VAR_HANDLE": "VarHandleOp",
}
# The options that name a subgraph, and the attributes that hold its function.
SUBGRAPHS = {
    "body_subgraph_index": "body",
    "cond_subgraph_index": "cond",
    "decomposition_subgraph_index": "f",
    "else_subgraph_index": "else_branch",
    "then_subgraph_index": "then_branch",
}
# Without a table of options, LiteRT takes these as 0.
_ZEROED = {"LEAKY_RELU": "alpha", "SOFTMAX": "beta"}
_RENAMED = {"num_splits": "num_split", "radius": "depth_radius", "table_id": "shared_name"}
# The attribute that takes the type of an operator's last output.
_TYPED = {
    **dict.fromkeys(("CAST", "DEQUANTIZE", "EMBEDDING_LOOKUP"), "DstT"),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), "output_type"),
    **dict.fromkeys(("RANK", "SHAPE"), "out_type"),
    "BATCH_MATMUL": "Tout",
    "BITCAST": "type",
    "TOPK_V2": "index_type",
    "UNIQUE": "out_idx",
}


def attributes_of(builtin: str, options: Mapping[str, Any], last_type: object) -> dict[str, Any]:
    """The options as TensorFlow's attributes."""
    found = {_RENAMED.get(name, name): value for name, value in options.items()}
    if builtin in _ZEROED:
        found.setdefault(_ZEROED[builtin], 0.0)
    if builtin in _TYPED:
        found[_TYPED[builtin]] = last_type
    if "stride_h" in options:
        axes = "dhw" if "stride_d" in options else "hw"
        found["padding"] = "VALID" if options["padding"] else "SAME"
        found["strides"] = [1, *(options[f"stride_{axis}"] for axis in axes), 1]
        found["dilations"] = [1, *(options.get(f"dilation_{axis}_factor", 1) for axis in axes), 1]
    if "filter_height" in options:
        found["ksize"] = [1, options["filter_height"], options["filter_width"], 1]
    if "shared_name" in found:
        name = found["shared_name"]  # a table has a number, and a variable's name may be empty
        found["shared_name"] = str(name) if isinstance(name, int) else (name or b"variable").decode(errors="replace")
    if builtin == "MIRROR_PAD":
        found["mode"] = "SYMMETRIC" if options.get("mode") else "REFLECT"
    return found
