"""The code of an exception, which is all that may be said of it outside the site."""

import errno

from secure_fl.device_errors import is_gpu_fault, is_out_of_memory
from secure_fl.errors import DataError, InputError
from secure_fl.federation.codes import Code, Refusal
from secure_fl.files.records import StorageError
from secure_fl.privacy.ledger import LedgerError
from secure_fl.protocol.errors import MismatchError, ProtocolError
from secure_fl.storage.lock import FolderInUse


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
    if is_gpu_fault(error):
        return "gpu_fault"
    if isinstance(error, Refusal):
        return error.code
    return next((code for kind, code in _CODES if isinstance(error, kind)), "failed")
