"""The folder that a command writes into."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secure_fl.errors import InputError

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)


@contextmanager
def output_folder(out: Path) -> Iterator[Path]:
    """Make `out`. If it cannot be written to, raise an `InputError` that says so."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield out
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        raise InputError(
            f"{error.filename or out}: cannot be written ({error.strerror}). Choose another --out."
        ) from None
