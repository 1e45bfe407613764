"""Bounds on what a header may ask of us. Each is far above real files; docs/sources.md lists them."""

MIB = 1 << 20

SAFETENSORS_HEADER = 100_000_000  # the safetensors package's own bound
GGUF_HEADER = 256 * MIB
CONFIG = 32 * MIB
SMALL_FILE = 256 * MIB  # an index, a tokenizer

UNRANGED = 16 * MIB  # how far we read to reach an offset, from a server that ignores ranges

TENSORS = 2_000_000  # in a checkpoint
GGUF_TENSORS = 262_144  # in one file
FILES = 10_000  # shards or parts
AXES = 32
KEYS = 65_536  # of GGUF metadata
STRINGS = 8_000_000  # in all the arrays of a GGUF file

JSON_VALUES = 4_000_000
JSON_DEPTH = 64
