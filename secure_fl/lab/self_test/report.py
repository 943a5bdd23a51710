"""Runs the checks, and words a report that names no path, host or account."""

import getpass
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from secure_fl import __version__
from secure_fl.device_errors import is_gpu_fault
from secure_fl.errors import ConfigError
from secure_fl.federation.site_log import LOG
from secure_fl.jobs.device import choose_device, free_device
from secure_fl.lab.self_test.checks import CHECKS, Check
from secure_fl.models.devices import uses_bfloat16
from secure_fl.models.hub import PINS, hub_file

LAST_START_SECONDS = 6 * 60
"""No check starts later than this, so that a slow machine still ends within about ten minutes."""

_LIBRARIES = "torch", "monai", "opacus", "numpy", "ray", "tenseal"
_FRAME = re.compile(r'File ".*?([^/\\]+\.py)", line (\d+)')
_RAISED = re.compile(r"^[\w.]+(?:Error|Exception)\b.*", re.MULTILINE)


def self_test(wanted: str, names: Sequence[str], show: Callable[[str], None]) -> bool:
    """Return whether every check passed. Lines are shown at once, in case a driver crashes."""
    notes: list[str] = []
    device = choose_device(wanted, notes.append)
    for line in (*_describe_machine(device), *notes):
        show(line)
    needed = {weights for name in names for weights in CHECKS[name].weights}
    absent = {weights for weights in needed if not _fetched(weights)}
    began, passed, spoilt = time.monotonic(), 0, False
    for name in names:
        check, started = CHECKS[name], time.monotonic()
        if spoilt or started - began > LAST_START_SECONDS:
            why = "the GPU has had a fault" if spoilt else "time is up"
            show(f"{name:<12} not run  {why}; try --only {name}")
        elif lacking := absent.intersection(check.weights):
            show(f"{name:<12} not run  could not fetch {', '.join(sorted(lacking))}")
        else:
            good, text, spoilt = _run(check, device)
            passed += good
            seconds = time.monotonic() - started
            show(f"{name:<12} {'passed' if good else 'FAILED'} {seconds:>5.0f} s  {text}")
    seconds = time.monotonic() - began
    show(f"{passed} of {len(names)} checks passed on `{device}`, in {seconds:.0f} s.")
    return passed == len(names)


def _fetched(weights: str) -> bool:
    try:
        return all(hub_file(weights, name) for name in PINS[weights].files)
    except ConfigError:
        return False


def _run(check: Check, device: str) -> tuple[bool, str, bool]:
    """Return whether it passed, what it found, and whether this process has lost its GPU."""
    if measured := device == "cuda" and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        try:
            text = check.run(device, Path(folder))
            if measured:
                text += f"; {torch.cuda.max_memory_reserved() / 1e6:,.0f} MB on the GPU"
            free_device()
        except Exception as error:
            # A site tells the driver only a code, and keeps the real error in its log.
            logs = (path.read_text("utf-8", "replace") for path in Path(folder).rglob(LOG))
            own = "".join(traceback.format_exception(error))
            trace = next((log for log in logs if _FRAME.search(log)), own)
            return False, anonymous(_cause(trace, error)), is_gpu_fault(RuntimeError(trace + own))
    return True, text, False


def _cause(trace: str, error: Exception) -> str:
    """The first error of a traceback, and its last places."""
    raised = _RAISED.search(trace)
    frames = _FRAME.findall(trace[: raised.start()] if raised else trace)[-6:]
    places = " < ".join(f"{file}:{line}" for file, line in reversed(frames))
    return f"{raised[0] if raised else repr(error)} (at {places})"


def anonymous(text: str) -> str:
    """Take the paths, the addresses, and this machine's and account's names out of an error."""
    # These go first and whole, since they may hold spaces.
    roots = {tempfile.gettempdir(), str(Path.home()), str(Path.cwd()), sys.prefix}
    for root in sorted(roots | {str(Path(__file__).parents[3])}, key=len, reverse=True):
        text = text.replace(root, "/")
    text = re.sub(r"\S*[/\\]\S*", "<path>", text)
    text = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
    names = [platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # A container's account may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b(\.[\w-]+)*", "<name>", text, flags=re.IGNORECASE)
    return text


def _describe_machine(device: str) -> list[str]:
    # The kernel's release is left out, since an organisation's own build may bear its name.
    system = f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}"
    memory = psutil.virtual_memory().total / 1e9
    return [
        f"secure-fl {__version__} self-test, Python {platform.python_version()}, {system}",
        ", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
        f"CPU: {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GB",
        f"Device: {_describe_gpu() if device == 'cuda' else device}",
    ]


def _describe_gpu() -> str:
    gpu, driver = torch.cuda.get_device_properties(0), "unknown"
    with suppress(OSError, subprocess.TimeoutExpired):
        query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
        driver = found[0] if (found := re.match(r"[\d.]+", answer)) else driver
    precision = "bfloat16" if uses_bfloat16(torch.device("cuda"), True) else "float32"
    return (
        f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, capability {gpu.major}.{gpu.minor}, "
        f"driver {driver}, CUDA {torch.version.cuda}, {precision}"
    )
