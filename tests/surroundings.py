"""Where the tests keep their files, and which libraries their processes see."""

import importlib
import os
import shutil
import sys
from pathlib import Path

_MEMORY = Path("/dev/shm")
_ROOM = 8 << 30
_NOT_INSTALLED = str(Path(__file__).with_name("not_installed"))


def keep_files_in_memory():
    """Every `fsync` is still made, but waits for no disk. Set TMPDIR to test on a given disk."""
    if "TMPDIR" in os.environ or sys.platform != "linux" or not os.access(_MEMORY, os.W_OK):
        return
    # Some tests write programs, and a container's /dev/shm is usually tiny and runs none.
    if shutil.disk_usage(_MEMORY).free >= _ROOM and not os.statvfs(_MEMORY).f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_MEMORY))


def hide_transformers():
    """Make this process and its children do without it, as a user's installation does.

    Only a few tests need it, but MONAI loads it wherever it is found, which takes seconds.
    """
    sys.path.insert(0, _NOT_INSTALLED)
    paths = [_NOT_INSTALLED, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def real_transformers():
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != _NOT_INSTALLED]
    try:
        return importlib.import_module("transformers")
    finally:
        sys.path[:] = path
