"""A study's hash, which sites approve. It is taken over plain data, as that is stored."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PLACEMENT = frozenset({"engine", "deadlines", "resources", "tensorboard"})
"""These settings say where and how fast a study runs, not what it computes or discloses."""
SITE_PLACEMENT = frozenset({"data", "resources", "layout", "label_map", "ignore_values"})
LOCAL_WEIGHTS = "(local)"


def hashed_settings(
    settings: Mapping[str, Any], own: frozenset[str] = SITE_PLACEMENT
) -> dict[str, Any]:
    """Return all of a study's settings, given as JSON values, except its placement."""
    kept = {key: value for key, value in settings.items() if key not in PLACEMENT}
    kept["sites"] = [{key: site[key] for key in site if key not in own} for site in kept["sites"]]
    if Path(kept["model"]["weights"] or "").is_absolute():
        # Sites keep the file in different places; the epoch covers its content.
        kept["model"] = kept["model"] | {"weights": LOCAL_WEIGHTS}
    return kept


def hash_of(hashed: Mapping[str, Any]) -> bytes:
    text = json.dumps(hashed, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(b"secure-fl/config/v1\0" + text.encode()).digest()
