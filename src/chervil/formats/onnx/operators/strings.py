"""Operators on strings. All run on the host."""

import numpy as np

from chervil.errors import ModelError
from chervil.formats.building import limits
from chervil.formats.building.common import expect_rank, merged
from chervil.formats.building.strings import checked_pattern, expect_strings, pairwise
from chervil.formats.onnx.registry import OnnxCall, operator
from chervil.ir import build
from chervil.ir.dtypes import BOOL, FLOAT32, INT64, OBJECT
from chervil.ir.graph import Value

_NOTE = "On the host."


@operator("StringConcat", note=_NOTE)
def string_concat(call: OnnxCall, a: Value, b: Value) -> Value:
    return pairwise(call.region, "string_concat", OBJECT, a, b)


@operator("RegexFullMatch", note=f"{_NOTE} RE2 matches.")
def regex_full_match(call: OnnxCall, x: Value) -> Value:
    expect_strings(x)
    return call.region.host("regex_match", [x, checked_pattern(call.region, call["pattern"])], [(BOOL, x.shape)])[0]


@operator("StringNormalizer", note=f"{_NOTE} Case follows Unicode's simple mapping, whatever the locale.")
def string_normalizer(call: OnnxCall, x: Value) -> Value:
    expect_strings(x)
    expect_rank(x, 1, 2)
    words = build.reshape(x, x.shape[-1:])
    action = call.choice("case_change_action", ("NONE", "LOWER", "UPPER"))
    options = {"stopwords": call.get("stopwords", ()), "case_sensitive": call["is_case_sensitive"], "action": action}
    return build.with_rank(call.region.host("string_normalize", [words], [(OBJECT, [None])], **options)[0], x.rank)


@operator("StringSplit", note=_NOTE)
def string_split(call: OnnxCall, x: Value) -> list[Value]:
    expect_strings(x)
    options = {"delimiter": call.get("delimiter", ""), "most": call.get("maxsplit", -1)}
    return call.region.host("string_split", [x], [(OBJECT, (*x.shape, None)), (INT64, x.shape)], **options)


@operator("TfIdfVectorizer", note=_NOTE)
def tf_idf_vectorizer(call: OnnxCall, x: Value) -> Value:
    expect_rank(x, 1, 2)
    pool = call["pool_strings" if x.dtype == OBJECT else "pool_int64s"]
    starts, places = call["ngram_counts"], call["ngram_indexes"]
    spans = enumerate(zip(starts, (*starts[1:], len(pool))), 1)
    grams = [pool[i : i + n] for n, (start, stop) in spans for i in range(len(pool))[start:stop:n]]
    weights = call.get("weights") or [1] * len(places)
    if not len(grams) == len(places) == len(weights) or min(places) < 0:
        raise ModelError(f"the pool has {len(grams)} n-grams, for {len(places)} indexes and {len(weights)} weights")
    limits.check_shape([width := max(places) + 1])
    used = [i for i, gram in enumerate(grams) if call["min_gram_length"] <= len(gram) <= call["max_gram_length"]]
    rows = build.with_rank(x, 2)
    options = {"grams": [grams[i] for i in used], "places": [places[i] for i in used], "skips": call["max_skip_count"]}
    (y,) = call.region.host("count_ngrams", [rows], [(FLOAT32, (rows.shape[0], width))], width=width, **options)
    mode = call.choice("mode", ("TF", "IDF", "TFIDF"))
    if mode != "TF":
        ones = build.broadcast(build.constant(1, FLOAT32), [width])
        factors = build.scatter(ones, build.constant(weights, FLOAT32), [build.constant(np.array(places))])
        y = build.mul(build.minimum(y, 1) if mode == "IDF" else y, factors)
    return y if x.rank == 2 else merged(y, 0)
