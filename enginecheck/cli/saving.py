"""Writes a file so that a failure, such as a full disk, leaves what was there."""

import errno
import os
import stat
from contextlib import suppress


def write_file(path: str, data: bytes, replace: bool) -> None:
    """A link is followed, and a file keeps its owner, its permissions and its other names. Raises OSError."""
    if not replace:
        return _create(path, data)
    if not os.path.exists(path):
        return _create(os.path.realpath(path), data)
    # Opened by its own name, so that a file that may not be written is not replaced either.
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        old = os.fstat(file.fileno())
        if not stat.S_ISREG(old.st_mode):  # a pipe or a device has nothing to lose
            file.write(data)
            return
    is_descriptor = os.path.realpath(os.path.dirname(path)).startswith(("/dev/fd", "/proc/"))
    if is_descriptor or old.st_nlink != 1 or not _swap(os.path.realpath(path), data, old):
        _overwrite(path, data)


def _create(path: str, data: bytes, mode: int = 0o666) -> None:
    handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)  # some file systems report a full disk only now
    except BaseException:
        os.unlink(path)
        raise


def _swap(path: str, data: bytes, old: os.stat_result) -> bool:
    """Rename a new file over the old. False where its folder, its owner or a mount on it does not allow that."""
    draft = os.path.join(os.path.dirname(path), f".enginecheck-{os.urandom(8).hex()}.tmp")
    try:
        _create(draft, data, 0o600)
        new = os.stat(draft)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        os.chmod(draft, stat.S_IMODE(old.st_mode))
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV, errno.EINVAL):
            raise
        return False
    finally:
        with suppress(OSError):
            os.unlink(draft)
    return True


def _overwrite(path: str, data: bytes) -> None:
    """The old bytes' room is not given up before the new ones are written, so they can be put back."""
    with open(path, "r+b", buffering=0) as file:
        before, size = file.read(len(data)), os.fstat(file.fileno()).st_size

        def put(content: bytes) -> None:
            file.seek(0)
            while file.tell() < len(content):
                file.write(content[file.tell() :])

        try:
            put(data)
            os.fsync(file.fileno())
        except BaseException:
            written = file.tell()
            file.truncate(size)
            put(before[:written])
            raise
        file.truncate(len(data))
