"""Federated learning on medical images, with encrypted aggregation."""

import importlib

__version__ = "0.2.0"

# Each name loads on first use, which keeps `--help` quick. Their types are in __init__.pyi.
_EXPORTS = {
    "api": (
        "approve",
        "audit_run",
        "check",
        "check_join",
        "compare",
        "coordinate",
        "deploy_local",
        "evaluate",
        "finish",
        "init",
        "join",
        "keygen",
        "make_extract",
        "plan",
        "predict",
        "run",
        "simulate",
        "status",
    ),
    "errors": ("ConfigError", "DataError", "InputError", "RunError", "SecureFLError"),
    "storage.summary": ("SiteSummary", "Summary"),
    "export.predict": ("Model", "load_model"),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
