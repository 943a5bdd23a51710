"""`clear`: the operator lets a site go on after wrong or missing sums, or in spite of a finding."""

from collections import Counter
from pathlib import Path

from secure_fl.errors import InputError
from secure_fl.files.ledger_folders import ledger_folders
from secure_fl.storage.finding import Finding, overrule
from secure_fl.storage.home import IDENTITY, REHEARSALS, RUNS, site_home
from secure_fl.storage.strike_book import StrikeBook


def clear_strikes(site: str) -> dict[str, int]:
    """Forget the strikes of a site, given by name or by folder, and return what they were."""
    cleared: Counter[str] = Counter()
    for folder in ledger_folders(_home(site)):
        cleared.update(StrikeBook(folder).clear())
    return dict(cleared)


def clear_findings(site: str) -> list[Finding]:
    """Let a site go on in each run in which it stands aside. Returns what it had found."""
    home = _home(site)
    kinds = (home / REHEARSALS, *(folder / RUNS for folder in ledger_folders(home)))
    runs = [home, *(run for kind in kinds for run in sorted(kind.glob("*")))]
    if not (found := [finding for run in runs if (finding := overrule(run))]):
        raise InputError(f"{home}: this site stands aside in no run. Leave out --labels.")
    return found


def _home(site: str) -> Path:
    home = Path(site).expanduser() if Path(site).name != site else site_home(site)
    if not (home / IDENTITY).exists():
        raise InputError(f"{home}: is not a site's folder. Give a site's name, or its folder.")
    return home
