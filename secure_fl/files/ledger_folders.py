"""The folders in a site's home that each hold a ledger, a split and the runs that use them.

The home is one. A dataset that shares no patient with the others has another, in `separate/`.
"""

from pathlib import Path

SEPARATE = "separate"


def ledger_folders(home: Path) -> list[Path]:
    return [home, *sorted(path for path in (home / SEPARATE).glob("[!.]*") if path.is_dir())]


def home_around(folder: Path) -> Path:
    """Return the home that one of its ledger folders belongs to."""
    # A folder of homes may be called `separate` too, but only a home has datasets.
    inside = folder.parent.name == SEPARATE and (folder.parents[1] / "datasets").is_dir()
    return folder.parents[1] if inside else folder
