"""A head that is stored although the config ties it to the embedding."""

from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.refusals import CheckpointError, Findings

_WHOLE = 1 << 20  # tensors up to this size are compared whole
_SAMPLES, _SAMPLE_BYTES = 4, 1 << 16


def seem_to_differ(checkpoint: Checkpoint, a: TensorInfo, b: TensorInfo) -> bool:
    """Whether two tensors are stored differently. Large ones are sampled, at both ends and in between."""
    if (a.format, a.shape, a.nbytes) != (b.format, b.shape, b.nbytes) or a.parts or b.parts:
        return a.shape == b.shape
    size = a.nbytes if a.nbytes <= _WHOLE else _SAMPLE_BYTES
    starts = sorted({(a.nbytes - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES)})

    def read(info: TensorInfo, start: int) -> bytes:
        return checkpoint.folder.read_range(checkpoint.files[info.file], info.offset + start, size)

    try:
        return any(read(a, start) != read(b, start) for start in starts)
    except CheckpointError:
        return False  # a server that ignores ranges; the stored head is used either way


def warn(checkpoint: Checkpoint, head: str, findings: Findings) -> None:
    """Say that the flag and the file disagree. Stock checkpoints do so where the flag is only the family's default."""
    key, used = "tie_word_embeddings", f"the stored {head} differs from the embedding, and is used"
    if key in (checkpoint.config or {}):
        findings.warn("config.tied-head-differs", f"{key} is true, but {used}", key)
    else:
        findings.note("config.tied-head-default", f"{key} is true by default, but {used}", key)
