"""The code of an exception, which is all that may be said of it outside the site."""

import errno
import re

from secure_fl.errors import DataError, InputError
from secure_fl.federation.codes import Code, Refusal
from secure_fl.files.records import StorageError
from secure_fl.privacy.ledger import LedgerError
from secure_fl.protocol.errors import MismatchError, ProtocolError
from secure_fl.storage.lock import FolderInUse

# PyTorch has an error type for this only on CUDA, and not for all of CUDA's libraries.
_NO_MEMORY = re.compile(r"^OutOfMemory|out of memory|DefaultCPUAllocator|ALLOC_FAILED|bad_alloc")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` is a lack of memory on any device, or was raised in handling one."""
    if error is None:
        return False
    text = f"{type(error).__name__} {error}"
    in_torch = isinstance(error, RuntimeError) and _NO_MEMORY.search(text) is not None
    in_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
    own = in_torch or in_system or isinstance(error, MemoryError)
    return own or is_out_of_memory(error.__cause__ or error.__context__)


def is_disk_full(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return True
        error = error.__cause__
    return False


_CODES: tuple[tuple[type[Exception], Code], ...] = (
    (MismatchError, "mismatch"),
    (ProtocolError, "protocol"),
    (LedgerError, "ledger"),
    (StorageError, "damaged"),
    (FolderInUse, "in_use"),
    (DataError, "data"),
    (InputError, "config"),
)


def code_of(error: Exception) -> Code:
    """Return the error's code, which is all that may be said of it outside the site."""
    if is_disk_full(error):
        return "disk_full"
    if is_out_of_memory(error):
        return "memory"
    if isinstance(error, Refusal):
        return error.code
    return next((code for kind, code in _CODES if isinstance(error, kind)), "failed")
