"""Settings as releases 0.1.0 and 0.2.0 stored them. Only a format's migration may use this."""

from collections.abc import Mapping
from typing import Any

from secure_fl.config.hashed import hash_of, hashed_settings

_ABOUT = "title purpose investigator ethics_approval coordinator coordinator_location retention"

# The settings added since 0.1.0, each at the value that a record means if it lacks the setting.
# The old hash left out a setting that had this value.
_ADDED: dict[str, dict[str, Any]] = {
    "": {
        "about": dict.fromkeys(_ABOUT.split()),
        "regions": None,
        "channel_names": None,
        "evaluation": {"slices_as_volume": False, "slice_spacing": None},
        "absence": "wait",
        "global_model": False,
        "second_opinion": False,
        "rehearsal": False,
    },
    ".preprocessing": {"slices": "auto", "bits": 32, "dicom_padding": "ignored"},
    ".model": {"encoder": "frozen", "decoder": None},
    ".training": {
        "fewest_steps": None,
        "foreground_share": 0.0,
        "keep": "last",
        "loss": None,
        "transforms": [],
        "metrics": [],
    },
    ".training.augmentation": {"gamma": 0.0, "follow_spacing": False},
    **{f".training.{key}": {"arguments": {}} for key in ("loss", "transforms", "metrics")},
    ".sites": {
        "key": None,
        "layout": None,
        "ignore_values": [],
        "annotates": None,
        "role": "train_and_test",
    },
    ".sites.layout": {"image": [], "label": [], "patient": None, "split": None},
    ".fca": {"tailoring": 0.0},
}
_ADDED[".preprocessing"] |= {"dicom_units": "stored", "volume_axes": "patient", "neighbours": False}
_ADDED[".dp"] = _ADDED[".sites.dp"] = {"noise": "local", "colluders": 1, "method": "separate"}
_ADDED |= {f".{key}": _ADDED[""][key] for key in ("about", "evaluation")}

# With `version: 2`, the hash covered these at any value.
_VERSION_2 = {
    "bits",
    "encoder",
    "decoder",
    "fewest_steps",
    "foreground_share",
    "gamma",
    "tailoring",
}


def in_full(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return old settings with every value stated, so that no default of today's applies."""
    return {key: value for key, value in _filled(settings, "").items() if key != "version"}


def old_hashes(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the hashes that approved old settings: their own, and then that of no rehearsal."""
    hashed = hashed_settings(settings, frozenset({"data", "resources"}))
    always = _VERSION_2 if settings["version"] == 2 else set()
    studies = hashed, hashed | {"rehearsal": False}
    return tuple(dict.fromkeys(hash_of(_pruned(each, "", always)).hex() for each in studies))


def _filled(node: Any, path: str) -> Any:
    if path not in _ADDED or node is None:
        return node
    if isinstance(node, list):
        return [_filled(item, path) for item in node]
    return {key: _filled(value, f"{path}.{key}") for key, value in (_ADDED[path] | node).items()}


def _pruned(node: Any, path: str, always: set[str]) -> Any:
    if path not in _ADDED or node is None:
        return node
    if isinstance(node, list):
        return [_pruned(item, path, always) for item in node]
    return {
        key: _pruned(value, f"{path}.{key}", always)
        for key, value in node.items()
        if key in always or (key, value) not in _ADDED[path].items()
    }
