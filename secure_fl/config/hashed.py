"""Which settings enter a study's hash. Hospitals pin that hash, so no release may change it.

The settings of release 0.1.0 are always hashed. A later setting is hashed only when it is not at
its default, so its default must mean what studies did before it existed. Under version 2, the
settings that have a default of that version are always hashed too.
"""

from typing import Any

from pydantic import BaseModel

from secure_fl.config.defaults import VERSION_2_KEYS

_DP = (
    "epsilon delta each_image_is_a_patient sample_rate steps images_per_patient clip_norm "
    "learning_rate moments_share"
)

# Frozen: never add to this. Each entry is a section, and the keys that release 0.1.0 hashes in it.
_ALWAYS_HASHED = {
    "": (
        "version task classes image_size channels preprocessing model training sites rounds seed "
        "cohort_size cohorts allow_peer_visibility merge fca screening guard gamma dp quantisation"
    ),
    ".preprocessing": "intensity window fit spacing",
    ".model": (
        "backbone weights adapter adapter_width adapter_blocks width arguments head frozen local "
        "shared"
    ),
    ".training": (
        "steps epochs batch_size balance_classes optimiser learning_rate schedule weight_decay "
        "proximal augmentation mixed_precision cache_megabytes"
    ),
    ".training.augmentation": "rotation zoom translation intensity flip_axes views",
    ".sites": "name part label_map dp shift fault",
    ".sites.dp": _DP,
    ".sites.fault": "kind start_round probability scale",
    ".fca": "temperature warmup_rounds specificity max_local_share",
    ".guard": "tau margin",
    ".dp": _DP,
    ".quantisation": "weights moments",
}

# These say where and how fast a study runs, not what it computes or discloses.
_NEVER_HASHED = {
    ".engine",
    ".deadlines",
    ".resources",
    ".tensorboard",
    ".sites.data",
    ".sites.resources",
}


def hashed_settings(study: BaseModel) -> dict[str, Any]:
    """Return the settings that the hash covers, as JSON values."""
    dumped = study.model_dump(mode="json")
    # Left out at its field's default, such a setting would be read back at version 2's.
    also = {f".{key}" for key in VERSION_2_KEYS} if dumped["version"] == 2 else set()
    settings: dict[str, Any] = _kept(study, dumped, "", also)
    return settings


def _kept(value: object, dumped: Any, path: str, also: set[str]) -> Any:
    if isinstance(value, tuple):
        return [_kept(item, each, path, also) for item, each in zip(value, dumped, strict=True)]
    if not isinstance(value, BaseModel):
        return dumped
    always = _ALWAYS_HASHED.get(path, "").split()
    return {
        key: _kept(getattr(value, key), dumped[key], f"{path}.{key}", also)
        for key, field in type(value).model_fields.items()
        if f"{path}.{key}" not in _NEVER_HASHED
        and (
            key in always
            or f"{path}.{key}" in also
            or getattr(value, key) != field.get_default(call_default_factory=True)
        )
    }
