"""The sites that the study's operator has set aside. The driver reads them before each round."""

from pathlib import Path

from secure_fl.config.agreed import SiteName
from secure_fl.errors import InputError
from secure_fl.files.records import Versioned, read_record, write_record
from secure_fl.storage.run_state import RUN, read_run_state

SUSPENDED = "suspended.json"


class _Suspended(Versioned):
    sites: tuple[SiteName, ...]


def suspended(out: Path) -> frozenset[str]:
    if not (out / SUSPENDED).exists():
        return frozenset()
    return frozenset(read_record(out / SUSPENDED, _Suspended).sites)


def suspend(out: Path, site: str, *, lift: bool = False) -> frozenset[str]:
    """Leave `site` out from the next round on, or let it back. Returns all who are out."""
    if not (out / RUN).exists():
        raise InputError(f"{out}: holds no run. Name the --out folder of a study.")
    state = read_run_state(out)
    if site not in state.config.site_names:
        known = ", ".join(state.config.site_names)
        raise InputError(f"{out}: the study has no site {site!r}. Name one of {known}.")
    if state.status == "finished":
        raise InputError(f"{out}: this run has finished.")
    if state.config.absence != "continue":
        raise InputError(
            f"{out}: this study has `absence: wait`, so its sums need every site. Drop {site} from "
            "`sites` and resume, or start a study with `absence: continue`."
        )
    sites = suspended(out) - {site} if lift else suspended(out) | {site}
    write_record(out / SUSPENDED, _Suspended(sites=tuple(sorted(sites))))
    return sites
