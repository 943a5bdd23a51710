"""Whose folders a console shows."""

import os
from dataclasses import dataclass
from pathlib import Path

from secure_fl.coordinator.invitations import INVITATIONS
from secure_fl.errors import InputError
from secure_fl.operations.local import COORDINATOR, HOMES, STUDY
from secure_fl.storage.home import IDENTITY
from secure_fl.storage.place import SITE
from secure_fl.storage.policy import POLICY
from secure_fl.storage.run_state import RUN


@dataclass(frozen=True)
class Party:
    """A site with its home, or the coordinator with its folder."""

    folder: Path
    is_site: bool

    @property
    def name(self) -> str:
        return self.folder.name if self.is_site else "Coordinator"

    @property
    def key(self) -> str:
        """Its part of an address."""
        return f"site-{self.name}" if self.is_site else "coordinator"


def parties_in(folder: Path) -> tuple[Party, ...]:
    """A folder is one party's, unless `deploy-local` has put every party into it."""
    # Not `resolve`: a home is named after its site, and may be a link to a folder that is not.
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    if (folder / SITE).exists():
        raise InputError(
            f"{folder}: is one run's folder. Give the site's home, or the simulation's --out "
            f"folder: {folder.parent.parent}"
        )
    if _is_home(folder):
        return (Party(folder, is_site=True),)
    if (folder / RUN).exists() or (folder / INVITATIONS).exists():
        return (Party(folder, is_site=False),)
    if (folder / STUDY).exists() and (homes := _homes(folder / HOMES)):
        sites = (Party(home, is_site=True) for home in homes)
        return Party(folder / COORDINATOR, is_site=False), *sites
    example = next(iter(_homes(folder)), "~/.secure-fl/NAME")
    raise InputError(
        f"{folder}: is neither a site's home nor a coordinator's folder. Give a home, such as "
        f"{example}, or the --out folder of `invite`, `coordinate` or `deploy-local`. "
        "`secure-fl keygen NAME` makes a new home."
    )


def _is_home(folder: Path) -> bool:
    return (folder / IDENTITY).exists() and (folder / POLICY).exists()


def _homes(folder: Path) -> list[Path]:
    return sorted(filter(_is_home, folder.glob("*")))
