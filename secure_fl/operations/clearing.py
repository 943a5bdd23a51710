"""`clear`: the operator lets a site go on after wrong or missing sums."""

from collections import Counter
from pathlib import Path

from secure_fl.errors import InputError
from secure_fl.files.ledger_folders import ledger_folders
from secure_fl.storage.home import IDENTITY, site_home
from secure_fl.storage.strike_book import StrikeBook


def clear_strikes(site: str) -> dict[str, int]:
    """Forget the strikes of a site, given by name or by folder, and return what they were."""
    home = Path(site).expanduser() if Path(site).name != site else site_home(site)
    if not (home / IDENTITY).exists():
        raise InputError(f"{home}: is not a site's folder. Give a site's name, or its folder.")
    cleared: Counter[str] = Counter()
    for folder in ledger_folders(home):
        cleared.update(StrikeBook(folder).clear())
    return dict(cleared)
