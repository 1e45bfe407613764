"""The element types of both containers, and which formats can be decoded."""

from typing import NamedTuple


class GgmlType(NamedTuple):
    """A ggml type stores `block` values in `size` bytes."""

    name: str
    block: int
    size: int


GGML_TYPES: dict[int, GgmlType] = {
    0: GgmlType("F32", 1, 4),
    1: GgmlType("F16", 1, 2),
    2: GgmlType("Q4_0", 32, 18),
    3: GgmlType("Q4_1", 32, 20),
    6: GgmlType("Q5_0", 32, 22),
    7: GgmlType("Q5_1", 32, 24),
    8: GgmlType("Q8_0", 32, 34),
    9: GgmlType("Q8_1", 32, 36),
    10: GgmlType("Q2_K", 256, 84),
    11: GgmlType("Q3_K", 256, 110),
    12: GgmlType("Q4_K", 256, 144),
    13: GgmlType("Q5_K", 256, 176),
    14: GgmlType("Q6_K", 256, 210),
    15: GgmlType("Q8_K", 256, 292),
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    20: GgmlType("IQ4_NL", 32, 18),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    23: GgmlType("IQ4_XS", 256, 136),
    24: GgmlType("I8", 1, 1),
    25: GgmlType("I16", 1, 2),
    26: GgmlType("I32", 1, 4),
    27: GgmlType("I64", 1, 8),
    28: GgmlType("F64", 1, 8),
    29: GgmlType("IQ1_M", 256, 56),
    30: GgmlType("BF16", 1, 2),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    39: GgmlType("MXFP4", 32, 17),
    40: GgmlType("NVFP4", 64, 36),
    41: GgmlType("Q1_0", 128, 18),
    42: GgmlType("Q2_0", 64, 18),
    43: GgmlType("F8_E4M3", 1, 1),
}

GGML_BY_NAME: dict[str, GgmlType] = {each.name: each for each in GGML_TYPES.values()}

SAFETENSORS_BITS: dict[str, int] = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("I16", "U16", "F16", "BF16"), 16),
    **dict.fromkeys(("I32", "U32", "F32"), 32),
    **dict.fromkeys(("I64", "U64", "F64", "C64"), 64),
}

FLOATS = ("F32", "F16", "BF16", "F64")

FP8_TYPES = ("F8_E4M3", "F8_E5M2")

GGML_BLOCKS = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
    *("TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
)
"""The ggml block types that the gguf package dequantises."""

SCHEMES = ("FP8", "GPTQ", "AWQ", "PACKED_INT", "MXFP4")
"""The safetensors quantisation schemes that can be decoded. MXFP4 holds the same values as the ggml type."""

STACKED = ("STACKED_FP8", "STACKED_NVFP4")
"""ModelOpt's banks of experts, which are stored [experts, in, out] and can be multiplied only that way round."""

SPECIALISED = ("PACKED_NVFP4", "PACKED_MXFP4", "MXFP8", "BNB_4BIT", "BNB_INT8", "MLX", "AUTO_ROUND", *STACKED)
"""Further schemes that can be decoded, but that no twin is written in. An engine that reads the same values in another
layout need not read these, so each has a name of its own."""

DECODABLE: frozenset[str] = frozenset((*FLOATS, *GGML_BLOCKS, *SCHEMES, *SPECIALISED))

REFUSED = "?"
"""Starts the format of a tensor that a refusal already accounts for: neither its shape nor its format is checked."""
