"""Errors that come from the machine, and so say nothing about a model or its data."""

import errno
import re

# PyTorch has error types for these only on CUDA, and not for all of CUDA's libraries.
_NO_MEMORY = re.compile(
    r"^OutOfMemory|out of memory|DefaultCPUAllocator|ALLOC(ATION)?_FAILED|bad_alloc"
)
_GPU_FAULT = re.compile(
    r"^AcceleratorError|CUDA (driver )?error|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` is a lack of memory on any device, or was raised in handling one."""
    if error is None:
        return False
    in_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
    own = _says(error, _NO_MEMORY) or in_system or isinstance(error, MemoryError)
    return own or is_out_of_memory(error.__cause__ or error.__context__)


def is_gpu_fault(error: BaseException | None) -> bool:
    """Whether `error` is, or follows from, a fault that may spoil CUDA for the whole process."""
    if error is None:
        return False
    return _says(error, _GPU_FAULT) or is_gpu_fault(error.__cause__ or error.__context__)


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    text = f"{type(error).__name__} {error}"
    return isinstance(error, RuntimeError) and pattern.search(text) is not None
