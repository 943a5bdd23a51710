"""Federated learning on medical images, with encrypted aggregation."""

import importlib

__version__ = "0.3.0"

# Each name loads on first use, which keeps `--help` quick. Their types are in __init__.pyi.
_EXPORTS = {
    "api.approvals": (
        "datasets",
        "decline",
        "enrol",
        "invite",
        "remove_dataset",
        "revoke",
        "save_dataset",
        "serve",
        "studies",
        "withdraw",
    ),
    "api.hospitals": (
        "approve",
        "check_join",
        "coordinate",
        "deploy_local",
        "finish",
        "join",
        "keygen",
        "status",
    ),
    "api.models": ("evaluate", "export_model", "predict"),
    "api.records": ("audit_run", "make_extract", "plan"),
    "api.studies": ("check", "compare", "init", "run", "simulate"),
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
