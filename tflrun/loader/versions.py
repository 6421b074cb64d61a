"""The newest version of each operator that tflrun knows, which is the newest in LiteRT 2.4.1.

A converter raises an operator's version when it uses a type or an option that older runtimes lack.
tflrun refuses a type that it does not know, but cannot see an option that its schema lacks.
"""

from collections.abc import Iterable

from tflrun.loader.schema import enum_names

_BY_NEWEST_VERSION = {
    2: (
        "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL "
        "LOG LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT "
        "SQUARED_DIFFERENCE SQUEEZE SUM WHERE"
    ),
    3: (
        "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN "
        "FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD "
        "REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 "
        "UNIDIRECTIONAL_SEQUENCE_RNN"
    ),
    4: (
        "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR "
        "REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM"
    ),
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
_NEWEST = {op: version for version, ops in _BY_NEWEST_VERSION.items() for op in ops.split()}


def newest_version(op: str) -> int:
    return _NEWEST.get(op, 1)


def version_warnings(codes: Iterable[tuple[str, int]]) -> tuple[str, ...]:
    """Return a warning for each builtin operator whose version is newer than any known."""
    known = enum_names("BuiltinOperator").values()  # any other operator is refused outright
    return tuple(
        f"the model has version {version} of {op}, and tflrun knows versions up to "
        f"{newest_version(op)}. It runs as version {newest_version(op)}, so results may be wrong"
        for op, version in dict.fromkeys(codes)
        if version > newest_version(op) and op in known
    )
