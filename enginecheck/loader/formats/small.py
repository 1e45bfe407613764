"""Small float tensors, such as rope factors, read without numpy and without fetching their file."""

import struct
from math import prod

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats.types import FLOATS

MOST_VALUES = 1 << 20


def read_small(checkpoint: Checkpoint, name: str) -> list[float]:
    """The tensor's values, flattened. Raises ValueError if it is not of plain floats, or not small."""
    info = checkpoint.tensors[name]
    count = prod(info.shape)
    if info.format not in FLOATS:
        raise ValueError(f"{name} is stored as {info.format}, not as floats")
    if count > MOST_VALUES:
        raise ValueError(f"{name} has {count:,} values, more than the {MOST_VALUES:,} that a check reads")
    if count == 0:
        return []
    data = checkpoint.folder.read_range(checkpoint.files[info.file], info.offset, info.nbytes)
    if info.format == "BF16":
        wide = bytearray(4 * count)
        wide[2::4], wide[3::4] = data[0::2], data[1::2]
        data = bytes(wide)
    return list(struct.unpack(f"<{count}{ {'F16': 'e', 'F64': 'd'}.get(info.format, 'f') }", data))
