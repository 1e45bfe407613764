"""Writes a file so that a failure, such as a full disk, keeps the old content."""

import errno
import os
import stat
from contextlib import suppress


def write_file(path: str, data: bytes, replace: bool) -> None:
    """A link is followed, and a file keeps its owner, its permissions and its hard links. Raises OSError."""
    if not replace:
        return _create(path, data)
    if not os.path.exists(path):
        return _create(os.path.realpath(path), data)
    # Opening it first checks the write permission, which a rename would bypass.
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        old = os.fstat(file.fileno())
        if not stat.S_ISREG(old.st_mode):  # a pipe or a device has no old content to keep
            file.write(data)
            return
    is_descriptor = os.path.realpath(os.path.dirname(path)).startswith(("/dev/fd", "/proc/"))
    if is_descriptor or old.st_nlink != 1 or not _replace_atomically(os.path.realpath(path), data, old):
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


def _replace_atomically(path: str, data: bytes, old: os.stat_result) -> bool:
    """Rename a new file over the old. False where its folder, its owner or a mount on it does not allow that."""
    temporary = os.path.join(os.path.dirname(path), f".enginecheck-{os.urandom(8).hex()}.tmp")
    try:
        _create(temporary, data, 0o600)
        new = os.stat(temporary)
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(temporary, old.st_uid, old.st_gid)
        os.chmod(temporary, stat.S_IMODE(old.st_mode))
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV, errno.EINVAL):
            raise
        return False
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    return True


def _overwrite(path: str, data: bytes) -> None:
    """Write in place, and truncate only afterwards, so that a full disk still has room to restore the old bytes."""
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
