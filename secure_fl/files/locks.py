"""Locks that the kernel frees when their process dies."""

import errno
from pathlib import Path

from filelock import FileLock

from secure_fl.errors import InputError


def take_lock(path: Path, patience: float = 0.0) -> FileLock:
    """Return the lock, held. Raises filelock's `Timeout` if another process holds it."""
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=patience)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise
        raise InputError(
            f"{path.parent}: its file system cannot lock files ({error.strerror}). Use a local "
            "disk, or ask IT to mount it with locking, as NFS 4 has."
        ) from None
    return lock
